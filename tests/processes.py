"""Real processes for tests. They are forked from a server that has done the slow imports, unless they are `fresh`."""

import gc
import multiprocessing
import os
import re
import runpy
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[1]
TRAIN, PREDICT = (ROOT / "scripts" / name for name in ("train.py", "predict.py"))
PATIENCE = 300  # seconds

server = multiprocessing.get_context("forkserver")
server.set_forkserver_preload(["kmeans_lit.runs.jobs", "kmeans_lit.cli.commands", "kmeans_lit.report.page"])


class Process:
    """Python with some arguments, in a session of its own."""

    def __init__(self, arguments, fresh):
        readers, writers = zip(server.Pipe(duplex=False), server.Pipe(duplex=False), strict=True)
        self._process = server.Process(
            target=_become, args=[list(map(str, arguments)), fresh, dict(os.environ), writers]
        )
        self._process.start()
        for writer in writers:
            writer.close()
        self.pid, self._readers = self._process.pid, ThreadPoolExecutor()
        self._outputs = [self._readers.submit(_read, reader) for reader in readers]

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self):
        """Return standard output and error, which waits for every child that holds them, too."""
        outputs = [output.result(PATIENCE) for output in self._outputs]
        self._process.join(PATIENCE)
        return outputs

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not all(output.done() for output in self._outputs):
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._readers.shutdown(wait=False)


def finish(process, succeeds=True):
    output = "".join(process.communicate())
    assert (process.returncode == 0) == succeeds, output
    return output


def wait_for(process, pattern):
    while not any(Path().glob(pattern)):
        assert process.returncode is None or any(Path().glob(pattern)), process.communicate()
        time.sleep(0.002)


def _read(pipe):
    with pipe:
        return b"".join(iter(lambda: os.read(pipe.fileno(), 2**16), b"")).decode()


def _become(arguments, fresh, environment, outputs):
    gc.freeze()  # or a collection would copy all of the server's pages
    multiprocessing.set_start_method(None, force=True)  # so that loader workers start as they do for users
    os.setsid()
    for number, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), number)
        output.close()
    sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    if fresh:
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    if devices := re.search(r"trainer\.devices=(\d+)", " ".join(arguments)):
        from lightning.pytorch.strategies.launchers import subprocess_script

        ranks = [_Rank() for _ in range(1, int(devices[1]))]
        subprocess_script.subprocess = SimpleNamespace(Popen=lambda command, env, cwd: ranks.pop().start(command, env))
    _run(arguments, environment)


class _Rank:
    """Stands in for the `Popen` with which Lightning starts a rank. It is forked before its parent has run anything."""

    def __init__(self):
        orders, self._orders = multiprocessing.Pipe(duplex=False)
        self.returncode, self.pid = None, os.fork()
        if not self.pid:
            self._orders.close()
            try:
                _run(*orders.recv())
            except SystemExit as end:
                os._exit(end.code or 0)
            except EOFError:  # it was never needed
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def start(self, command, environment):
        self._orders.send((command[1:], environment))
        return self

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


def _run(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(str(Path(arguments[0]).absolute()), run_name="__main__")

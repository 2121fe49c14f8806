"""The entry point: it runs a command, and turns what goes wrong into a message and an exit status."""

import io
import os
import re
import signal
import sys
import time
import traceback
from argparse import Namespace
from typing import NoReturn

from kmeans_lit.cli import ranks
from kmeans_lit.cli.arguments import parse_arguments
from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.parallel import lifeline, slurm, stopping
from kmeans_lit.report.wording import printable

_INTERRUPTED = 128 + signal.SIGINT
_GRACE_SECONDS = 15
_INTERRUPTED_GRACE_SECONDS = 5  # a launcher that passes a signal on waits for all, so this delays the end
# Gloo raises a plain RuntimeError, so only the words tell.
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    if ranks.is_child():
        ranks.follow(os.getppid())
    ranks.made_up_folders.clear()
    stopping.requeues = ranks.is_main()
    with stopping.raising(KeyboardInterrupt):
        status = _run(arguments)
        if status and (ranks.joined() or stopping.left_waiting()):
            _abort(status)
    return status


def _run(arguments: Namespace) -> int:
    try:
        try:
            from kmeans_lit.cli.commands import run_command  # imports Hydra, which --help does without

            run_command(arguments)
            ranks.leave()
        finally:
            stopping.call_on_signals(lambda: None)  # the command is ending anyway
            lifeline.let_go()
    except UserError as error:
        _leave(f"Error: {error}")
    except (Interrupted, KeyboardInterrupt) as stop:
        _stop(" ".join(["Interrupted.", *getattr(stop, "__notes__", [])]))
        return _INTERRUPTED
    except OSError as error:
        _leave(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
    except Exception as error:
        if not ranks.joined():
            raise
        if not (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))):
            traceback.print_exc()
        elif stopping.received:  # the peer was only quicker to obey
            _stop("Interrupted.")
            return _INTERRUPTED
        else:
            _say(lifeline.LOST)
    else:
        return 0
    return 1


def _stop(message: str) -> None:
    """By now the run is saved and its folder is unlocked."""
    if stopping.wants_requeue():
        if stopping.requeues:
            _requeue(message)
        else:
            _give_way(stopping.REQUEUE_SECONDS)
    elif ranks.is_first_on_node():
        _say(message)
    else:
        _give_way(_INTERRUPTED_GRACE_SECONDS)
        if ranks.is_child():  # its parent lives on, so had no signal, and Lightning will kill it without a word
            _say(message)


def _requeue(message: str) -> None:
    if ranks.made_up_folders:
        _say(f"{message}\nJob {slurm.job()} is not requeued, since without out=FOLDER it would only start over.")
        return
    _say(f"Interrupted. Requeueing job {slurm.job()}.")
    try:
        slurm.requeue()
    except UserError as error:
        _say(f"Error: {error}")


def _leave(message: str) -> None:
    """Say once per node what has most likely befallen all ranks. One that outlives its wait was alone with it."""
    if not ranks.is_first_on_node():
        _give_way(_GRACE_SECONDS)
    _say(message)


def _give_way(seconds: float) -> None:
    """Let the node's first process speak and fail first, since a launcher kills all as soon as one fails."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    time.sleep(seconds)


def _say(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def _abort(status: int) -> NoReturn:
    """Skip the exit handlers: Lightning's destroys the NCCL group, which waits for ranks that wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

"""The entry point: it runs a command, and turns what goes wrong into a message and an exit status."""

import io
import os
import re
import signal
import sys
import time
import traceback
from typing import NoReturn

from kmeans_lit.cli import ranks
from kmeans_lit.cli.arguments import parse_arguments
from kmeans_lit.errors import Interrupted, UserError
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
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from kmeans_lit.cli.commands import run_command  # imports Hydra, which --help does without

        run_command(arguments)
        ranks.leave()
    except UserError as error:
        _leave(f"Error: {error}")
        return 1
    except (Interrupted, KeyboardInterrupt) as stop:
        if ranks.is_first_on_node():
            _say(" ".join(["Interrupted.", *getattr(stop, "__notes__", [])]))
        else:  # if it was alone in this, the others report its loss
            _give_way(_INTERRUPTED_GRACE_SECONDS)
        return _INTERRUPTED
    except OSError as error:
        _leave(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
        return _abort() if ranks.joined() else 1
    except Exception as error:
        if not ranks.joined():
            raise
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            _say("Error: another process of this run has ended or cannot be reached. Go on with resume=true.")
        else:
            traceback.print_exc()
        _abort()
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return 0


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


def _abort() -> NoReturn:
    """Skip the exit handlers, which may wait for ranks that are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)

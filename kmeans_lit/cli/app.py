"""The entry point: it runs a command, and turns what goes wrong into a message and an exit status."""

import io
import os
import signal
import sys
import time
import traceback
from typing import NoReturn

from kmeans_lit.cli import ranks
from kmeans_lit.cli.arguments import parse_arguments
from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.report.text import printable

_INTERRUPTED = 128 + signal.SIGINT
_GRACE_SECONDS = 15


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    ranks.follow_parent()
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from kmeans_lit.cli.commands import run_command  # imports Hydra, which --help does without

        run_command(arguments)
    except UserError as error:
        return _leave(f"Error: {error}", 1)
    except (Interrupted, KeyboardInterrupt) as stop:
        return _leave(" ".join(["Interrupted.", *getattr(stop, "__notes__", [])]), _INTERRUPTED)
    except OSError as error:
        _say(f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}")
        return _abort() if ranks.joined() else 1
    except Exception:
        if not ranks.joined():
            raise
        traceback.print_exc()
        _abort()
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    return 0


def _leave(message: str, status: int) -> int:
    """Say once per node what has most likely befallen all ranks.

    A launcher kills every process as soon as one fails, so the others give the node's first the time to speak and
    fail. One that is still alive after that was alone with its trouble.
    """
    if not ranks.is_first_on_node():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        time.sleep(_GRACE_SECONDS)
    _say(message)
    return status


def _say(message: str) -> None:
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def _abort() -> NoReturn:
    """Skip the exit handlers, which may wait for ranks that are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)

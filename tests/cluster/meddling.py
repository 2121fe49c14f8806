"""The command line, with some code that runs before a function: `meddling.py DOTTED.NAME CODE ARGUMENTS...`.

The code sees the process's `rank`, and the number of the `call`.
"""

import os
import pkgutil
import signal
import sys
import time
from itertools import count

import torch.distributed as dist

from kmeans_lit import cli
from kmeans_lit.cli import main
from kmeans_lit.parallel import lifeline, stopping


def meddle(place, code):
    def meddled(*arguments, **options):
        rank = dist.get_rank() if dist.is_initialized() else 0
        exec(code, {"os": os, "signal": signal, "time": time, "rank": rank, "call": next(calls)})
        return original(*arguments, **options)

    owner, _, name = place.rpartition(".")
    original, calls = pkgutil.resolve_name(place), count(1)
    setattr(pkgutil.resolve_name(owner), name, meddled)


if __name__ == "__main__":
    cli._GRACE_SECONDS = cli._INTERRUPTED_GRACE_SECONDS = 1
    stopping.REQUEUE_SECONDS, lifeline.BEAT_SECONDS = 3, 0.1
    meddle(*sys.argv[1:3])
    sys.exit(main(sys.argv[3:]))

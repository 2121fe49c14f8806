"""End a command's process soon after any of its peers has died.

Left to itself, one that works alone learns of it only when it next talks, and one inside NCCL may never.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

LOST = "Error: another process of this run has ended or cannot be reached. Go on with resume=true."
BEAT_SECONDS = 1
GRACE_SECONDS = 3  # in which the main thread may meet the loss itself, and tidy up

_leaving = threading.Event()
_threads: list[threading.Thread] = []


def hold(new_group: Callable[[], Any]) -> None:
    """All processes must call at the same time. Only the first call counts."""
    if not _threads:
        _leaving.clear()
        _threads.append(threading.Thread(target=_beat, args=[new_group()], daemon=True))
        _threads[0].start()


def let_go(wait: bool = False) -> None:
    """From now on a peer may end. With `wait`, return only when all have let go or one has died."""
    _leaving.set()
    while wait and _threads:
        _threads.pop().join()


def _beat(group: Any) -> None:
    import torch  # the command line imports this module long before it needs torch

    try:
        while True:
            staying = torch.tensor([int(not _leaving.is_set())])
            torch.distributed.all_reduce(staying, group=group)
            if not staying:
                return
            _leaving.wait(BEAT_SECONDS)
    except RuntimeError:
        if not _leaving.wait(GRACE_SECONDS):
            print(LOST, file=sys.stderr, flush=True)
            os._exit(1)

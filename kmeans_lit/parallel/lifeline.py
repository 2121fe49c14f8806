"""End a command's process soon after any of its peers has died.

Left to itself, one that works alone learns of it only when it next talks, and one inside NCCL may never.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from kmeans_lit.parallel import ranks

LOST = "Error: another process of this run has ended or cannot be reached. Go on with resume=true."
BEAT_SECONDS = 1
GRACE_SECONDS = 3  # in which the main thread may meet the loss itself, and tidy up

_leaving = threading.Event()
_threads: list[threading.Thread] = []


def hold(new_group: Callable[[], Any]) -> None:
    """Start the heartbeat, unless it runs already. All processes must call this at the same time."""
    if not _threads:
        _leaving.clear()
        _threads.append(threading.Thread(target=_beat, args=[new_group()], daemon=True))
        _threads[0].start()


def let_go(wait: bool = False) -> None:
    """From now on a peer may end. With `wait`, return only when all have let go or one has died."""
    _leaving.set()
    while wait and _threads:
        _threads.pop().join()


def leave() -> None:
    """Stop Gloo's threads. One that lets go of a tensor while Python exits would abort the process."""
    if ranks.joined():
        let_go(wait=True)
        gc.collect()  # DDP holds on to the group
        sys.modules["torch.distributed"].destroy_process_group()


@cache
def follow(parent: int) -> None:
    """End this process when its parent dies. Lightning and joblib watch only the other way."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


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

"""This process' place among those of a run, read from the environment so that torch need not be imported."""

import gc
import os
import sys
import threading
import time
from functools import cache
from typing import Any

from kmeans_lit.errors import UserError
from kmeans_lit.parallel import lifeline, slurm

OUT_VARIABLE = "KMEANS_LIT_OUT"  # set while a command runs, so that the processes it starts inherit its folder

made_up_folders: list[str] = []  # for want of `out`. The same command would not find one again.


def _first_set(*names: str) -> int:
    names = tuple(name for name in names if not name.startswith("SLURM_") or slurm.tasks() > 1)
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def is_first_on_node() -> bool:
    return _first_set("LOCAL_RANK", "SLURM_LOCALID") == 0


def is_main() -> bool:
    return is_first_on_node() and _first_set("RANK", "SLURM_PROCID", "NODE_RANK") == 0


def is_child() -> bool:
    """Whether Lightning started this process, to replay the command line of its parent."""
    return OUT_VARIABLE in os.environ and not is_first_on_node()


def joined() -> bool:
    """Whether this process belongs to a process group by now."""
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def leave() -> None:
    """Stop Gloo's threads. One that lets go of a tensor while Python exits would abort the process."""
    if joined():
        lifeline.let_go(wait=True)
        gc.collect()  # DDP holds on to the group
        sys.modules["torch.distributed"].destroy_process_group()


def are_several(trainer: dict[str, Any]) -> bool:
    """Whether these Trainer options may take more than one process."""
    devices = trainer.get("devices", "auto")
    if devices == "auto" and trainer.get("accelerator") == "cpu":
        devices = 1
    count = len(devices) if isinstance(devices, list) else devices
    return str(count) != "1" or str(trainer.get("num_nodes", 1)) != "1"


def agree_on_folder(proposal: str, trainer: dict[str, Any]) -> str:
    """Return the same one of their proposals to all processes that were started independently."""
    made_up_folders.append(proposal)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        return store.compare_set(OUT_VARIABLE, "", proposal).decode()  # the first to arrive wins
    if are_several(trainer) and (trainer.get("num_nodes", 1) != 1 or max(_first_set("WORLD_SIZE"), slurm.tasks()) > 1):
        raise UserError("Processes that are started one by one need a folder to share. Add out=FOLDER.")
    return proposal


@cache
def follow(parent: int) -> None:
    """End this process when its parent dies. Lightning and joblib watch only the other way."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

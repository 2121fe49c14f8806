"""This process's place among those of a run, and its SLURM job. All is read from the environment, without torch."""

import os
import signal
import subprocess
import sys
from typing import Any

from kmeans_lit.errors import UserError

OUT_VARIABLE = "KMEANS_LIT_OUT"  # set while a command runs, so that the processes it starts inherit its folder

made_up_folders: list[str] = []  # chosen here because `out` was not given, so a requeued job would not find them


def _first_set(*names: str) -> int:
    names = tuple(name for name in names if not name.startswith("SLURM_") or slurm_tasks() > 1)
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
    if are_several(trainer) and (trainer.get("num_nodes", 1) != 1 or max(_first_set("WORLD_SIZE"), slurm_tasks()) > 1):
        raise UserError("Processes that are started one by one need a folder to share. Add out=FOLDER.")
    return proposal


def slurm_tasks() -> int:
    """Return how many tasks `srun` started together with this one.

    A batch script or a shell has SLURM_NTASKS too, for what its job may start. Only `srun` sets a step's variables.
    """
    shell = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if shell or "SLURM_STEP_ID" not in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1"))


def slurm_job() -> str | None:
    """Return the job's name for `scontrol`. The last task of an array has the plain number of the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    """SLURM answers by killing the job, so this comes last."""
    try:
        answer = subprocess.run(["scontrol", "requeue", str(slurm_job())], capture_output=True, text=True, check=False)
    except OSError as error:
        raise UserError(
            f"Cannot run scontrol to requeue job {slurm_job()}: {error.strerror}. Submit it again."
        ) from None
    if answer.returncode not in (0, -signal.SIGTERM):  # that killing may reach `scontrol` before it has ended
        raise UserError(f"scontrol did not requeue job {slurm_job()}: {answer.stderr.strip()}. Submit it again.")

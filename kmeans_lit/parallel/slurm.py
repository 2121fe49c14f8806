"""What SLURM tells a process, and the one thing that we ask of SLURM."""

import os
import signal
import subprocess

from kmeans_lit.errors import UserError


def tasks() -> int:
    """Return how many tasks `srun` started together with this one.

    A batch script or a shell has SLURM_NTASKS too, for what its job may start. Only `srun` sets a step's variables.
    """
    shell = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if shell or "SLURM_STEP_ID" not in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1"))


def job() -> str | None:
    """Return the job's name for `scontrol`. The last task of an array has the plain number of the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def requeue() -> None:
    """SLURM answers by killing the job, so this comes last."""
    try:
        answer = subprocess.run(["scontrol", "requeue", str(job())], capture_output=True, text=True, check=False)
    except OSError as error:
        raise UserError(f"Cannot run scontrol to requeue job {job()}: {error.strerror}. Submit it again.") from None
    if answer.returncode not in (0, -signal.SIGTERM):  # that killing may reach `scontrol` before it has ended
        raise UserError(f"scontrol did not requeue job {job()}: {answer.stderr.strip()}. Submit it again.")

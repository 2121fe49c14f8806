"""What this process may use of its host: less than all in a container, and one thread after a fork."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import torch
from threadpoolctl import ThreadpoolController

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller, in cgroups v2 and v1


@cache
def memory_bytes() -> float:
    """Windows has no `sysconf`, and needs no limit: it refuses an allocation, where Linux kills the process later."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")]
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (own := Path(path.lstrip("/")), *own.parents):  # SLURM limits the job, which is above its steps
            with suppress(KeyError, OSError, ValueError):  # no limit is written as "max"
                limits.append(int((GROUPS / controller / group / MEMORY_LIMITS[controller]).read_text()))
    return min(limits)


def limit_threads() -> None:
    """Libraries count the host's cores, whatever a container's quota. And OpenMP's threads do not survive a fork."""
    if "OMP_NUM_THREADS" not in os.environ and (cpus := joblib.cpu_count()) < torch.get_num_threads():
        os.environ["OMP_NUM_THREADS"] = str(cpus)  # for the libraries and the processes that start later
        torch.set_num_threads(cpus)
        for pool in ThreadpoolController().lib_controllers:
            pool.set_num_threads(min(cpus, pool.num_threads))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

"""Batches that follow a plan: whole, read ahead, and from any step on."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch.utils.data import DataLoader

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.init.start import settles_at_start
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.sizes import least_step_rows
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.parallel.distributed import World

KEPT_BYTES = 2**28  # on a CPU, the training batches of an input this small are kept
KEPT_SHARE = 0.4  # of a GPU's free memory, likewise


@dataclass(frozen=True)
class Batches:
    """Item `(step, shuffled)` is this process's share of that step.

    `part` is "fitted" for training, or else "held out" or "all", in input order.
    """

    dataset: Dataset
    plan: BatchPlan
    world: World
    part: str
    pinned: bool = False

    def __getitem__(self, place: tuple[int, bool]) -> Batch:
        step, shuffled = place
        starts, stops = self.plan.ranges(step, self.world, shuffled)
        if self.part == "fitted":
            batch = self.dataset.read(starts, stops, pinned=self.pinned)
            batch.last = step == len(self.plan) - 1
            return batch
        batch = self.dataset.read_span(range(starts[0], stops[0]), self.pinned)
        if self.part == "all" or batch.held_out is None:
            return batch
        return batch.select(batch.held_out.nonzero()[:, 0], self.pinned)


class Loader:
    """Not a DataLoader, to which Lightning would add a sampler that repeats rows."""

    def __init__(self, batches: Batches, device: torch.device, model: Model | None = None) -> None:
        """Every pass begins at the step that `model` has reached, and is in the order that it asks for."""
        self.batches, self.model, self._steps = batches, model, list[tuple[int, bool]]()
        cuda, source = device.type == "cuda", batches.dataset.source
        sparse = batches.dataset.nonzeros is not None  # such rows stay on the host
        budget = KEPT_SHARE * _free_bytes(device) if cuda and not sparse else KEPT_BYTES
        size = source.features.shape[0] * (batches.dataset.row_cells * source.features.dtype.itemsize + 8)
        keep = len(self) == 1 or (batches.part == "fitted" and size <= budget * batches.world.size)
        here = replace(batches, pinned=cuda)  # a worker cannot pin memory
        self._kept = lru_cache(len(self))(here.__getitem__) if keep else None
        # Workers would each decode a file that cannot be read by position from its start.
        workers = batches.dataset.config.workers if source.seekable else 0
        self._read_ahead = not workers and (cuda or not isinstance(source.features, ArrayMatrix))
        self._reader: DataLoader = DataLoader(
            batches if workers else here,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._steps,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_outlive_signals,
            pin_memory=cuda and workers > 0,
            generator=torch.Generator(),  # or each pass would draw from the user's global one
        )

    @classmethod
    def in_order(cls, dataset: Dataset, world: World, device: torch.device, part: str = "all") -> "Loader":
        plan = BatchPlan.in_order(dataset.shape[0], dataset.row_cells, world.size)
        return cls(Batches(dataset, plan, world, part), device)

    def __len__(self) -> int:
        return len(self.batches.plan)

    def __iter__(self) -> Iterator[Batch]:
        first, shuffled = (self.model.state.steps, self.model.state.shuffled) if self.model else (0, True)
        self._steps[:] = [(step, shuffled) for step in range(first, len(self))]
        if self._kept is not None:
            return map(self._kept, self._steps)
        if self._reader.num_workers:
            return _from_workers(self._reader)
        return _one_ahead(iter(self._reader)) if self._read_ahead else iter(self._reader)

    def release(self) -> None:
        """Let go of the kept batches, which may be on a device. A Trainer holds its loader long after the fit."""
        if self._kept is not None:
            self._kept.cache_clear()

    # The module's checkpoint holds the step. Having these tells Lightning that the loader can resume.
    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def plan_training(dataset: Dataset, params: Hyperparameters, world: World, device: torch.device) -> BatchPlan:
    assert dataset.survey is not None
    mixed, gpu = params.algorithm == "minibatch" and dataset.survey.shuffled, device.type != "cpu"
    batch_size, groups = dataset.config.batch_size, dataset.source.groups
    (rows, width), k = dataset.shape, params.k
    if dataset.nonzeros is None and settles_at_start(rows, width, params):
        mixed = False  # whole passes gain nothing from small batches
    least = world.size * least_step_rows(k, width, dataset.nonzeros)
    return BatchPlan.choose(rows, dataset.row_cells, k, batch_size, mixed, gpu, params.seed, world.size, groups, least)


@contextmanager
def reporting_lost_workers() -> Iterator[None]:
    """torch raises a plain RuntimeError from a signal handler, and so wherever the job happens to be."""
    try:
        yield
    except UserError as error:  # torch puts a worker's traceback in front of its message
        if not str(error).startswith("Caught "):
            raise
        raise type(error)(str(error).rpartition(f"{type(error).__name__}: ")[2].strip()) from None
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise ChildProcessError(
            "A loader worker was killed, perhaps for lack of memory. Try again with fewer data.workers."
        ) from None


def _free_bytes(device: torch.device) -> int:
    """What torch has reserved and does not use is free too, though not to the driver."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _from_workers(reader: DataLoader) -> Iterator[Batch]:
    """Workers start with the first batch, since Lightning hides an error in `iter` behind one of its own."""
    try:
        yield from _begin_pass(reader)
    except (ConnectionError, EOFError):  # a dying worker hangs up first
        for _ in range(50):
            time.sleep(0.1)  # until torch's signal handler hears of the death, and raises
        raise


def _begin_pass(reader: DataLoader) -> Iterator[Batch]:
    """A forked worker inherits the mask, which shields it until `_outlive_signals`. A fork server would keep it."""
    shielded = [signal.SIGTERM] if sys.platform == "linux" and multiprocessing.get_start_method() == "fork" else []
    before = signal.pthread_sigmask(signal.SIG_BLOCK, shielded)
    try:
        return iter(reader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _one_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "kmeans-lit-reader") as reader:
        coming = reader.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = reader.submit(next, batches, None)
            yield batch


def _unchanged(batch: Any) -> Any:
    return batch


def _outlive_signals(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the workers too, but these must live until the run has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # elsewhere a signal does not tell who sent it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_when_the_parent_asks, daemon=True).start()


def _exit_when_the_parent_asks() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)

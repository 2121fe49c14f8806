"""The DataLoader that follows a plan: whole batches, read ahead, from any step on."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from kmeans_lit.data.batch import Batch
from kmeans_lit.data.plan import Plan
from kmeans_lit.data.rows import Rows
from kmeans_lit.distributed import World


class Batches(Dataset):
    """Item `step` is this process's share of that step. `part` is "fitted", "held out" or "all"."""

    def __init__(self, rows: Rows, plan: Plan, world: World, part: str, keep: bool = False) -> None:
        self.rows, self.plan, self.world, self.part = rows, plan, world, part
        self.kept: dict[int, Batch] | None = {} if keep else None

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, step: int) -> Batch:
        if self.kept is None:
            return self._read(step)
        if step not in self.kept:
            self.kept[step] = self._read(step)
        return self.kept[step]

    def _read(self, step: int) -> Batch:
        starts, stops = self.plan.ranges(step, self.world)
        values, weights, kept = self.rows.read(starts, stops, fitted_only=self.part == "fitted")
        batch = Batch(values, weights, last=step == len(self.plan) - 1)
        if self.part != "fitted":
            batch.span, batch.kept = range(starts[0], stops[0]), kept
        if self.part == "held out":
            chosen = self.rows.held_out(batch.positions())
            return Batch(values[chosen], None if weights is None else weights[chosen])
        return batch


class Steps(DistributedSampler):
    """The steps left in the pass. Lightning would wrap a sampler of any other class in one that repeats rows."""

    def __init__(self, count: int, first: Callable[[], int]) -> None:
        self.count, self.first = count, first

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.first(), self.count))


class Loader(DataLoader):
    read_ahead = False

    def __iter__(self) -> Any:
        batches = super().__iter__()
        return _one_ahead(batches) if self.read_ahead else batches

    # The module's checkpoint holds the step. Having these tells Lightning that the loader can resume.
    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def make_loader(batches: Batches, first: Callable[[], int], workers: int, pin: bool, read_ahead: bool) -> Loader:
    loader = Loader(
        batches,
        batch_size=None,
        sampler=Steps(len(batches), first),
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=_outlive_signals,
        pin_memory=pin,
        generator=torch.Generator(),  # or each pass would draw from the user's global one
    )
    loader.read_ahead = read_ahead and not workers
    return loader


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

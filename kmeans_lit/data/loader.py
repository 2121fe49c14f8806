"""Batches that follow a plan: whole, read ahead, and from any step on."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.devices import read_ahead
from kmeans_lit.core.init.start import settles_at_start
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.errors import UserError
from kmeans_lit.gpus import free_bytes
from kmeans_lit.io.matrix import ArrayMatrix, positions
from kmeans_lit.kernels.sparse import least_step_rows
from kmeans_lit.parallel.distributed import World

KEPT_BYTES = 2**28  # on a CPU, the training batches of an input this small are kept
KEPT_SHARE = 0.6  # of what the model leaves free of a GPU's memory, likewise
AHEAD_BYTES = 3 * 2**30  # of pinned memory, that threads may fill ahead of a GPU
WHOLE_ROWS = 16  # per cluster: CPU processes each read all of a batch that has fewer
GPU_BYTES_PER_CELL = 32  # of K x D: the least that a fit and its scores need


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
    whole: bool = False  # whether each process reads all of a shuffled batch

    @property
    def located(self) -> bool:
        """Whether an item has only the positions of its rows, which are on a GPU."""
        return self.part == "fitted" and self.dataset.resident is not None

    def __getitem__(self, place: tuple[int, bool]) -> Batch:
        step, shuffled = place
        whole = self.whole and shuffled
        starts, stops = self.plan.ranges(step, World() if whole else self.world, shuffled)
        if self.part == "fitted":
            if self.located:
                batch = self.dataset.locate(starts, stops)
            else:
                batch = self.dataset.read(starts, stops, pinned=self.pinned)
            if self.plan.lanes and shuffled and not self.pinned:  # one process must see the order that several do
                rows = positions(starts, stops)[slice(None) if batch.kept is None else batch.kept]
                batch = batch.select(torch.from_numpy(self.plan.in_lane_order(rows)))
            batch.last, batch.whole = step == len(self.plan) - 1, whole
            return batch
        batch = self.dataset.read_span(range(starts[0], stops[0]), self.pinned)
        if self.part == "all" or batch.held_out is None:
            return batch
        return batch.select(batch.held_out.nonzero()[:, 0], self.pinned and batch.rows.is_cpu)


class Loader:
    """Not a DataLoader, to which Lightning would add a sampler that repeats rows."""

    def __init__(
        self, batches: Batches, device: torch.device, model: Model | None = None, cut_short: bool = False
    ) -> None:
        """Every pass begins at the step that `model` has reached, and is in the order that it asks for.

        A pass that is `cut_short` takes only its first batches, which must then be fair draws.
        """
        dataset, cuda = batches.dataset, device.type == "cuda"
        batches = replace(batches, whole=not cuda and _pays_to_read_whole(batches, model))
        self.batches, self.model, self.device = replace(batches, pinned=cuda), model, device
        self.cut_short = cut_short
        self._kept: dict[tuple[int, bool], Batch] = {}
        self._places: list[tuple[int, bool]] = []  # that the workers are to read in this pass
        row_bytes = dataset.row_cells * dataset.source.features.dtype.itemsize + 8
        self._keeps = len(self) == 1 or batches.located
        if batches.part == "fitted" and not self._keeps:
            # Sparse rows stay on the host.
            room = KEPT_SHARE * free_bytes(device) if cuda and dataset.nonzeros is None else KEPT_BYTES
            self._keeps = dataset.shape[0] * row_bytes <= room * (1 if batches.whole else batches.world.size)
        self._threads = _reading_threads(self.batches, row_bytes) if len(self) > 1 else 0
        self._workers: DataLoader | None = None
        # Workers would each decode a file that cannot be read by position from its start.
        if dataset.config.workers and dataset.source.seekable and dataset.resident is None and not self._keeps:
            self._workers = DataLoader(
                replace(batches, pinned=False),  # type: ignore[arg-type]  # a worker cannot pin memory
                batch_size=None,
                sampler=self._places,
                collate_fn=_unchanged,
                num_workers=dataset.config.workers,
                persistent_workers=True,
                worker_init_fn=_outlive_signals,
                pin_memory=cuda,
                generator=torch.Generator(),  # or each pass would draw from the user's global one
            )

    @classmethod
    def in_order(
        cls, dataset: Dataset, world: World, device: torch.device, part: str = "all", more_cells: int = 0
    ) -> "Loader":
        """A batch leaves room for `more_cells` of four bytes per row."""
        on_gpu = device.type == "cuda" and dataset.nonzeros is None
        plan = BatchPlan.in_order(dataset.shape[0], dataset.row_cells + more_cells, on_gpu, world.size)
        return cls(Batches(dataset, plan, world, part), device)

    def __len__(self) -> int:
        return len(self.batches.plan)

    def __iter__(self) -> Iterator[Batch]:
        first, shuffled = (self.model.state.steps, self.model.state.shuffled) if self.model else (0, True)
        shuffled = shuffled or self.cut_short
        places = [(step, shuffled) for step in range(first, len(self))]
        if self._workers is not None:
            self._places[:] = places
            return _from_workers(self._workers)
        self._kept = {place: batch for place, batch in self._kept.items() if place[1] == shuffled}
        return self._read(places)

    def _read(self, places: list[tuple[int, bool]]) -> Iterator[Batch]:
        batches, kept = self.batches, self._kept
        fresh = read_ahead(batches.__getitem__, [place for place in places if place not in kept], self._threads)
        for place in places:
            batch = kept.get(place) or next(fresh)
            if self._keeps:
                kept[place] = batch
            yield batches.dataset.gather(batch.to(self.device)) if batches.located else batch

    def release(self) -> None:
        """Let go of the rows that may be on a device. A Trainer holds its loader long after the fit."""
        self._kept.clear()
        self.batches = replace(self.batches, dataset=replace(self.batches.dataset, resident=None))

    # The module's checkpoint holds the step. Having these tells Lightning that the loader can resume.
    def state_dict(self) -> dict:
        return {}

    def load_state_dict(self, state: dict) -> None:
        pass


def _pays_to_read_whole(batches: Batches, model: Model | None) -> bool:
    """With few rows to a cluster, reading the other processes' rows too costs less than a step's all-reduce."""
    if type(model) is not Model or not isinstance(model.state.method, MiniBatch) or batches.dataset.nonzeros:
        return False
    few_rows = batches.plan.block > 0 and batches.plan.batch_size < WHOLE_ROWS * model.k
    return batches.world.size > 1 and few_rows and all(batches.world.all_gather(batches.dataset.is_local))


def _reading_threads(batches: Batches, row_bytes: int) -> int:
    dataset = batches.dataset
    if dataset.resident is not None:  # threads can work out positions, and the rest is the device's work
        return dataset.readers if batches.located else 0
    if not batches.pinned:
        return 0 if isinstance(dataset.source.features, ArrayMatrix) else 1
    batch_bytes = row_bytes * batches.plan.batch_size // batches.world.size
    return max(1, min(dataset.readers, AHEAD_BYTES // max(1, batch_bytes)))


def room_for_rows(device: torch.device, params: Hyperparameters, width: int) -> float:
    """Return the bytes of rows that a GPU may keep during this fit. Refuse one that has no room for the model."""
    if device.type != "cuda":
        return 0
    needed, free = GPU_BYTES_PER_CELL * params.k * width * (params.levels or 1), free_bytes(device)
    if needed > free:
        raise UserError(
            f"k={params.k:,} centers of {width:,} columns need at least {needed / 1e6:,.0f} MB on the GPU, which has "
            f"{free / 1e6:,.0f} MB free. Choose a smaller k, free the GPU, or run on the CPU."
        )
    return KEPT_SHARE * (free - needed)


def plan_training(dataset: Dataset, params: Hyperparameters, world: World, device: torch.device) -> BatchPlan:
    assert dataset.survey is not None
    lloyd, gpu = params.algorithm == "lloyd", device.type != "cpu"
    mixed = not lloyd and dataset.survey.shuffled
    batch_size, groups = dataset.config.batch_size, dataset.source.groups
    (rows, width), k = dataset.shape, params.k
    if dataset.nonzeros is None and settles_at_start(rows, width, params):
        mixed = False  # whole passes gain nothing from small batches
    least = least_step_rows(k, width, dataset.nonzeros)
    return BatchPlan.choose(
        rows, dataset.row_cells, k, batch_size,
        mixed=mixed, gpu=gpu, seed=params.seed, world_size=world.size, groups=groups, least=least, lloyd=lloyd,
    )  # fmt: skip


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
    if sys.platform != "linux" or multiprocessing.get_start_method() != "fork":
        return iter(reader)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return iter(reader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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

"""A user's own loader on several processes or workers: every row counts once, and all take the same steps."""

import pickle
import zlib
from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, is_dataclass
from itertools import chain, count, cycle, islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, has_iterable_dataset, sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.parallel.distributed import World

COMPARED = 16  # a reader whose first so many batches are another's is taken to read the same stream
SUMMED = 10_000  # a stream that has not ended after so many batches is taken to be endless, and is checked no further
REPEATED = (
    "Several {} read the same rows, but not in the same batches, so these cannot be counted once. "
    "Give each its own rows, by {}, or seed their shuffling alike."
)


@dataclass
class Padding:
    """A batch that only keeps its process in step. The user's hooks need a real one, but its rows do not count."""

    batch: Any


def shared_out(loader: Any, world: World) -> Any:
    """Return a loader that is as long in every process, and repeats no other's rows."""
    length, is_stream = sized_len(loader), has_iterable_dataset(loader)
    workers = max(1, getattr(loader, "num_workers", 0)) if is_stream else 1
    if length is not None and is_stream:
        length += workers - 1  # it is only a claim, and each worker may end on a short batch of its own
    elif world.size == workers == 1:
        return loader
    holders = loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    if dealt := any(isinstance(getattr(holder, "sampler", None), DistributedSampler) for holder in holders):
        length = sized_len(loader := _unpadded(loader))
    lengths: list[Any] = world.all_gather(length)
    if dealt and len(set(lengths)) == 1:
        return loader
    length = None if None in lengths else max(lengths)
    return Share(loader, world, length, workers, distinct=dealt or world.size == 1)


class _Workers:
    """A stream's workers take turns. If each of them reads all of it, only the first one's batches count."""

    def __init__(self, loader: Any, count: int) -> None:
        self.loader, self.count, self._to_sum = loader, count, SUMMED

    def __iter__(self) -> Iterator:
        turns, sums = zip(cycle(range(self.count)), self.loader), [0] * self.count
        copies: list = []
        for worker, batch in turns:  # for as long as they are alike
            sums[worker] += checksum(batch)
            if worker and sums[worker] == sums[0]:
                copies = [*copies, batch][:COMPARED]
                continue
            yield batch
            if worker:
                break
        if len(set(sums)) == 1:
            return
        if len(copies) < COMPARED:  # so all that were left out are still here
            yield from copies
            for worker, batch in turns:
                sums[worker] += checksum(batch) if self._to_sum > 0 else 0
                self._to_sum -= 1
                yield batch
        if len(copies) == COMPARED or len(set(sums)) == 1:
            raise UserError(REPEATED.format("of the loader's workers", "torch.utils.data.get_worker_info"))
        self._to_sum = 0


class Share:
    """This process's batches, unless an earlier process has the same, and then `Padding` while another has any."""

    def __init__(self, loader: Any, world: World, length: int | None, workers: int, distinct: bool) -> None:
        self.loader, self.world, self.length = loader, world, length
        self._batches = _Workers(loader, workers) if workers > 1 else loader
        self._to_sum = 0 if distinct else SUMMED + (length or 0)  # none once the processes are known to differ
        _auto_add_worker_init_fn(loader, world.rank)
        if hasattr(loader, "load_state_dict"):  # Lightning would give all processes the first one's state
            self.state_dict = lambda: loader.state_dict() | {"shares": world.all_gather(loader.state_dict())}
            self.load_state_dict = lambda state: loader.load_state_dict(_own_state(state, world))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The loader has no length.")
        return self.length

    def __iter__(self) -> Iterator:
        self._checksum = 0
        batches: Iterator = map(self._noted, self._batches)
        first, copies = self._compare_first(batches)
        if (padding := self._padding(first)) is None:
            return
        batches = chain(first, batches)
        for step in count(1):
            batch = next(batches, padding)
            is_last = step == self.length
            is_over = self.length is None and all(self.world.all_gather(batch is padding))
            if (is_last or is_over or any(copies)) and self._copies() != copies:
                raise UserError(REPEATED.format("processes", "its rank or with a DistributedSampler"))
            if not any(copies):
                self._to_sum = 0 if is_last or is_over else self._to_sum - 1
            if not is_over:
                yield padding if copies[self.world.rank] else batch
            if is_last or is_over:
                return

    def _compare_first(self, batches: Iterator) -> tuple[list, list[bool]]:
        """Read until the processes differ. Return those batches, and which processes are copies."""
        first = list(islice(batches, 1))
        for _ in range(COMPARED):
            if not any(copies := self._copies()):
                break
            first[-1:] = [*deepcopy(first[-1:]), *islice(batches, 1)]  # the loader may fill the same memory again
        return first, copies

    def _padding(self, first: list) -> Padding | None:
        """A process that has no batch borrows one. None tells that no process has any."""
        filled = self.world.all_gather(bool(first))
        if any(filled) and not all(filled):
            lender = filled.index(True)
            first = self.world.all_gather(first[:1] if self.world.rank == lender else [])[lender]
        return Padding(first[0]) if first else None

    def _noted(self, batch: Any) -> Any:
        self._checksum += checksum(batch) if self._to_sum > 0 else 0
        return batch

    def _copies(self) -> list[bool]:
        """Tell of each process whether it has so far read the same rows as an earlier one."""
        sums = self.world.all_gather(self._checksum)
        return [total > 0 and total in sums[:rank] for rank, total in enumerate(sums)]


def _own_state(state: dict[str, Any], world: World) -> dict[str, Any]:
    shares = state.pop("shares", ())
    return shares[world.rank] if len(shares) == world.size else state


def _unpadded(part: Any) -> Any:
    """Return a copy of a loader or a sampler, whose `DistributedSampler` repeats no row to even out the shares."""
    if isinstance(part, DataLoader | BatchSampler):
        inner = {name: _unpadded(getattr(part, name, None)) for name in ("sampler", "batch_sampler")}
        vars(part := copy(part)).update(inner, _iterator=None)
    elif type(part) in (DistributedSampler, DistributedSamplerWrapper) and not part.drop_last:
        part, rows = copy(part), len(part.dataset)
        part.total_size, part.num_samples = rows, len(range(part.rank, rows, part.num_replicas))
        # Lightning deals out the draws of the user's own sampler, so all processes must draw alike.
        theirs: Any = getattr(part.dataset, "_sampler", None)
        if getattr(theirs, "generator", True) is None:
            theirs.generator = torch.Generator().manual_seed(part.seed)
    return part


def checksum(part: Any) -> int:
    """Return a sum over the rows of any kind of batch, so that their order does not matter."""
    if is_sparse(part):
        part = as_tensor(part).csr  # type: ignore[attr-defined]
    elif isinstance(part, torch.Tensor):
        part = part.detach().cpu().unsqueeze(-1).contiguous().view(torch.uint8).numpy()
    elif is_dataclass(part) or isinstance(part, Batch):
        part = vars(part)
    if isinstance(part, Mapping | list | tuple):
        return sum(map(checksum, part.values() if isinstance(part, Mapping) else part))
    if isinstance(part, np.ndarray) and part.dtype != object:
        return sum(zlib.crc32(row.tobytes()) + 1 for row in np.atleast_1d(part))
    return zlib.crc32(pickle.dumps(part))

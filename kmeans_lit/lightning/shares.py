"""A user's own loader on several processes: every row counts once, and all processes take the same steps."""

import pickle
import zlib
from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, is_dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, has_iterable_dataset, sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from kmeans_lit.core.batch import as_tensor
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.parallel.distributed import World

COMPARED = 16  # a process whose first so many batches are another's is taken to read the same stream
REPEATED = (
    "Several processes read the same rows, but not in the same batches, so these cannot be counted once. "
    "Give each process its own rows, by its rank or with a DistributedSampler, or seed their shuffling alike."
)


@dataclass
class Padding:
    """A batch that only keeps its process in step. The user's hooks need a real one, but its rows do not count."""

    batch: Any


def shared_out(loader: Any, world: World) -> Any:
    """Return a loader that is as long in every process, and repeats no other's rows."""
    holders = loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    if dealt := any(isinstance(getattr(holder, "sampler", None), DistributedSampler) for holder in holders):
        loader = _unpadded(loader)
    length = sized_len(loader)
    if length is not None and has_iterable_dataset(loader):  # each worker may end on a short batch of its own
        length += max(0, getattr(loader, "num_workers", 0) - 1)
    lengths = world.all_gather(length)
    if dealt and len(set(lengths)) == 1:
        return loader
    return Share(loader, world, None if None in lengths else max(filter(None, lengths), default=0), dealt)


class Share:
    """This process's batches, unless an earlier process has the same, and then `Padding` while another has any."""

    def __init__(self, loader: Any, world: World, length: int | None, distinct: bool) -> None:
        self.loader, self.world, self.length = loader, world, length
        self._distinct = distinct  # whether the processes are known to have different rows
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
        self._checksum, world = 0, self.world
        batches = map(self._noted, self.loader)
        first = list(islice(batches, 1))
        for _ in range(COMPARED):
            if not any(copies := self._copies()):
                break
            first[-1:] = [*deepcopy(first[-1:]), *islice(batches, 1)]  # the loader may fill the same memory again
        if not any(filled := world.all_gather(bool(first))):
            return
        lent = [] if all(filled) else world.all_gather(first[:1] if world.rank == filled.index(True) else [])
        spare, mine = next(chain(first, *lent)), chain(first, batches)
        for step in count(1):
            batch = next(mine, None)
            ended = all(world.all_gather(batch is None)) if self.length is None else step >= self.length
            if (ended or any(copies)) and self._copies() != copies:
                raise UserError(REPEATED)
            self._distinct |= ended and not any(copies)
            if not ended or step == self.length:
                yield Padding(spare) if batch is None or copies[world.rank] else batch
            if ended:
                return

    def _noted(self, batch: Any) -> Any:
        self._checksum += 0 if self._distinct else checksum(batch)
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
    elif is_dataclass(part):
        part = vars(part)
    if isinstance(part, Mapping | list | tuple):
        return sum(map(checksum, part.values() if isinstance(part, Mapping) else part))
    if isinstance(part, np.ndarray) and part.dtype != object:
        return sum(zlib.crc32(row.tobytes()) + 1 for row in np.atleast_1d(part))
    return zlib.crc32(pickle.dumps(part))

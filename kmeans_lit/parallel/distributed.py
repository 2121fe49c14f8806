"""The processes that share a job, and the few ways in which they talk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from kmeans_lit.errors import UserError
from kmeans_lit.parallel.stopping import wait_interruptibly

T = TypeVar("T")

PATIENCE = timedelta(days=21)  # no limit in effect; much more would overflow 32 bits of milliseconds
_object_groups: WeakKeyDictionary = WeakKeyDictionary()  # by the default group, with which they end


def patient_group(meeting: timedelta = PATIENCE) -> Any:
    """Return a new group of Gloo's. Once all have met, a wait in it ends when a peer dies, and so needs no timeout."""
    group = dist.new_group(backend="gloo", timeout=meeting)
    group.set_timeout(PATIENCE)
    return group


def object_group() -> Any:
    """Return the group that carries objects. All processes must make their first call at the same time.

    Pickles so stay out of a GPU's memory, and the leader may work alone for as long as it takes.
    """
    if dist.group.WORLD not in _object_groups:
        _object_groups[dist.group.WORLD] = patient_group()
    return _object_groups[dist.group.WORLD]


def meet(join: Callable[[], Any]) -> None:
    """Wait in `join` for the other processes, which may be late or never come."""
    try:
        wait_interruptibly(join)
    except RuntimeError as error:  # Gloo's failure to connect has no class of its own
        if not isinstance(error, dist.DistStoreError | dist.DistNetworkError) and "connectFullMesh" not in str(error):
            raise
        raise ConnectionError(  # no UserError, after which a sweep would wait as long again for its next job
            f"The processes of this run did not meet: {str(error).splitlines()[0].rstrip('.')}. Check that all have "
            "started and can reach the first one's address and port. +trainer.timeout=SECONDS sets how long they wait."
        ) from None


def _exchange(collective: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    wait_interruptibly(lambda: collective(*arguments, **options, group=object_group()))


@dataclass(frozen=True)
class World:
    """Every process must make the same calls in the same order. One process alone makes no use of torch.distributed."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, trainer: Any) -> "World":
        return cls() if trainer is None else cls(trainer.global_rank, trainer.world_size)

    @classmethod
    def current(cls) -> "World":
        """Return that of torch's default group, whoever has started it."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """Return this process's part of `count` things. The parts follow one another in order of rank."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_reduce(self, *tensors: Tensor, op: str = "SUM") -> list[Tensor]:
        """Return the sum, or the "MIN" or "MAX", of each tensor over the processes, in one message."""
        if self.size == 1:
            return list(tensors)
        packed = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(packed, getattr(dist.ReduceOp, op))
        parts = packed.split([tensor.numel() for tensor in tensors])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

    def all_gather(self, mine: T) -> list[T]:
        everyone = [mine] * self.size
        if self.size > 1:
            _exchange(dist.all_gather_object, everyone, mine)
        return everyone

    def gather(self, mine: T) -> list[T]:
        """Return everyone's in the leader, and nothing in the others."""
        everyone = [mine] * self.size if self.is_leader else None
        if self.size > 1:
            _exchange(dist.gather_object, mine, everyone, dst=0)
        return everyone or []

    def broadcast(self, mine: T) -> T:
        parcel = [mine]
        if self.size > 1:
            _exchange(dist.broadcast_object_list, parcel, src=0)
        return parcel[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise in every process the mistake that one of them meets. The block must not talk to the others."""
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = error
        for reported in self.all_gather(failure):
            if reported is not None:
                raise reported


@dataclass
class Requests:
    """A request is made in any process, rides in a step's all-reduce, and is granted in all at the same step."""

    KINDS = ("save", "stop", "end")  # "stop" interrupts a fit, and "end" completes it
    pending: set[str] = field(default_factory=set)
    granted: set[str] = field(default_factory=set)

    def votes(self) -> tuple[float, ...]:
        return tuple(float(kind in self.pending) for kind in self.KINDS)

    def grant(self, votes: list[float]) -> None:
        self.granted |= {kind for kind, count in zip(self.KINDS, votes, strict=True) if count}
        self.pending -= self.granted

"""Where work runs: copies between the host and a device, and the threads of the host.

A plain `to`, `item` or mask makes the host wait for all queued work. A call leaves thread settings as it found them.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from kmeans_lit.kernels import TINY_WORK
from kmeans_lit.parallel.host import limit_threads

CPU = torch.device("cpu")
MOST_PINNED_BYTES = 2**30  # torch never gives pinned memory back, so a user's whole array must not be pinned
T = TypeVar("T")

_blas_locks = defaultdict[int, threading.Lock](threading.Lock)  # by process, since one may be held at a fork

limit_threads()


def computing_device(device: torch.device) -> torch.device:
    """Return where work for `device` is done. Apple's GPU has no float64, which totals and exact labels need."""
    return CPU if device.type == "mps" else device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to `device`. Only pinned memory can be copied from while the host goes on."""
    if device.type == "cuda" and tensor.is_cpu and (tensor.nbytes <= MOST_PINNED_BYTES or tensor.is_pinned()):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def picked(values: Tensor, chosen: Tensor | slice) -> Tensor:
    """Return `values[chosen]`, for a slice, or a mask or positions that are on the host."""
    if isinstance(chosen, slice) or (values.is_cpu and chosen.dtype == torch.bool):
        return values[chosen]
    return values.index_select(0, send(chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen, values.device))


def read(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors on the host, in one copy and so for one wait."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    packed = torch.cat([tensor.flatten().double() for tensor in tensors]).cpu()
    parts = packed.split([tensor.numel() for tensor in tensors])
    return [part.view(like.shape).to(like.dtype) for part, like in zip(parts, tensors, strict=True)]


def write(target: Tensor, values: Tensor) -> None:
    """Queue a copy of the host's `values` into `target`."""
    target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)


def read_ahead(read: Callable[[Any], T], places: Iterable, threads: int) -> Iterator[T]:
    """Yield `read(place)` for each place in order, while so many threads work on the next ones."""
    if not threads:
        yield from map(read, places)
        return

    def read_alone(place: Any) -> T:
        with threads_for(0):  # or else each reader would start a team of torch's threads
            return read(place)

    with ThreadPoolExecutor(threads, "kmeans-lit-reader") as readers:
        coming = deque[Future[T]]()
        for place in places:
            coming.append(readers.submit(read_alone, place))
            if len(coming) > threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


@contextmanager
def threads_for(work: int) -> Iterator[None]:
    """On a busy machine, each of the many calls of tiny work would wait for torch's other threads.

    OpenMP's limit is the calling thread's own. `torch.set_num_threads` would also set MKL's, and that of new threads.
    """
    limited = torch.get_num_threads() > 1 and work <= TINY_WORK
    with _pools().select(user_api="openmp").limit(limits=1) if limited else nullcontext():
        yield


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so of two fits that overlapped, the second would restore the first's."""
    with _blas_locks[os.getpid()], _pools().select(user_api="blas").limit(limits=1):
        yield


_pools = cache(ThreadpoolController)  # finding them takes longer than a small fit

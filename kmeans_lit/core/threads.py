"""Threads: several to read ahead, and only one for small work. The process's settings are left as they were."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

from kmeans_lit.kernels import TINY_WORK

T = TypeVar("T")

_blas_lock = threading.Lock()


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
    with _blas_lock, _pools().select(user_api="blas").limit(limits=1):
        yield


_pools = cache(ThreadpoolController)  # finding them takes longer than a small fit

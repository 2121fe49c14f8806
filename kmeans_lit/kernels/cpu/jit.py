"""How the CPU kernel is compiled, and how its loops are spread over threads."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

from kmeans_lit.kernels.cpu.simd import call

SPAN_WORK = 2**23  # the least multiply-adds worth handing to a thread through Python
VALUE_WORK = 32  # multiply-adds that take as long as fetching and handling one value of a row
SPANS_PER_THREAD = 4  # so that a thread with light spans takes more of them
_jit: Any = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# Numba's fallback thread pool aborts the process when two threads enter it.
_pool_lock = threading.Lock()


def compiled(**options: Any) -> Any:
    """Compile on first use, and keep the result on disk if there is anywhere to write it."""

    def decorate(function: Any) -> Any:
        try:
            return _jit(function, cache=True, no_cfunc_wrapper=True, **options)
        except RuntimeError:
            return _jit(function, no_cfunc_wrapper=True, **options)

    return decorate


# These allocate nothing, so they skip reference counting, whose atomics the threads would fight over.
borrowing = compiled(_nrt=False)
inlined = _jit(forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def aligned(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Return an empty array of 4-byte values on a cache line. Vectors that straddle two load at half the speed."""
    size = math.prod(shape)
    spare = np.empty(size + 16, dtype)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(spare.data)) % 64 // 4
    return spare[skip : skip + size].reshape(shape)


@contextmanager
def pool(threads: int) -> Iterator[None]:
    """Hold Numba's threads. They are torch's too, which spin between its operations and would starve any others."""
    with _pool_lock:
        torch_threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        # Starting its pool makes Numba reset the OpenMP thread count that it shares with torch.
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        yield


def spread(loop: Callable[..., None], count: int, work: int, *args: Any) -> None:
    """Call `loop(*args, start, stop)` on spans that cover `count` items, each worth `work` multiply-adds.

    The threads call back into Python, so one small parallel function serves every loop, and none compiles twice.
    """
    threads = torch.get_num_threads()
    parts = min(count, count * work // SPAN_WORK, threads * SPANS_PER_THREAD)
    if min(threads, parts) <= 1:
        return loop(*args, 0, count)
    loop(*args, 0, 0)  # compiles here, since a worker's stack may be too small for LLVM
    spans = iter([(count * part // parts, count * (part + 1) // parts) for part in range(parts)])
    failures: list[BaseException] = []

    @ctypes.CFUNCTYPE(None)
    def worker() -> None:
        try:
            for span in spans:
                loop(*args, *span)
        except BaseException as failure:  # ctypes would swallow it, even an interrupt
            failures.append(failure)

    with pool(min(threads, parts)):
        # `ctypes.cast` would make a cycle, which keeps `args` alive.
        _fork(ctypes.c_void_p.from_address(ctypes.addressof(worker)).value, min(threads, parts))
    if failures:
        raise failures[0]


@compiled(parallel=True)
def _fork(address: int, threads: int) -> None:
    for _ in numba.prange(threads):
        call(address)

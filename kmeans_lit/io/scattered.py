"""Many short reads of a file, compiled. From Python, each would take the interpreter's lock away from the fit."""

from typing import Any

import numpy as np
from numba import types

from kmeans_lit.kernels.cpu.jit import borrowing

_pread: Any = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))


@borrowing
def read_whole_ranges(descriptor: int, firsts: np.ndarray, lengths: np.ndarray, address: int) -> int:
    """Read the ranges of bytes to `address`, one after another, until one comes short. Return how many were whole."""
    for number in range(len(firsts)):
        if _pread(descriptor, address, lengths[number], firsts[number]) != lengths[number]:
            return number
        address += lengths[number]
    return len(firsts)

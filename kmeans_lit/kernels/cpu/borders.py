"""The dynamic program of core/init/borders.py: the best c clusters up to each end follow from the best c - 1.

The best start of the last cluster never falls as its end grows. So the ends are taken at ever finer strides, and each
looks only between the starts of its two neighbors, which makes K N log N steps in all. Nor does a start fall when there
is one more cluster, unless the borders are confined. That rules out the lowest starts, and the lowest ends.
"""

import numpy as np
from numba import uint64

from kmeans_lit.kernels.cpu.jit import compiled

ROUNDING = 2.0**-52
LANES = 3  # starts that are tried without a branch. Most ends have no more.


@compiled(fastmath=False)
def best_borders(
    all_masses: np.ndarray, all_sums: np.ndarray, lows: np.ndarray, highs: np.ndarray, borders: np.ndarray,
    first: int, stop: int,
) -> None:  # fmt: skip
    """Fill in P x (K + 1) `borders`, each from its low to its high, given P x (N + 1) prefix sums."""
    k, size = len(lows) - 1, all_masses.shape[1]
    starts = np.zeros((k + 1, (highs - lows).max() + 3), np.int32)  # a slot for each end, and a bound to either side
    before, worth, free = np.zeros(size), np.zeros(size), lows[k - 1] == 0 and highs[1] == highs[k]
    for problem in range(first, stop):
        masses, sums, worth[0], least_end = all_masses[problem], all_sums[problem], 0.0, 0
        for cluster in range(1, k + 1):
            before, worth, chosen, fewer = worth, before, starts[cluster], starts[cluster - 1]
            least_start, least_end, shift = least_end, highs[k] if free else lows[cluster], lows[cluster] - 1
            for _ in range(free * (k - cluster)):
                least_end = fewer[least_end + 1]
            left, right = least_end - 1 - shift, highs[cluster] + 1 - shift
            chosen[left], chosen[right], stride = least_start, highs[cluster - 1], 1 << int(np.log2(right - left - 1))
            while stride:
                for slot in range(left + stride, right, 2 * stride):
                    end = uint64(slot + shift)
                    high = min(chosen[uint64(min(slot + stride, right))], slot + shift)
                    low = min(max(chosen[uint64(slot - stride)], free * fewer[end * free + uint64(1)]), high)
                    best, best_start = -1.0, uint64(low)
                    while low <= high:
                        for lane in range(LANES):
                            start = uint64(min(low + lane, high))
                            run = sums[end] - sums[start]
                            total = before[start] + run * run / (masses[end] - masses[start] + ROUNDING)
                            if total > best:
                                best, best_start = total, start
                        low += LANES
                    worth[end], chosen[uint64(slot)] = best, best_start
                stride //= 2
        borders[problem, k] = highs[k]
        for cluster in range(k, 0, -1):
            borders[problem, cluster - 1] = starts[cluster, borders[problem, cluster] - lows[cluster] + 1]

"""The CPU kernel: distances, argmin and totals fused over tiles that stay in cache, compiled by Numba.

A tile is LANES rows, transposed, so that one vector holds a column and each lane ranks the centers for one row.
"""

import threading
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, rounding_slack
from kmeans_lit.kernels.simd import (
    BLOCK,
    LANES,
    add_weighted,
    if_less,
    load,
    load_block,
    multiply_add,
    prefetch,
    splat,
    splat_block,
    store,
    subtract,
    sum_lanes,
    transpose_block,
)

LINE = 16  # floats in a cache line
GROUP = 6  # centers scored at once
PRIVATE_TOTALS = 2**22  # the most cells of totals that the threads hold between them
THREAD_WORK = 2**19  # the least rows x K x (D + 4) worth waking a thread for
NO_WEIGHTS, NO_AXES = np.empty(0, np.float64), np.empty((0, 0), np.float32)

compiled: Any = partial(numba.njit, cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# These allocate nothing, so they skip reference counting, whose atomics the threads would fight over.
inlined = compiled(cache=False, forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Numba's fallback thread pool aborts the process when two threads enter it.
_pool_lock = threading.Lock()


class FusedAssigner(Assigner):
    def __init__(self, centers: Tensor, axes: Tensor | None = None) -> None:
        super().__init__(centers, axes)
        self._packed = _pack(centers.numpy())

    def assign(self, rows: Tensor, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        (count, width), k = rows.shape, len(self.centers)
        sides = self.sides(tally)
        threads = max(1, min(torch.get_num_threads(), count * k * (width + 4) // THREAD_WORK))
        # With huge totals, adding up is a sliver of the work, and one thread does it afterwards into one copy.
        private = threads * k * sides * (width + EXTRAS) <= PRIVATE_TOTALS
        totals = np.zeros((threads if private else 1, k, sides, width + EXTRAS))
        labels, distances = np.empty(count, np.int32), np.empty(count, np.float32)
        margins = np.empty(0 if private else count, np.float32)
        job = (
            rows.float().numpy(),
            self.centers.numpy(),
            NO_WEIGHTS if weights is None else weights.numpy(),
            NO_AXES if self.axes is None else self.axes.numpy(),
            labels,
            distances,
            margins,
        )
        packed, slack = self._packed, rounding_slack(width)
        if threads == 1:
            _assign(job, packed, slack, totals[0], 0, count)
        else:
            with _pool_lock:
                torch_threads = torch.get_num_threads()
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
                # Starting its pool makes Numba reset the OpenMP thread count that it shares with torch.
                if torch.get_num_threads() != torch_threads:
                    torch.set_num_threads(torch_threads)
                _assign_in_parallel(*job, packed, slack, totals, threads)
        if not private:
            _tally(job, margins, totals[0], 0, count)
        total = totals[0] if len(totals) == 1 else totals.sum(0)
        return Assignment(torch.from_numpy(labels), torch.from_numpy(distances), torch.from_numpy(total))


@compiled
def _pack(centers: np.ndarray) -> np.ndarray:
    """Lay out -2 x center and then |center|^2 in the order `_rank` reads them. The padding never wins."""
    k, width = centers.shape
    packed = np.zeros((-(-k // GROUP), width + 1, GROUP), np.float32)
    for member in range(GROUP):
        packed[-1, width, member] = np.inf
    for j in range(k):
        group, member, norm = j // GROUP, j % GROUP, 0.0
        for d in range(width):
            packed[group, d, member] = -2 * centers[j, d]
            norm += np.float64(centers[j, d]) ** 2
        packed[group, width, member] = norm
    return packed


@compiled(parallel=True)
def _assign_in_parallel(
    rows: Any, centers: Any, weights: Any, axes: Any, labels: Any, distances: Any, margins: Any,
    packed: np.ndarray, slack: float, totals: np.ndarray, threads: int,
) -> None:  # fmt: skip
    for thread in numba.prange(threads):
        share = np.int64(thread)
        start, stop = len(rows) * share // threads, len(rows) * (share + 1) // threads
        job = (rows, centers, weights, axes, labels, distances, margins)
        _assign(job, packed, slack, totals[share % len(totals)], start, stop)


@compiled
def _assign(job: Any, packed: np.ndarray, slack: float, totals: np.ndarray, start: int, stop: int) -> None:
    """Label rows `start` to `stop`. Total them too, unless the job keeps its margins for that to be done later."""
    lines = packed.shape[1] + BLOCK
    scratch = np.zeros((lines + 6) * LANES, np.float32)
    # Vectors that straddle cache lines load at half the speed.
    skip = -(np.int64(scratch.ctypes.data) // 4) % LINE
    aligned = scratch[skip : skip + (lines + 5) * LANES].reshape(lines + 5, LANES)
    _assign_tiles(job, packed, slack, totals, start, stop, aligned[:lines], aligned[lines:-1], aligned[-1])


@inlined
def _assign_tiles(
    job: Any, packed: Any, slack: float, totals: Any, start: int, stop: int, tile: Any, ranks: Any, margins: Any
) -> None:
    rows, centers, _, _, labels, _, kept_margins = job
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        _transpose(rows, first, count, tile)
        _rank(tile, packed, ranks, rows, (first + LANES) * rows.shape[1])
        unsure = 0
        for lane in range(count):
            labels[np.uintp(first + lane)] = np.int32(ranks[0, lane])
            margins[lane] = ranks[2, lane] - ranks[1, lane]
            unsure += _may_be_unsure(ranks, lane, slack)
        if unsure:
            for lane in range(count):
                label = np.int64(ranks[0, lane])
                if margins[lane] <= slack * (ranks[3, lane] + packed[label // GROUP, rows.shape[1], label % GROUP]):
                    labels[first + lane], margins[lane] = _rank_exactly(rows, first + lane, centers)
        if len(kept_margins):
            for lane in range(count):
                kept_margins[first + lane] = margins[lane]
        else:
            _tally(job, margins, totals, first, first + count)


@inlined
def _may_be_unsure(ranks: np.ndarray, lane: int, slack: float) -> bool:
    best, second, norm = ranks[1, lane], ranks[2, lane], ranks[3, lane]
    # |center|^2 is at most 2 |row|^2 + 2 distance^2, which spares looking it up.
    return second - best <= np.float32(slack) * (np.float32(5) * norm + np.float32(2) * best)


@inlined
def _transpose(rows: np.ndarray, first: int, count: int, tile: np.ndarray) -> None:
    width = rows.shape[1]
    # Squares read up to BLOCK - 1 values past a row's end, which the very last rows cannot spare.
    if (first + LANES) * width + BLOCK <= rows.size:
        for lane in range(0, LANES, BLOCK):
            for d in range(0, width, BLOCK):
                transpose_block(rows, (first + lane) * width + d, width, tile, d * LANES + lane)
    else:
        for lane in range(count):
            for d in range(width):
                tile[d, lane] = rows[first + lane, d]


@inlined
def _rank(tile: np.ndarray, packed: np.ndarray, ranks: np.ndarray, rows: np.ndarray, coming: int) -> None:
    """Write per lane: the best center, the best and second-best |center|^2 - 2 row . center, and |row|^2.

    Meanwhile fetch the next tile, which starts at value `coming` of `rows`, a few cache lines per group.
    """
    width = packed.shape[1] - 1
    norm = splat(0)
    for d in range(width):
        norm = multiply_add(load(tile, d * LANES), load(tile, d * LANES), norm)
    store(ranks, 3 * LANES, norm)
    leaders = splat(0), splat(np.inf), splat(np.inf)
    end, stride = coming + LANES * width, LINE * (LANES * width // (LINE * len(packed)) + 1)
    for group in range(len(packed)):
        for value in range(coming + group * stride, min(end, coming + (group + 1) * stride), LINE):
            prefetch(rows, value)
        last = np.uintp(width)
        s0, s1, s2 = splat(packed[group, last, 0]), splat(packed[group, last, 1]), splat(packed[group, last, 2])
        s3, s4, s5 = splat(packed[group, last, 3]), splat(packed[group, last, 4]), splat(packed[group, last, 5])
        for d in range(width):
            column = load(tile, d * LANES)
            s0 = multiply_add(column, splat(packed[group, d, 0]), s0)
            s1 = multiply_add(column, splat(packed[group, d, 1]), s1)
            s2 = multiply_add(column, splat(packed[group, d, 2]), s2)
            s3 = multiply_add(column, splat(packed[group, d, 3]), s3)
            s4 = multiply_add(column, splat(packed[group, d, 4]), s4)
            s5 = multiply_add(column, splat(packed[group, d, 5]), s5)
        j = group * GROUP
        leaders = _challenge(_challenge(_challenge(leaders, s0, j), s1, j + 1), s2, j + 2)
        leaders = _challenge(_challenge(_challenge(leaders, s3, j + 3), s4, j + 4), s5, j + 5)
    store(ranks, 0, leaders[0])
    store(ranks, LANES, leaders[1])
    store(ranks, 2 * LANES, leaders[2])


@inlined
def _challenge(leaders: Any, score: Any, center: int) -> Any:
    label, best, second = leaders
    loser = if_less(best, score, score, best)
    return (
        if_less(score, best, splat(center), label),
        if_less(best, score, best, score),
        if_less(loser, second, loser, second),
    )


@inlined
def _rank_exactly(rows: np.ndarray, row: int, centers: np.ndarray) -> tuple[int, float]:
    label, best, second = 0, np.inf, np.inf
    for j in range(len(centers)):
        distance = 0.0
        for d in range(rows.shape[1]):
            distance += (np.float64(rows[np.uintp(row), d]) - centers[j, d]) ** 2
        if distance < best:
            label, best, second = j, distance, best
        elif distance < second:
            second = distance
    return label, second - best


@compiled(_nrt=False)
def _tally(job: Any, margins: np.ndarray, totals: np.ndarray, start: int, stop: int) -> None:
    """Measure rows `start` to `stop` against their centers, and add them to `totals`. `margins` begins at `start`."""
    width = job[0].shape[1]
    # Setting up a loop costs more than a narrow row does. With a constant width the compiler unrolls it.
    if width == 2:
        _tally_width(job, margins, totals, start, stop, 2)
    elif width == 3:
        _tally_width(job, margins, totals, start, stop, 3)
    else:
        _tally_width(job, margins, totals, start, stop, width)


@inlined
def _tally_width(job: Any, margins: np.ndarray, totals: np.ndarray, start: int, stop: int, width: int) -> None:
    rows, centers, weights, axes, labels, distances, _ = job
    sides, blocked = totals.shape[1], width - width % BLOCK
    for lane in range(stop - start):
        row = np.uintp(start + lane)
        label, distance, along = np.uintp(labels[row]), np.float32(0), np.float32(0)
        at_row, at_center = (start + lane) * width, np.intp(label) * width
        if blocked:
            squares = alongs = splat_block(0)
            for d in range(0, blocked, BLOCK):
                residuals = subtract(load_block(rows, at_row + d), load_block(centers, at_center + d))
                squares = multiply_add(residuals, residuals, squares)
                if sides == 2:
                    alongs = multiply_add(residuals, load_block(axes, at_center + d), alongs)
            distance, along = sum_lanes(squares), sum_lanes(alongs)
        for rest in range(width % BLOCK):
            column = np.uintp(blocked + rest)
            residual = rows[row, column] - centers[label, column]
            distance += residual * residual
            if sides == 2:
                along += residual * axes[label, column]
        distances[row] = distance
        if sides:
            # Arithmetic in place of a branch, which would be mispredicted for every other row.
            at_total = (np.intp(label) * sides + np.intp(along > 0)) * (width + EXTRAS)
            weight, flat = weights[row] if len(weights) else 1.0, totals.flat
            for d in range(0, blocked, BLOCK):
                add_weighted(totals, at_total + d, load_block(rows, at_row + d), weight)
            for rest in range(width % BLOCK):
                flat[np.uintp(at_total + blocked + rest)] += weight * rows[row, np.uintp(blocked + rest)]
            flat[np.uintp(at_total + width)] += weight
            flat[np.uintp(at_total + width + 1)] += weight * distance
            flat[np.uintp(at_total + width + 2)] += weight * margins[lane] if len(centers) > 1 else 0.0

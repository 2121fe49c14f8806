"""Every center in float32: distances, argmin and totals fused over tiles that stay in cache.

A tile is LANES rows, transposed, so that one vector holds a column and each lane ranks the centers for one row.
"""

from typing import Any

import numba
import numpy as np
import torch

from kmeans_lit.kernels.base import rounding_slack
from kmeans_lit.kernels.cpu.jit import borrowing, compiled, inlined, pool
from kmeans_lit.kernels.cpu.simd import (
    BLOCK,
    GROUP,
    LANES,
    LINE,
    if_less,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    transpose_block,
    widen,
)
from kmeans_lit.kernels.cpu.tally import UNSURE, Job, tally_span

THREAD_WORK = 2**19  # the least rows x K x (D + 4) worth waking a thread for


def score_all(job: Job, packed: np.ndarray, prices: np.ndarray, totals: np.ndarray) -> None:
    """Label and total the job's rows. If it keeps margins, fill those instead.

    Close calls are measured in float64, or left UNSURE if `prices` is empty.
    """
    (count, width), k = job.rows.shape, len(job.centers)
    threads, slack = min(torch.get_num_threads(), count * k * (width + 4) // THREAD_WORK), rounding_slack(width)
    room = (width + BLOCK + 7) * LANES
    if threads <= 1:
        totals.fill(0)
        _assign(job, packed, prices, slack, totals, np.zeros(room, np.float32), 0, count)
    else:
        private = np.zeros((threads, *totals.shape))
        with pool(threads):
            _assign_in_parallel(*job, packed, prices, slack, private, np.zeros((threads, room), np.float32))
        private.sum(0, out=totals)


@compiled()
def pack(centers: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Lay out -2 x center and then |center|^2 + price in the order `_rank` reads them. The padding never wins."""
    k, width = centers.shape
    packed = np.empty((-(-k // GROUP), width + 1, GROUP), np.float32)
    for group in range(len(packed)):
        for d in range(width):
            for member in range(GROUP):
                packed[group, d, member] = np.float32(-2) * centers[np.uintp(min(group * GROUP + member, k - 1)), d]
        for member in range(GROUP):
            j, norm = group * GROUP + member, 0.0
            for d in range(width if j < k else 0):
                norm += np.float64(centers[np.uintp(j), d]) ** 2
            packed[group, width, member] = norm + prices[j] if j < k else np.inf
    return packed


@compiled(parallel=True)
def _assign_in_parallel(
    rows: Any, centers: Any, weights: Any, labels: Any, distances: Any, margins: Any,
    packed: np.ndarray, prices: np.ndarray, slack: float, totals: np.ndarray, scratch: np.ndarray,
) -> None:  # fmt: skip
    threads = len(totals)
    for thread in numba.prange(threads):
        share = np.int64(thread)
        start, stop = len(rows) * share // threads, len(rows) * (share + 1) // threads
        job = Job(rows, centers, weights, labels, distances, margins)
        _assign(job, packed, prices, slack, totals[share], scratch[share], start, stop)


@borrowing
def _assign(job: Job, packed: Any, prices: Any, slack: float, totals: Any, scratch: Any, start: int, stop: int) -> None:
    """Label rows `start` to `stop`. Total them too, unless the job keeps its margins for that to be done later."""
    lines = packed.shape[1] + BLOCK
    # Vectors that straddle cache lines load at half the speed.
    skip = -(np.int64(scratch.ctypes.data) // 4) % LINE
    aligned = scratch[skip : skip + (lines + 5) * LANES].reshape(lines + 5, LANES)
    tile, ranks, margins = aligned[:lines], aligned[lines:-1], aligned[-1]
    rows, centers, labels, kept_margins = job.rows, job.centers, job.labels, job.margins
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        transpose(rows, first, count, tile)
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
                    if not len(prices):
                        margins[lane] = UNSURE
                    else:
                        labels[first + lane], margins[lane] = _rank_exactly(rows, first + lane, centers, prices)
        if len(kept_margins):
            for lane in range(count):
                kept_margins[first + lane] = margins[lane]
        else:
            tally_span(job, margins, totals, first, first + count)


@inlined
def _may_be_unsure(ranks: np.ndarray, lane: int, slack: float) -> bool:
    best, second, norm = ranks[1, lane], ranks[2, lane], ranks[3, lane]
    # |center|^2 is at most 2 |row|^2 + 2 distance^2, which spares looking it up.
    return second - best <= np.float32(slack) * (np.float32(5) * norm + np.float32(2) * best)


@inlined
def transpose(rows: np.ndarray, first: int, count: int, tile: np.ndarray) -> None:
    width = rows.shape[1]
    # Squares read up to BLOCK - 1 values past a row's end, which the very last rows cannot spare.
    if (first + LANES) * width + BLOCK <= rows.size:
        for lane in range(0, LANES, BLOCK):
            starts = (0, width, 2 * width, 3 * width, 4 * width, 5 * width, 6 * width, 7 * width)
            for d in range(0, width, BLOCK):
                transpose_block(rows, starts, (first + lane) * width + d, tile, d * LANES + lane, LANES)
    else:
        for lane in range(count):
            for d in range(width):
                tile[d, lane] = widen(rows[first + lane, d])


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
        s0, s1, s2, s3, s4, s5 = products(tile, packed, group)
        j = group * GROUP
        leaders = _challenge(_challenge(_challenge(leaders, s0, j), s1, j + 1), s2, j + 2)
        leaders = _challenge(_challenge(_challenge(leaders, s3, j + 3), s4, j + 4), s5, j + 5)
    store(ranks, 0, leaders[0])
    store(ranks, LANES, leaders[1])
    store(ranks, 2 * LANES, leaders[2])


@inlined
def products(tile: np.ndarray, packed: np.ndarray, group: int) -> Any:
    """Return the dot products of a tile's rows with each of a group's vectors, plus the number that ends that one."""
    width = packed.shape[1] - 1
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
    return s0, s1, s2, s3, s4, s5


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
def _rank_exactly(rows: np.ndarray, row: int, centers: np.ndarray, prices: np.ndarray) -> tuple[int, float]:
    label, best, second = 0, np.inf, np.inf
    for j in range(len(centers)):
        distance = 0.0
        for d in range(rows.shape[1]):
            distance += (np.float64(widen(rows[np.uintp(row), d])) - centers[j, d]) ** 2
        distance += prices[j]
        if distance < best:
            label, best, second = j, distance, best
        elif distance < second:
            second = distance
    return label, second - best

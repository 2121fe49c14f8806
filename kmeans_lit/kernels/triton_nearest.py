"""Each row's nearest center, by products on tensor cores.

A value is split into two float16 numbers, high + low, after scaling its row by a power of two. Three float16
products (low x low is too small to matter) then give 22 bits, where one TF32 product gives 11. The rows whose two
best centers are closer than that can tell apart are ranked again by differences.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kmeans_lit.kernels.base import rounding_slack
from kmeans_lit.kernels.triton_launch import column_block, loop_bound, row_block, shared_bytes

INF = tl.constexpr(float("inf"))
SHORTEST_PRODUCT = 16  # tensor cores multiply 16 columns at a time
DEEPEST_TILE = 128
CHUNK = 32  # columns per step, for rows wider than DEEPEST_TILE


class Split(NamedTuple):
    parts: Tensor  # N x (1 or 2) x padded D, float16: high, then low
    units: Tensor  # N: a row is unit x (high + low)
    norms: Tensor  # N, squared


def find_nearest(rows: Tensor, centers: Tensor, split_centers: Split) -> tuple[Tensor, Tensor]:
    """Return each row's nearest center, and how much farther (squared) the second-nearest is.

    If the centers have no low part, only the high parts are multiplied, and no row is ranked again.
    """
    (count, width), (k, center_parts, padded) = rows.shape, split_centers.parts.shape
    exact, resident, depth = center_parts == 2, width <= DEEPEST_TILE, _depth(width)
    row_parts = 2 if exact and rows.dtype == torch.float32 else 1  # 16-bit values have no low part
    split_rows = split_values(rows, row_parts)

    labels = rows.new_empty(count, dtype=torch.int32)
    margins = rows.new_empty(count, dtype=torch.float32)
    block, tile = row_block(128), 64 if resident else 128
    stages = 3 if shared_bytes(rows.device) > 160 * 1024 else 2
    _rank_by_products[(triton.cdiv(count, block),)](
        *split_rows[:2], *split_centers, labels, margins, count, loop_bound(k),
        ROW_PARTS=row_parts, CENTER_PARTS=center_parts, PADDED=padded, ROWS=block, CENTERS=tile, DEPTH=depth,
        num_warps=8, num_stages=stages,
    )  # fmt: skip
    if k == 1:
        margins.zero_()
    elif exact:
        # Twice the CPU's slack, since tensor cores truncate their sums where a CPU rounds them.
        sure = margins > 2 * rounding_slack(width) * (split_rows.norms + split_centers.norms.index_select(0, labels))
        _rank_again(rows, centers, sure, labels, margins)
    return labels, margins


def _depth(width: int) -> int:
    """Return the columns per product. Rows that fit in one are loaded once, not once per tile of centers."""
    return max(SHORTEST_PRODUCT, triton.next_power_of_2(width)) if width <= DEEPEST_TILE else CHUNK


def split_values(points: Tensor, parts: int) -> Split:
    count, width = points.shape
    padded = triton.cdiv(width, _depth(width)) * _depth(width)
    split = Split(
        points.new_empty(count, parts, padded, dtype=torch.float16),
        points.new_empty(count, dtype=torch.float32),
        points.new_empty(count, dtype=torch.float32),
    )
    block = row_block(32)
    _split_values[(triton.cdiv(count, block),)](
        points, *split, count, WIDTH=width, PARTS=parts, PADDED=padded, ROWS=block, COLUMNS=column_block(padded, 128)
    )
    return split


def _rank_again(rows: Tensor, centers: Tensor, sure: Tensor, labels: Tensor, margins: Tensor) -> None:
    """Mend the labels and margins of the unsure rows. Only the device learns how many they are."""
    count, width = rows.shape
    ranked_sure, unsure_first = sure.view(torch.uint8).sort(stable=True)
    block = row_block(16)
    _rank_by_differences[(triton.cdiv(count, block),)](
        rows, centers, unsure_first, ranked_sure, labels, margins, count, loop_bound(len(centers)),
        WIDTH=width, ROWS=block, CENTERS=16, COLUMNS=column_block(width, 32), num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _split_values(
    points: tl.tensor, parts: tl.tensor, units: tl.tensor, norms: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = (row < count)[:, None]
    peak = tl.full([ROWS], 2.0**-100, tl.float32)  # so that a row of zeros has a unit
    norm = tl.full([ROWS], 0, tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(points + row[:, None] * WIDTH + column, present & (column < WIDTH), 0).to(tl.float32)
        peak = tl.maximum(peak, tl.max(tl.abs(values), 1))
        norm += tl.sum(values * values, 1)
    # Keep the peak's exponent alone. The peak lands in [2^14, 2^15), at the top of float16's range.
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    tl.store(units + row, unit, row < count)
    tl.store(norms + row, norm, row < count)
    for start in range(0, PADDED, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(points + row[:, None] * WIDTH + column, present & (column < WIDTH), 0).to(tl.float32)
        scaled = values * (1 / unit)[:, None]
        high = scaled.to(tl.float16)
        target = parts + row[:, None] * (PARTS * PADDED) + column
        tl.store(target, high, present & (column < PADDED))
        if PARTS == 2:
            tl.store(target + PADDED, (scaled - high.to(tl.float32)).to(tl.float16), present & (column < PADDED))


@triton.jit
def _keep_best_two(
    scores: tl.tensor, first: tl.tensor, best: tl.tensor, second: tl.tensor, label: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in the scores of the centers from `first` on. Neither NaN nor infinity ever takes the label."""
    lowest, place = tl.min(scores, 1, return_indices=True)
    runner_up = tl.min(tl.where(tl.arange(0, scores.shape[1])[None, :] == place[:, None], INF, scores), 1)
    second = tl.minimum(tl.minimum(second, runner_up), tl.maximum(best, lowest))
    return tl.minimum(best, lowest), second, tl.where(lowest < best, first + place, label)


@triton.jit(do_not_specialize=["count", "k"])
def _rank_by_products(
    row_parts: tl.tensor, row_units: tl.tensor,
    center_parts: tl.tensor, center_units: tl.tensor, center_norms: tl.tensor,
    labels: tl.tensor, margins: tl.tensor, count: tl.tensor, k: tl.tensor,
    ROW_PARTS: tl.constexpr, CENTER_PARTS: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, CENTERS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Places past the end repeat the last row or center, which spares the loads of the inner loop their masks.
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(place, count - 1)
    left = row_parts + row[:, None] * (ROW_PARTS * PADDED) + tl.arange(0, DEPTH)[None, :]
    factor = -2 * tl.load(row_units + row)
    best = tl.full([ROWS], INF, tl.float32)
    second = best
    label = tl.full([ROWS], 0, tl.int32)
    for first in range(0, k, CENTERS):
        candidate = first + tl.arange(0, CENTERS)
        center = tl.minimum(candidate, k - 1).to(tl.int64)
        right = center_parts + center[None, :] * (CENTER_PARTS * PADDED) + tl.arange(0, DEPTH)[:, None]
        products = tl.full([ROWS, CENTERS], 0, tl.float32)
        for start in range(0, PADDED, DEPTH):
            row_high, center_high = tl.load(left + start), tl.load(right + start)
            if ROW_PARTS == 2:
                products = tl.dot(tl.load(left + PADDED + start), center_high, products)
            if CENTER_PARTS == 2:
                products = tl.dot(row_high, tl.load(right + PADDED + start), products)
            products = tl.dot(row_high, center_high, products)
        norms = tl.load(center_norms + candidate, candidate < k, INF)
        scores = products * tl.load(center_units + center)[None, :] * factor[:, None] + norms[None, :]
        best, second, label = _keep_best_two(scores, first, best, second, label)
    tl.store(labels + place, label, place < count)
    tl.store(margins + place, second - best, place < count)


@triton.jit(do_not_specialize=["count", "k"])
def _rank_by_differences(
    rows: tl.tensor, centers: tl.tensor, order: tl.tensor, sure: tl.tensor,
    labels: tl.tensor, margins: tl.tensor, count: tl.tensor, k: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CENTERS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64) * ROWS
    if tl.load(sure + head) == 0:
        place = head + tl.arange(0, ROWS)
        unsure = tl.load(sure + place, place < count, 1) == 0
        row = tl.load(order + place, unsure, 0)
        best = tl.full([ROWS], INF, tl.float32)
        second = best
        label = tl.full([ROWS], 0, tl.int32)
        for first in range(0, k, CENTERS):
            candidate = first + tl.arange(0, CENTERS)
            center = tl.minimum(candidate, k - 1).to(tl.int64)
            squares = tl.full([ROWS, CENTERS, COLUMNS], 0, tl.float32)
            for start in range(0, WIDTH, COLUMNS):
                column = start + tl.arange(0, COLUMNS)[None, None, :]
                values = tl.load(rows + row[:, None, None] * WIDTH + column, column < WIDTH, 0).to(tl.float32)
                gaps = values - tl.load(centers + center[None, :, None] * WIDTH + column, column < WIDTH, 0)
                squares += gaps * gaps
            scores = tl.where(candidate[None, :] < k, tl.sum(squares, 2), INF)
            best, second, label = _keep_best_two(scores, first, best, second, label)
        tl.store(labels + row, label, unsure)
        tl.store(margins + row, second - best, unsure)

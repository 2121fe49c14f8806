"""Distances and totals of labelled rows.

A job is the tuple (rows, centers, weights, axes, labels, distances, margins), with empty arrays for what it lacks.
"""

from typing import Any

import numpy as np

from kmeans_lit.kernels.base import EXTRAS
from kmeans_lit.kernels.jit import VALUE_WORK, borrowing, inlined, spread
from kmeans_lit.kernels.simd import (
    BLOCK,
    LINE,
    add_weighted,
    load_block,
    multiply_add,
    prefetch,
    splat_block,
    subtract,
    sum_lanes,
)

UNSURE = -1.0  # the margin of a row whose label is still to be settled
AHEAD = 2  # rows between a prefetch and its use


def tally_clusters(job: Any, totals: np.ndarray) -> None:
    """Measure the job's rows and overwrite `totals`. Threads take whole clusters, so they need no copies of them."""
    rows, labels = job[0], job[4]
    work = VALUE_WORK * (rows.shape[1] + LINE)
    if not totals.shape[1]:
        return spread(_measure, len(rows), work, job, totals)
    order, bounds = np.empty(len(rows), np.int64), np.zeros(len(totals) + 2, np.int64)
    _sort_by_label(labels, order, bounds)
    spread(_tally_clusters, len(totals), work * (1 + len(rows) // len(totals)), job, totals, order, bounds)


@borrowing
def _sort_by_label(labels: np.ndarray, order: np.ndarray, bounds: np.ndarray) -> None:
    """Sort by counting, so that cluster j has the rows order[bounds[j] : bounds[j + 1]]."""
    for row in range(len(labels)):
        bounds[labels[row] + 2] += 1
    for j in range(2, len(bounds)):
        bounds[j] += bounds[j - 1]
    for row in range(len(labels)):
        order[bounds[labels[row] + 1]] = row
        bounds[labels[row] + 1] += 1


@borrowing
def _tally_clusters(job: Any, totals: np.ndarray, order: np.ndarray, bounds: np.ndarray, start: int, stop: int) -> None:
    rows, margins, width = job[0], job[6], job[0].shape[1]
    for j in range(start, stop):
        for side in range(totals.shape[1]):
            for d in range(width + EXTRAS):
                totals[j, side, d] = 0
        for at in range(bounds[j], bounds[j + 1]):
            coming = order[min(at + AHEAD, len(order) - 1)] * width
            for value in range(coming, coming + width, LINE):
                prefetch(rows, value)
            _tally_row(job, order[at], margins[order[at]], totals, width)


@borrowing
def _measure(job: Any, no_totals: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        _tally_row(job, row, np.float32(0), no_totals, job[0].shape[1])


@borrowing
def tally_span(job: Any, margins: np.ndarray, totals: np.ndarray, start: int, stop: int) -> None:
    """Measure rows `start` to `stop` against their centers, and add them to `totals`. `margins` begins at `start`."""
    width = job[0].shape[1]
    # Setting up a loop costs more than a narrow row does. With a constant width the compiler unrolls it.
    if width == 2:
        for lane in range(stop - start):
            _tally_row(job, start + lane, margins[lane], totals, np.intp(2))
    elif width == 3:
        for lane in range(stop - start):
            _tally_row(job, start + lane, margins[lane], totals, np.intp(3))
    else:
        for lane in range(stop - start):
            _tally_row(job, start + lane, margins[lane], totals, width)


@inlined
def _tally_row(job: Any, number: int, margin: float, totals: np.ndarray, width: int) -> None:
    rows, centers, weights, axes, labels, distances, _ = job
    sides, blocked, row = totals.shape[1], width - width % BLOCK, np.uintp(number)
    label, distance, along = np.uintp(labels[row]), np.float32(0), np.float32(0)
    at_row, at_center = number * width, np.intp(label) * width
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
        flat[np.uintp(at_total + width + 2)] += weight * margin if len(centers) > 1 else 0.0

"""Distances and totals of labelled rows, and the sums of columns."""

from typing import Any, NamedTuple

import numpy as np

from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT
from kmeans_lit.kernels.cpu.jit import VALUE_WORK, borrowing, compiled, inlined, spread
from kmeans_lit.kernels.cpu.simd import (
    BLOCK,
    LINE,
    add_weighted,
    load_block,
    multiply,
    multiply_add,
    prefetch,
    splat_block,
    subtract,
    sum_lanes,
    widen,
)

UNSURE = -1.0  # the margin of a row whose label is still to be settled
AHEAD = 2  # rows between a prefetch and its use


class Job(NamedTuple):
    """The arrays of one call. Those that it lacks are empty."""

    rows: np.ndarray
    centers: np.ndarray
    weights: np.ndarray
    labels: np.ndarray
    distances: np.ndarray
    margins: np.ndarray  # how much farther each row's second-nearest center is. The fused loop needs none.


def tally_clusters(job: Job, totals: np.ndarray) -> None:
    """Measure the job's rows and overwrite `totals`. Threads take whole clusters, so they need no copies of them."""
    (count, width), k = job.rows.shape, len(totals)
    work = VALUE_WORK * (width + LINE)
    if k:
        spread(_tally_clusters, k, work * (1 + count // k), job, totals, *sort_by_label(job.labels, k))
    else:
        spread(_measure, count, work, job, totals)


def pull_clusters(job: Job, axes: np.ndarray, pulls: np.ndarray, spreads: np.ndarray, extras: np.ndarray) -> None:
    """Measure the job's rows and overwrite the sums of a step, a cluster at a time while its own are in cache.

    The terms are float32 and are added in float64. That is nearly always exact, and so the same in any order.
    """
    (count, width), k = job.rows.shape, len(pulls)
    work = VALUE_WORK * (width + LINE) * (1 + count // k)
    spread(_pull_clusters, k, work, job, axes, pulls, spreads, extras, *sort_by_label(job.labels, k))


@compiled()
def sort_by_label(labels: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort by counting, so that cluster j has the rows order[bounds[j] : bounds[j + 1]]."""
    order, bounds = np.empty(len(labels), np.int64), np.zeros(k + 2, np.int64)
    for row in range(len(labels)):
        bounds[labels[row] + 2] += 1
    for j in range(2, len(bounds)):
        bounds[j] += bounds[j - 1]
    for row in range(len(labels)):
        order[bounds[labels[row] + 1]] = row
        bounds[labels[row] + 1] += 1
    return order, bounds


@compiled()
def _pull_clusters(
    job: Job, axes: Any, pulls: Any, spreads: Any, extras: Any, order: Any, bounds: Any, start: int, stop: int
) -> None:
    rows, centers, weights, _, distances, margins = job
    width = rows.shape[1]
    blocked, sums = width - width % BLOCK, np.empty((2, width))
    for j in range(start, stop):
        length = mass = error = utility = 0.0
        for d in range(width):
            sums[0, d] = sums[1, d] = 0
            length += np.float64(axes[np.uintp(j), d]) ** 2
        inverse = 1 / np.sqrt(length) if length > 0 else 0.0
        for at in range(bounds[j], bounds[j + 1]):
            _fetch_ahead(rows, order, at)
            row = np.uintp(order[np.uintp(at)])
            at_row, at_center = np.intp(row) * width, j * width
            distance, along = _measure_row(rows, np.intp(row), centers, j, axes, width)
            weight = weights[row] if len(weights) else 1.0
            pull, stretch = np.float32(weight), np.float32(weight * inverse * along)
            for d in range(0, blocked, BLOCK):
                residuals = subtract(load_block(rows, at_row + d), load_block(centers, at_center + d))
                add_weighted(sums, d, multiply(residuals, splat_block(pull)), 1.0)
                add_weighted(sums, width + d, multiply(residuals, splat_block(stretch)), 1.0)
            for rest in range(width % BLOCK):
                column = np.uintp(blocked + rest)
                residual = widen(rows[row, column]) - centers[np.uintp(j), column]
                sums[0, column] += pull * residual
                sums[1, column] += stretch * residual
            distances[row] = distance
            mass, error, utility = mass + weight, error + weight * distance, utility + weight * margins[row]
        for d in range(width):
            pulls[np.uintp(j), d], spreads[np.uintp(j), d] = sums[0, d], sums[1, d]
        extras[j, WEIGHT], extras[j, ERROR], extras[j, UTILITY] = mass, error, utility if len(centers) > 1 else 0.0


@inlined
def _fetch_ahead(rows: np.ndarray, order: np.ndarray, at: int) -> None:
    coming = order[np.uintp(min(at + AHEAD, len(order) - 1))] * rows.shape[1]
    for value in range(coming, coming + rows.shape[1], LINE):
        prefetch(rows, value)


@borrowing
def _tally_clusters(job: Job, totals: np.ndarray, order: np.ndarray, bounds: np.ndarray, start: int, stop: int) -> None:
    rows, margins, width = job.rows, job.margins, job.rows.shape[1]
    for j in range(start, stop):
        for d in range(width + EXTRAS):
            totals[j, d] = 0
        for at in range(bounds[j], bounds[j + 1]):
            _fetch_ahead(rows, order, at)
            _tally_row(job, order[at], margins[order[at]], totals, width)


@borrowing
def _measure(job: Job, no_totals: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        _tally_row(job, row, np.float32(0), no_totals, job.rows.shape[1])


@borrowing
def tally_span(job: Job, margins: np.ndarray, totals: np.ndarray, start: int, stop: int) -> None:
    """Measure rows `start` to `stop` against their centers, and add them to `totals`. `margins` begins at `start`."""
    width = job.rows.shape[1]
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
def _measure_row(rows: Any, row: int, centers: Any, label: int, axes: Any, width: int) -> Any:
    """Return |row - center|^2, and (row - center) . axis unless `axes` is None."""
    blocked, distance, along = width - width % BLOCK, np.float32(0), np.float32(0)
    if blocked:
        squares = alongs = splat_block(0)
        for d in range(0, blocked, BLOCK):
            residuals = subtract(load_block(rows, row * width + d), load_block(centers, label * width + d))
            squares = multiply_add(residuals, residuals, squares)
            if axes is not None:
                alongs = multiply_add(residuals, load_block(axes, label * width + d), alongs)
        distance, along = sum_lanes(squares), sum_lanes(alongs)
    for rest in range(width % BLOCK):
        column = np.uintp(blocked + rest)
        residual = widen(rows[np.uintp(row), column]) - centers[np.uintp(label), column]
        distance += residual * residual
        if axes is not None:
            along += residual * axes[np.uintp(label), column]
    return distance, along


@inlined
def _tally_row(job: Job, number: int, margin: float, totals: np.ndarray, width: int) -> None:
    rows, centers, weights, labels, distances, _ = job
    blocked, row = width - width % BLOCK, np.uintp(number)
    label, at_row = np.intp(labels[row]), number * width
    distances[row] = distance = _measure_row(rows, number, centers, label, None, width)[0]
    if len(totals):
        at_total = label * (width + EXTRAS)
        weight, flat = weights[row] if len(weights) else 1.0, totals.flat
        for d in range(0, blocked, BLOCK):
            add_weighted(totals, at_total + d, load_block(rows, at_row + d), weight)
        for rest in range(width % BLOCK):
            flat[np.uintp(at_total + blocked + rest)] += weight * widen(rows[row, np.uintp(blocked + rest)])
        flat[np.uintp(at_total + width)] += weight
        flat[np.uintp(at_total + width + 1)] += weight * distance
        flat[np.uintp(at_total + width + 2)] += weight * margin if len(centers) > 1 else 0.0


def measure_in_float64(rows: Any, centers: Any, labels: Any, weights: Any, offsets: Any, squares: Any) -> None:
    """Fill in `squares`, and add the weighted differences to any `offsets`. Threads would clash on those."""
    work = 0 if len(offsets) else VALUE_WORK * rows.shape[1]
    spread(_measure_in_float64, len(rows), work, rows, centers, labels, weights, offsets, squares)


@borrowing
def _measure_in_float64(
    rows: Any, centers: Any, labels: Any, weights: Any, offsets: Any, squares: Any, start: int, stop: int
) -> None:
    for number in range(start, stop):
        row, label, square = np.uintp(number), np.uintp(labels[number]), 0.0
        for d in range(rows.shape[1]):
            square += (widen(rows[row, d]) - centers[label, d]) ** 2
        squares[row] = square
        for d in range(rows.shape[1] if len(offsets) else 0):
            offsets[label, d] += weights[row] * (widen(rows[row, d]) - centers[label, d])


@borrowing
def add_column_sums(rows: np.ndarray, origin: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    """Add each of N x D values, less its column's `origin`, to the float64 `sums`, and its square to `squares`."""
    for row in range(len(rows)):
        for column in range(len(origin)):
            gap = widen(rows[row, column]) - origin[column]
            sums[column] += gap
            squares[column] += gap * gap

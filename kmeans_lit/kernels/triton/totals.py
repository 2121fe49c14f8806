"""Distances, and sums by cluster with no atomics, over rows that are sorted by label.

The sorted rows are cut into even pieces. One launch sums the pieces that lie within a cluster. A second gives each
cluster a program, which sums those pieces and its other rows. So no program has much to do even if one cluster has
every row, and the order of every addition follows from the labels alone.

With `axes` the sums are a step's pulls and spreads, in float32. Without, they are those of the rows, in float64. Rows
that are wider than COLUMNS take several programs.
"""

import triton
import triton.language as tl

from kmeans_lit.kernels import base
from kmeans_lit.kernels.triton.screen import gaps

EXTRAS = tl.constexpr(base.EXTRAS)
MOST_FORGOTTEN, TINY = tl.constexpr(base.MOST_FORGOTTEN), tl.constexpr(base.TINY)
BOUNDS = tl.constexpr(128)  # clusters whose first rows one program finds


@triton.jit(do_not_specialize=["count"])
def measure_rows(
    rows: tl.tensor, centers: tl.tensor, labels: tl.tensor, distances: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    label = tl.load(labels + row, row < count, 0).to(tl.int64)
    tl.store(distances + row, _measure(rows, row, row < count, centers, None, label, WIDTH, COLUMNS)[0], row < count)


@triton.jit(do_not_specialize=["count", "k", "piece"])
def sum_pieces(
    rows: tl.tensor, weights: tl.tensor, margins: tl.tensor, centers: tl.tensor, axes: tl.tensor, order: tl.tensor,
    distances: tl.tensor, pieces: tl.tensor, bounds: tl.tensor, piece: tl.tensor,
    sorted_labels: tl.tensor, count: tl.tensor, k: tl.tensor,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Also find the `bounds` of the clusters, which spares a launch."""
    number = tl.program_id(0).to(tl.int64)
    if (number * BOUNDS <= k) & (tl.program_id(1) == 0):
        cluster = number * BOUNDS + tl.arange(0, BOUNDS)
        tl.store(bounds + cluster, _first_places(sorted_labels, count, cluster), cluster <= k)
    start, stop = number * piece, (number + 1) * piece
    label = tl.load(sorted_labels + start, stop <= count, -1).to(tl.int64)
    if label == tl.load(sorted_labels + stop - 1, stop <= count, -2):
        sums, spreads, extras = _sum_rows(
            rows, weights, margins, centers, axes, order, distances, label, start, stop, stop, 0, WIDTH, ROWS, COLUMNS
        )
        line = pieces + number * TERMS
        _store(line, line + WIDTH, line + TERMS - EXTRAS, sums, spreads, extras, axes, WIDTH, COLUMNS)


@triton.jit(do_not_specialize=["piece"])
def sum_clusters(
    rows: tl.tensor, weights: tl.tensor, margins: tl.tensor, centers: tl.tensor, axes: tl.tensor, order: tl.tensor,
    distances: tl.tensor, pieces: tl.tensor, bounds: tl.tensor, piece: tl.tensor,
    all_sums: tl.tensor, all_spreads: tl.tensor, all_extras: tl.tensor,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `axes`, each line of `all_sums` ends in the extras."""
    label = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(bounds + label), tl.load(bounds + label + 1)
    first, last = tl.cdiv(start, piece), stop // piece
    sums, spreads, extras = _sum_rows(
        rows, weights, margins, centers, axes, order, distances, label,
        start, stop, first * piece, tl.maximum(last - first, 0) * piece, WIDTH, ROWS, COLUMNS,
    )  # fmt: skip
    column, extra = _columns(WIDTH, COLUMNS), tl.arange(0, 4)[None, :]
    while first < last:
        number = first + tl.arange(0, ROWS)[:, None]
        line, present = pieces + number * TERMS, number < last
        sums += tl.load(line + column, present & (column < WIDTH), 0).to(sums.dtype)
        if axes is not None:
            spreads += tl.load(line + WIDTH + column, present & (column < WIDTH), 0).to(tl.float32)
        extras += tl.load(line + TERMS - EXTRAS + extra, present & (extra < EXTRAS), 0)
        first += ROWS
    if axes is None:
        totals = all_sums + label * TERMS
        _store(totals, None, totals + WIDTH, sums, spreads, extras, axes, WIDTH, COLUMNS)
    else:
        at, at_extras = label * WIDTH, all_extras + label * EXTRAS
        _store(all_sums + at, all_spreads + at, at_extras, sums, spreads, extras, axes, WIDTH, COLUMNS)


@triton.jit(do_not_specialize=["k", "rows", "cosine"])
def update_clusters(
    centers: tl.tensor, pulls: tl.tensor, spreads: tl.tensor, extras: tl.tensor,
    counts: tl.tensor, axes: tl.tensor, averages: tl.tensor,
    k: tl.tensor, rows: tl.tensor, rate: tl.tensor, averaging: tl.tensor, cosine: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`Assigner.ema_update` in one launch."""
    cluster = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weight, count = tl.load(extras + cluster * EXTRAS, cluster < k, 0), tl.load(counts + cluster, cluster < k, 0)
    kept = 1 - tl.minimum(weight * MOST_FORGOTTEN / tl.maximum(count, TINY), rate)
    count = kept * count + weight
    extra = tl.arange(0, 4)[None, :]
    at, present = cluster * EXTRAS + extra, (cluster < k) & (extra < EXTRAS)
    old, new = tl.load(averages + at, present), tl.load(extras + at, present) / rows
    tl.debug_barrier()  # several warps read each of these
    tl.store(counts + cluster, count, cluster < k)
    tl.store(averages + at, old - averaging * old + averaging * new, present)

    squares, along = tl.full([ROWS, 1], 0, tl.float32), tl.full([ROWS, 1], 0, tl.float32)
    if cosine != 0:
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            cell, inside = cluster * WIDTH + column, (cluster < k) & (column < WIDTH)
            center, axis = _moved(centers, pulls, spreads, axes, cell, inside, kept, count)
            squares += tl.sum(center * center, 1)[:, None]
            along += tl.sum(center * axis, 1)[:, None]
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        cell, inside = cluster * WIDTH + column, (cluster < k) & (column < WIDTH)
        center, axis = _moved(centers, pulls, spreads, axes, cell, inside, kept, count)
        if cosine != 0:
            axis -= center * tl.where(squares > 0, along / squares, 0)
            center = tl.where(squares > 0, center / tl.sqrt(squares), tl.load(centers + cell, inside))
        tl.store(centers + cell, center, inside)
        tl.store(axes + cell, axis, inside)


@triton.jit
def _moved(
    centers: tl.tensor, pulls: tl.tensor, spreads: tl.tensor, axes: tl.tensor, cell: tl.tensor, inside: tl.tensor,
    kept: tl.tensor, count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return some cells of the new centers and axes, and 0 for those that are not `inside`."""
    shifts = tl.load(pulls + cell, inside, 0) / tl.maximum(count.to(tl.float32), 2.0**-126)
    faded = kept.to(tl.float32) * tl.load(axes + cell, inside, 0)
    return tl.load(centers + cell, inside, 0) + shifts, tl.load(spreads + cell, inside, 0) + faded


@triton.jit
def _sum_rows(
    rows: tl.tensor, weights: tl.tensor, margins: tl.tensor, centers: tl.tensor, axes: tl.tensor, order: tl.tensor,
    distances: tl.tensor, label: tl.tensor, start: tl.tensor, stop: tl.tensor, skip_at: tl.tensor, skipped: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Measure the sorted rows from `start` to `stop`, but for the `skipped` ones. Return ROWS partial sums of each."""
    column, extra = _columns(WIDTH, COLUMNS), tl.arange(0, 4)[None, :]
    sums = tl.full([ROWS, COLUMNS], 0, tl.float64 if axes is None else tl.float32)
    spreads, extras = tl.full([ROWS, COLUMNS], 0, tl.float32), tl.full([ROWS, 4], 0, tl.float64)
    if axes is not None:
        inverse = _inverse_length(axes + label * WIDTH, WIDTH, COLUMNS)
    while start + skipped < stop:
        place = start + tl.arange(0, ROWS)[:, None]
        place += tl.where(place < skip_at, 0, skipped)
        present = place < stop
        row = tl.load(order + place, present, 0)
        weight = present.to(tl.float64) if weights is None else tl.load(weights + row, present, 0)
        margin = tl.load(margins + row, present, 0)
        distance, along = _measure(rows, row, present, centers, axes, label, WIDTH, COLUMNS)
        if axes is None:
            values = tl.load(rows + row * WIDTH + column, (column < WIDTH) & present, 0).to(tl.float32)
            sums += weight * values.to(tl.float64)
        else:
            residuals = gaps(rows, row, centers, label, column, present, WIDTH)
            sums += weight.to(tl.float32) * residuals
            spreads += (weight * inverse * along.to(tl.float64)).to(tl.float32) * residuals
        extras += weight * tl.where(extra == 0, 1.0, tl.where(extra == 1, distance, margin)).to(tl.float64)
        tl.store(distances + row, distance, present & (tl.program_id(1) == 0))
        start += ROWS
    return sums, spreads, extras


@triton.jit
def _measure(
    rows: tl.tensor, row: tl.tensor, present: tl.tensor, centers: tl.tensor, axes: tl.tensor, label: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return |row - center|^2, and (row - center) . axis."""
    squares = tl.full([row.shape[0], COLUMNS], 0, tl.float32)
    along = squares
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        residuals = gaps(rows, row, centers, label, column, present, WIDTH)
        squares += residuals * residuals
        if axes is not None:
            along += residuals * tl.load(axes + label * WIDTH + column, column < WIDTH, 0)
    return tl.sum(squares, 1)[:, None], tl.sum(along, 1)[:, None]


@triton.jit
def _inverse_length(axis: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return 0 for an axis of zeros. Float64 has room for any axis's squares."""
    squares = tl.full([COLUMNS], 0, tl.float64)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(axis + column, column < WIDTH, 0).to(tl.float64)
        squares += values * values
    length = tl.sqrt(tl.sum(squares))
    return tl.where(length > 0, 1 / length, 0)


@triton.jit
def _columns(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return this program's columns. If it has them all, the compiler sees that it need load a row only once."""
    return (tl.program_id(1) * COLUMNS if WIDTH > COLUMNS else 0) + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _store(
    to_sums: tl.tensor, to_spreads: tl.tensor, to_extras: tl.tensor,
    sums: tl.tensor, spreads: tl.tensor, extras: tl.tensor, axes: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column, extra = _columns(WIDTH, COLUMNS), tl.arange(0, 4)
    tl.store(to_sums + column, tl.sum(sums, 0)[None, :], column < WIDTH)
    if axes is not None:
        tl.store(to_spreads + column, tl.sum(spreads, 0)[None, :], column < WIDTH)
    tl.store(to_extras + extra, tl.sum(extras, 0), (extra < EXTRAS) & (tl.program_id(1) == 0))


@triton.jit
def _first_places(ranked: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return how many of the `ranked` values are less than each `wanted` one, by bisection."""
    low, span = tl.full(wanted.shape, 0, tl.int64), count
    while span > 0:
        half = (span + 1) // 2
        low += tl.where(tl.load(ranked + low + half - 1, low + half <= count, 2**31 - 1) < wanted, half, 0)
        span -= half
    return low

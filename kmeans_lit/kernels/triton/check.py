"""From the screen's records to labels: measure in float64 the few centers that it could not rule out."""

import triton
import triton.language as tl

from kmeans_lit.kernels.triton.screen import BEST, CROWDED, INF, LANES, REACH, RECORD, SECOND, center_at

NO_LABEL = tl.constexpr(2**31 - 1)
SPAN = tl.constexpr(4)  # centers that a row measures at a time


@triton.jit(do_not_specialize=["count", "k", "size", "probes", "turn_mask"])
def decide(
    rows: tl.tensor, row_norms: tl.tensor, centers: tl.tensor, prices: tl.tensor, origin: tl.tensor,
    records: tl.tensor, groups: tl.tensor, members: tl.tensor, labels: tl.tensor, margins: tl.tensor,
    count: tl.tensor, k: tl.tensor, size: tl.tensor, probes: tl.tensor, turn_mask: tl.tensor, blurred: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Label a BLOCK of rows, and check its close calls ROWS at a time.

    A label needs no check if its squared distance is more than `blurred` times the row's squared length.
    """
    head, spot = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    row, present = tl.minimum(head + spot, count - 1), head + spot < count
    label, best = tl.load(records + row * probes * RECORD), tl.full([BLOCK], INF, tl.float32)
    second, reach, probe = best, best, 0
    while probe < probes:
        record = records + (row * probes + probe) * RECORD
        key = _float_at(record + BEST)
        label = tl.where(key < best, tl.load(record), label)
        second = tl.minimum(tl.minimum(second, _float_at(record + SECOND)), tl.maximum(best, key))
        best, reach = tl.minimum(best, key), tl.minimum(reach, _float_at(record + REACH))
        probe += 1

    least_price = tl.load(origin + WIDTH)
    square = best - (tl.load(prices + label) - least_price)
    # A key has lost its lowest bits, which matters if it is mostly price.
    length = tl.load(row_norms + row) + tl.abs(best) * (turn_mask + 8) * 2.0**-9
    sure = (second > reach) | (square > blurred * length)
    tl.store(labels + row, label, present & sure)
    tl.store(margins + row, _margin(best, second), present & sure)

    numbers = tl.cumsum((present & ~sure).to(tl.int32), 0)
    done, unsure = 0, tl.max(numbers)
    while done < unsure:
        some = tl.sum((numbers[None, :] <= done + tl.arange(0, ROWS)[:, None]).to(tl.int32), 1)[:, None]
        their_reach = tl.min(tl.where(spot[None, :] == some, reach[None, :], INF), 1)[:, None]
        _check(
            rows, tl.minimum(head + some, count - 1), some < BLOCK, their_reach, centers, prices, least_price,
            records, groups, members, labels, margins, k, size, probes, WIDTH, COLUMNS,
        )  # fmt: skip
        done += ROWS


@triton.jit
def _check(
    rows: tl.tensor, row: tl.tensor, present: tl.tensor, reach: tl.tensor,
    centers: tl.tensor, prices: tl.tensor, least_price: tl.tensor,
    records: tl.tensor, groups: tl.tensor, members: tl.tensor, labels: tl.tensor, margins: tl.tensor,
    k: tl.tensor, size: tl.tensor, probes: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    step = tl.arange(0, SPAN)[None, :]
    best, label = tl.full(row.shape, INF, tl.float64), tl.full(row.shape, NO_LABEL, tl.int32)
    second, probe = best, 0
    while probe < probes:
        record = records + (row * probes + probe) * RECORD
        group = probe if groups is None else tl.load(groups + row * probes + probe).to(tl.int32)
        key = _float_at(record + BEST)
        near = present & ~(key > reach)
        second = tl.where(near, second, tl.minimum(second, key.to(tl.float64)))
        # First the centers that the screen named, and then every center of each crowded lane.
        center = tl.load(record + step, near & (step < CROWDED), -1)
        lanes, cursor = tl.load(record + CROWDED, near, 0), tl.full(row.shape, 0, tl.int32) + size
        while tl.max(((center >= 0) | (lanes != 0)).to(tl.int32)) > 0:
            wanted = (center >= 0) & (center != label)
            price = tl.load(prices + center, wanted, 0).to(tl.float64) - least_price.to(tl.float64)
            costs = _squares(rows, row, centers, center, wanted, WIDTH, COLUMNS) + price
            costs, center = tl.where(wanted & (costs < INF), costs, INF), tl.where(wanted, center, NO_LABEL)
            least = tl.min(costs, 1)[:, None]
            nearest = tl.min(tl.where(costs == least, center, NO_LABEL), 1)[:, None]
            second = tl.minimum(second, tl.min(tl.where(center == nearest, INF, costs), 1)[:, None])
            second = tl.minimum(second, tl.maximum(best, least))
            label = tl.where((least < best) | ((least == best) & (nearest < label)), nearest, label)
            best = tl.minimum(best, least)

            bit = tl.where(cursor < size, 0, lanes & -lanes)  # the next lane, once this one is done
            cursor = tl.where(bit != 0, (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127, cursor)
            center = center_at(cursor + LANES * step, members, group, size, k)
            lanes, cursor = lanes ^ bit, cursor + LANES * SPAN
        probe += 1
    tl.store(labels + row, label, present)
    tl.store(margins + row, _margin(best, second), present)


@triton.jit
def _squares(
    rows: tl.tensor, row: tl.tensor, centers: tl.tensor, center: tl.tensor, wanted: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.full([center.shape[0], SPAN, COLUMNS], 0, tl.float64)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, None, :]
        values = tl.load(rows + row[:, :, None] * WIDTH + column, column < WIDTH, 0).to(tl.float32)
        cell = center.to(tl.int64)[:, :, None] * WIDTH + column
        gaps = values.to(tl.float64) - tl.load(centers + cell, wanted[:, :, None] & (column < WIDTH), 0).to(tl.float64)
        sums += gaps * gaps
    return tl.sum(sums, 2)


@triton.jit
def _float_at(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _margin(best: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Return 0 for a row that met only one center, or that is not finite."""
    margin = (second - best).to(tl.float32)
    return tl.where((margin > 0) & (margin < INF), margin, 0)

"""The screen: one float16 product on tensor cores, and a bound on what it can have got wrong.

Centers are dealt into lanes by their place, and a row keeps the two least keys of each lane, so the inner loop reduces
nothing. A key is a lower bound on the squared distance between rounded points, with the turn in its lowest bits.

The check: measure in float64 the few centers that the screen could not rule out.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
LANES = tl.constexpr(32)  # one for each bit of an int32
NO_KEY = tl.constexpr(0x7F800000)  # infinity
TINY, HUGE = tl.constexpr(1e-36), tl.constexpr(1e30)  # beyond which a key may have underflowed or overflowed
# An anchor within this share of a row's squared length is scored by differences. Beyond it rounding is under 2%.
BLURRED = tl.constexpr(2.0**-6)

NO_LABEL = tl.constexpr(2**31 - 1)
SPAN = tl.constexpr(4)  # centers that a row measures at a time


@triton.jit(do_not_specialize=["count"])
def round_points(
    points: tl.tensor, origin: tl.tensor,
    codes: tl.tensor, units: tl.tensor, norms: tl.tensor, shares: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, present = tl.minimum(place, count - 1)[:, None], place < count
    peak = tl.full([ROWS], 2.0**-100, tl.float32)  # so that a row of zeros has a unit
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        peak = tl.maximum(peak, tl.max(tl.abs(_gaps(points, row, origin, 0, column, True, WIDTH)), 1))
    # Keep the peak's exponent alone. The peak lands in [2^14, 2^15), at the top of float16's range.
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    norm = tl.full([ROWS], 0, tl.float32)
    lost = norm
    for start in range(0, PADDED, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        scaled = _gaps(points, row, origin, 0, column, True, WIDTH) * (1 / unit)[:, None]
        code = scaled.to(tl.float16)
        tl.store(codes + row * PADDED + column, code, present[:, None] & (column < PADDED))
        rounded = code.to(tl.float32)
        norm += tl.sum(rounded * rounded, 1)
        lost += tl.sum((scaled - rounded) * (scaled - rounded), 1)
    tl.store(units + place, unit, present)
    tl.store(norms + place, norm * unit * unit, present)
    tl.store(shares + place, tl.sqrt(lost / tl.maximum(norm, 2.0**28)) + 2.0**-20, present)  # and float32's part


@triton.jit
def _gaps(
    rows: tl.tensor, row: tl.tensor, centers: tl.tensor, center: tl.tensor, column: tl.tensor, wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    present = (column < WIDTH) & wanted
    values = tl.load(rows + row * WIDTH + column, present, 0).to(tl.float32)
    return values - tl.load(centers + center * WIDTH + column, present, 0)


@triton.jit
def _products(
    left: tl.tensor, codes: tl.tensor, center: tl.tensor, PADDED: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    right = codes + center.to(tl.int64)[None, :] * PADDED + tl.arange(0, DEPTH)[:, None]
    products = tl.full([left.shape[0], center.shape[0]], 0, tl.float32)
    for start in range(0, PADDED, DEPTH):
        products = tl.dot(tl.load(left + start), tl.load(right + start), products)
    return products


@triton.jit
def center_at(place: tl.tensor, members: tl.tensor, group: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return the center at each place of a group, or -1. Without `members`, all centers are one group."""
    if members is None:
        return tl.where(place < size, place, -1)
    else:
        return tl.load(members + group * size + place, place < size, -1)


@triton.jit
def _fold(keys: tl.tensor, first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the two least keys of each lane. Halving a tile moves nothing: a thread holds the same spots of both."""
    if keys.shape[1] == LANES:
        return tl.minimum(first, keys), tl.minimum(second, tl.maximum(first, keys))
    else:
        one, other = keys.reshape(keys.shape[0], 2, keys.shape[1] // 2).permute(0, 2, 1).split()
        first, second = _fold(one, first, second)
        return _fold(other, first, second)


@triton.jit
def _take(
    first: tl.tensor, second: tl.tensor, turn_mask: tl.tensor, members: tl.tensor, group: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the least key, its center or -1, and `first` with that lane's second key in its place."""
    key, lane = tl.min(first, 1, return_indices=True)
    center = center_at(tl.where(key < NO_KEY, (key & turn_mask) * LANES + lane, size), members, group, size)
    return key, center, tl.where(tl.arange(0, LANES)[None, :] == lane[:, None], second, first)


@triton.jit
def _value(key: tl.tensor, turn_mask: tl.tensor) -> tl.tensor:
    return (key & ~turn_mask).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count", "size", "probes", "turn_mask"])
def screen(
    row_codes: tl.tensor, row_units: tl.tensor, row_norms: tl.tensor, row_shares: tl.tensor,
    codes: tl.tensor, units: tl.tensor, norms: tl.tensor, worst_share: tl.tensor,
    pairs: tl.tensor, owners: tl.tensor, members: tl.tensor,
    labels: tl.tensor, runners: tl.tensor, crowded: tl.tensor, bests: tl.tensor, seconds: tl.tensor, reaches: tl.tensor,
    count: tl.tensor, size: tl.tensor, probes: tl.tensor, turn_mask: tl.tensor,
    PADDED: tl.constexpr, ROWS: tl.constexpr, CENTERS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Places past the end repeat some row or center, which spares the loads of the inner loop their masks.
    pair = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if members is None:
        group, row, present = 0, tl.minimum(pair, count - 1), pair < count
    else:
        pair = tl.load(pairs + pair)
        group, row, present = tl.load(owners + tl.program_id(0)), tl.maximum(pair, 0).to(tl.int32) // probes, pair >= 0
    slack = (PADDED + 16) * 2.0**-23  # of the two norms: the most that sums lose, even if each addition truncates
    left = row_codes + row.to(tl.int64)[:, None] * PADDED + tl.arange(0, DEPTH)[None, :]
    factor, norm = -2 * tl.load(row_units + row), tl.load(row_norms + row)
    # As integers, keys below zero are in reverse order. That is harmless, since all of them are within reach.
    first = tl.full([ROWS, LANES], NO_KEY, tl.int32)
    second = first
    for start in range(0, size, CENTERS):
        place = start + tl.arange(0, CENTERS)
        center = center_at(place, members, group, size)
        products = _products(left, codes, tl.maximum(center, 0), PADDED, DEPTH)
        products *= tl.load(units + center, center >= 0, 0)[None, :]
        floors = products * factor[:, None] + (tl.load(norms + center, center >= 0, INF) * (1 - slack))[None, :]
        floors += (norm * (1 - slack))[:, None]
        keys = floors.to(tl.int32, bitcast=True) & ~turn_mask | (place // LANES)[None, :]
        first, second = _fold(keys, first, second)

    # Name the three least keys. After that, `first` is a lower bound on the other centers of each lane.
    best, label, first = _take(first, second, turn_mask, members, group, size)
    next_best, runner, first = _take(first, second, turn_mask, members, group, size)
    _, third, first = _take(first, second, turn_mask, members, group, size)
    label = tl.maximum(label, 0)  # even for a row that is not finite

    # A rounded distance is within the two roundings of the true one, and no center is longer than the row plus that.
    ceiling = tl.maximum(best | turn_mask, 0).to(tl.float32, bitcast=True)
    root = tl.sqrt(ceiling + 2 * slack * (norm + tl.load(norms + label)) + TINY)
    share = tl.load(worst_share)
    root = (root * (1 + share) + 2 * (tl.load(row_shares + row) + share) * tl.sqrt(norm)) / (1 - share)
    reach = tl.where(root * root < HUGE, root * root, INF)
    in_reach = ~(_value(first, turn_mask) > reach[:, None])

    tl.store(labels + pair, label, present)
    tl.store(runners + 2 * pair, runner, present)
    tl.store(runners + 2 * pair + 1, third, present)
    tl.store(crowded + pair, tl.sum(in_reach.to(tl.int32) << tl.arange(0, LANES)[None, :], 1), present)
    tl.store(bests + pair, _value(best, turn_mask), present)
    tl.store(seconds + pair, _value(next_best, turn_mask), present)
    tl.store(reaches + pair, reach, present)


@triton.jit(do_not_specialize=["count", "size"])
def score_anchors(
    rows: tl.tensor, row_codes: tl.tensor, row_units: tl.tensor, row_norms: tl.tensor,
    anchors: tl.tensor, codes: tl.tensor, units: tl.tensor, norms: tl.tensor,
    scores: tl.tensor, count: tl.tensor, size: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, ANCHORS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(size, ANCHORS)  # neighboring programs share their rows, through the cache
    place = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    spot = tl.program_id(0) % tiles * ANCHORS + tl.arange(0, ANCHORS)
    row, anchor = tl.minimum(place, count - 1)[:, None], tl.minimum(spot, size - 1)
    present = (place < count)[:, None] & (spot < size)[None, :]
    products = _products(row_codes + row * PADDED + tl.arange(0, DEPTH)[None, :], codes, anchor, PADDED, DEPTH)
    norm, anchor = tl.load(row_norms + row), anchor[None, :]
    squares = norm + tl.load(norms + anchor) - 2 * products * tl.load(units + anchor) * tl.load(row_units + row)
    pending = tl.where(present & ~(squares >= norm * BLURRED), anchor, size)
    while tl.min(tl.min(pending, 1), 0) < size:  # each row measures its next blurred anchor
        chosen = tl.min(pending, 1)[:, None]
        sums = tl.full([ROWS, 16], 0, tl.float32)
        for start in range(0, WIDTH, 16):
            gaps = _gaps(rows, row, anchors, chosen, start + tl.arange(0, 16)[None, :], chosen < size, WIDTH)
            sums += gaps * gaps
        squares = tl.where(anchor == chosen, tl.sum(sums, 1)[:, None], squares)
        pending = tl.where(pending == chosen, size, pending)
    tl.store(scores + row * size + anchor, squares, present)


@triton.jit(do_not_specialize=["count", "size", "probes"])
def check(
    rows: tl.tensor, centers: tl.tensor, sure: tl.tensor, order: tl.tensor, groups: tl.tensor, members: tl.tensor,
    labels: tl.tensor, runners: tl.tensor, crowded: tl.tensor, bests: tl.tensor, seconds: tl.tensor,
    count: tl.tensor, size: tl.tensor, probes: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Mend the pairs that `order` begins with, for as long as they are not `sure`."""
    head = tl.program_id(0).to(tl.int64) * ROWS
    step = tl.arange(0, SPAN)[None, :]
    while tl.load(sure + head, head < count, 1) == 0:
        place = head + tl.arange(0, ROWS)[:, None]
        unsure = tl.load(sure + place, place < count, 1) == 0
        pair = tl.load(order + place, unsure, 0)
        if members is None:
            row, group = pair, 0
        else:
            row, group = pair // probes, tl.load(groups + pair)
        # First the centers that the screen named, and then every center of each crowded lane.
        center = tl.load(runners + 2 * pair + step - 1, unsure & ((step == 1) | (step == 2)), -1)
        center = tl.where(step == 0, tl.load(labels + pair, unsure, -1), center)
        lanes, cursor = tl.load(crowded + pair, unsure, 0), tl.full([ROWS, 1], 0, tl.int32) + size
        best, label = tl.full([ROWS, 1], INF, tl.float64), tl.full([ROWS, 1], NO_LABEL, tl.int32)
        second = best
        while tl.max(((center >= 0) | (lanes != 0)).to(tl.int32)) > 0:
            wanted = (center >= 0) & (center != label)
            squares = _squares(rows, row, centers, center, wanted, WIDTH, COLUMNS)
            squares, center = tl.where(wanted & (squares < INF), squares, INF), tl.where(wanted, center, NO_LABEL)
            least = tl.min(squares, 1)[:, None]
            nearest = tl.min(tl.where(squares == least, center, NO_LABEL), 1)[:, None]
            second = tl.minimum(second, tl.min(tl.where(center == nearest, INF, squares), 1)[:, None])
            second = tl.minimum(second, tl.maximum(best, least))
            label = tl.where((least < best) | ((least == best) & (nearest < label)), nearest, label)
            best = tl.minimum(best, least)

            bit = tl.where(cursor < size, 0, lanes & -lanes)  # the next lane, once this one is done
            cursor = tl.where(bit != 0, (bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127, cursor)
            center = center_at(cursor + LANES * step, members, group, size)
            lanes, cursor = lanes ^ bit, cursor + LANES * SPAN
        tl.store(labels + pair, label, unsure)
        tl.store(bests + pair, best.to(tl.float32), unsure)
        tl.store(seconds + pair, second.to(tl.float32), unsure)
        head += tl.num_programs(0) * ROWS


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

"""The screen: one float16 product on tensor cores, and a bound on what it can have got wrong.

A row probes groups of centers: those that it is routed to, or else every run of `size` centers. A group's centers
are dealt into lanes by their place, and a row keeps the two least keys of each lane, so the inner loop reduces nothing.
A key is a lower bound on the squared distance between rounded points, with the turn in its lowest bits. A price, less
the least, counts as the square of one more column, in which rows are at 0 and nothing is rounded.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
LANES = tl.constexpr(32)  # one for each bit of an int32
ANCHOR_LANES = tl.constexpr(64)
NO_KEY = tl.constexpr(0x7F800000)  # infinity
TINY, HUGE = tl.constexpr(1e-36), tl.constexpr(1e30)  # beyond which a key may have underflowed or overflowed
# Rounding is under 2% of a squared distance that is more than this share of the row's squared length.
BLURRED = tl.constexpr(2.0**-6)
MOST_SHARE = tl.constexpr(2.0**-11 + 2.0**-19)  # of its length, by which rounding can move any point

# The screen leaves a record of int32 for each pair of a row and a group that it probes. It starts with the three
# centers that have the least keys, of which the last two may be -1. The last three fields are the bits of a float32.
CROWDED = tl.constexpr(3)  # a bit for each lane in which yet another center may be within reach
BEST, SECOND = tl.constexpr(4), tl.constexpr(5)  # the two least keys
REACH = tl.constexpr(6)  # a center with a larger key is certainly farther than the first
RECORD = tl.constexpr(8)  # fields, which fill one sector of memory


@triton.jit(do_not_specialize=["count"])
def find_origin(
    centers: tl.tensor, prices: tl.tensor, origin: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write each column's median over 64 of the centers. After those come the least price, and MOST_SHARE."""
    if tl.program_id(0) < tl.num_programs(0) - 1:
        column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        center = tl.arange(0, 64).to(tl.int64) * count // 64
        values = tl.load(centers + center[None, :] * WIDTH + column[:, None], column[:, None] < WIDTH, 0)
        below = tl.sum((values[:, None, :] < values[:, :, None]).to(tl.int32), 2)
        tl.store(origin + column, tl.max(tl.where(below <= 32, values, -INF), 1), column < WIDTH)
    else:
        least, start = tl.full([4096], INF, tl.float32), 0
        while start < count:
            place = start + tl.arange(0, 4096)
            least = tl.minimum(least, tl.load(prices + place, place < count, INF))
            start += 4096
        tl.store(origin + WIDTH, tl.min(least))
        tl.store(origin + WIDTH + 1, MOST_SHARE)


@triton.jit(do_not_specialize=["k", "count"])
def round_points(
    points: tl.tensor, prices: tl.tensor, anchors: tl.tensor, origin: tl.tensor,
    codes: tl.tensor, units: tl.tensor, norms: tl.tensor, shares: tl.tensor, k: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Round `k` points and then any `anchors`, which have no prices: `count` in all."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, present = tl.minimum(place, count - 1)[:, None], place < count
    if anchors is not None:
        points = tl.where(row < k, points, anchors - k.to(tl.int64) * WIDTH)
    peak = tl.full([ROWS], 2.0**-100, tl.float32)  # so that a row of zeros has a unit
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        peak = tl.maximum(peak, tl.max(tl.abs(gaps(points, row, origin, 0, column, True, WIDTH)), 1))
    # Keep the peak's exponent alone. The peak lands in [2^14, 2^15), at the top of float16's range.
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    norm = tl.full([ROWS], 0, tl.float32)
    lost = norm
    for start in range(0, PADDED, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        scaled = gaps(points, row, origin, 0, column, True, WIDTH) * (1 / unit)[:, None]
        code = scaled.to(tl.float16)
        tl.store(codes + row * PADDED + column, code, present[:, None] & (column < PADDED))
        rounded = code.to(tl.float32)
        norm += tl.sum(rounded * rounded, 1)
        lost += tl.sum((scaled - rounded) * (scaled - rounded), 1)
    tl.store(units + place, unit, present)
    tl.store(shares + place, tl.sqrt(lost / tl.maximum(norm, 2.0**28)) + 2.0**-20, present)  # and float32's part
    norm = norm * unit * unit
    if prices is not None:
        norm += tl.where(place < k, tl.load(prices + place, place < k, 0) - tl.load(origin + WIDTH), 0)
    tl.store(norms + place, norm, present)


@triton.jit
def gaps(
    rows: tl.tensor, row: tl.tensor, centers: tl.tensor, center: tl.tensor, column: tl.tensor, wanted: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return row - center in float32, or 0 where it is not `wanted`."""
    values = tl.load(rows + row * WIDTH + column, (column < WIDTH) & wanted, 0).to(tl.float32)
    return tl.where(wanted, values - tl.load(centers + center * WIDTH + column, column < WIDTH, 0), 0)


@triton.jit(do_not_specialize=["count", "size", "probes", "anchor_mask"])
def route(
    rows: tl.tensor, row_codes: tl.tensor, row_units: tl.tensor, row_norms: tl.tensor,
    anchors: tl.tensor, codes: tl.tensor, units: tl.tensor, norms: tl.tensor, groups: tl.tensor,
    count: tl.tensor, size: tl.tensor, probes: tl.tensor, anchor_mask: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, CENTERS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write the groups that each row probes: its nearest, but at most two from a lane."""
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(place, count - 1)
    factor, norm = -2 * tl.load(row_units + row)[:, None], tl.load(row_norms + row)[:, None]
    first = tl.full([ROWS, ANCHOR_LANES], NO_KEY, tl.int32)
    second = first
    for start in range(0, size, CENTERS):
        spot = start + tl.arange(0, CENTERS)
        anchor = tl.minimum(spot, size - 1)
        products = _products(row_codes, row, codes, anchor, PADDED, DEPTH) * tl.load(units + anchor)[None, :]
        squares = products * factor + tl.load(norms + spot, spot < size, INF)[None, :] + norm
        blurred = tl.min(tl.where(squares < norm * BLURRED, spot[None, :], size), 1)[:, None]
        while tl.min(blurred) < size:  # each row measures its next blurred anchor by differences
            sums, chosen = tl.full([ROWS, 8], 0, tl.float32), tl.minimum(blurred, size - 1)
            for at in range(0, WIDTH, 8):
                gap = gaps(rows, row[:, None], anchors, chosen, at + tl.arange(0, 8)[None, :], blurred < size, WIDTH)
                sums += gap * gap
            squares = tl.where((spot[None, :] == blurred) & (blurred < size), tl.sum(sums, 1)[:, None], squares)
            later = (squares < norm * BLURRED) & (spot[None, :] > blurred)
            blurred = tl.min(tl.where(later, spot[None, :], size), 1)[:, None]
        first, second = _fold(squares.to(tl.int32, bitcast=True) & ~anchor_mask | spot[None, :], first, second)
    probe = 0
    while probe < probes:
        key = tl.min(first, 1)
        group = tl.minimum(key & anchor_mask, size - 1)  # even for a row that is not finite
        tl.store(groups + place * probes + probe, group, place < count)
        taken = first == key[:, None]
        first, second = tl.where(taken, second, first), tl.where(taken, NO_KEY, second)
        probe += 1


@triton.jit(do_not_specialize=["count", "k", "size", "probes", "turn_mask", "worst_share"])
def screen_all(
    row_codes: tl.tensor, row_units: tl.tensor, row_norms: tl.tensor, row_shares: tl.tensor,
    codes: tl.tensor, units: tl.tensor, norms: tl.tensor, worst_share: tl.tensor, records: tl.tensor,
    count: tl.tensor, k: tl.tensor, size: tl.tensor, probes: tl.tensor, turn_mask: tl.tensor,
    PADDED: tl.constexpr, ROWS: tl.constexpr, CENTERS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Score some of the `count` rows against one run of centers."""
    # Places past the end repeat some row or center, which spares the loads of the inner loop their masks.
    at, group = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    row = tl.minimum(at, count - 1)
    unit, norm = tl.load(row_units + row), tl.load(row_norms + row)
    first = tl.full([ROWS, LANES], NO_KEY, tl.int32)
    second = first
    for start in range(0, size, CENTERS):
        place = start + tl.arange(0, CENTERS)
        center = center_at(place, None, group, size, k)
        products = _products(row_codes, row, codes, tl.maximum(center, 0), PADDED, DEPTH)
        keys = _keys(products, unit, norm, units, norms, center, place, turn_mask, PADDED)
        first, second = _fold(keys, first, second)
    share = tl.load(row_shares + row)
    record = _record(first, second, norm, share, norms, worst_share, None, group, size, k, turn_mask, PADDED)
    pair = row * probes + group
    tl.store(records + pair[:, None] * RECORD + tl.arange(0, RECORD)[None, :], record, at[:, None] < count)


@triton.jit(do_not_specialize=["count", "k", "size", "probes", "turn_mask", "worst_share"])
def screen_routed(
    row_codes: tl.tensor, row_units: tl.tensor, row_norms: tl.tensor, row_shares: tl.tensor,
    codes: tl.tensor, units: tl.tensor, norms: tl.tensor, worst_share: tl.tensor, records: tl.tensor,
    count: tl.tensor, k: tl.tensor, size: tl.tensor, probes: tl.tensor, turn_mask: tl.tensor,
    sorted_groups: tl.tensor, order: tl.tensor, members: tl.tensor,
    PADDED: tl.constexpr, ROWS: tl.constexpr, CENTERS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Take some pairs of a row and a group, in the `order` of their groups. Score them for each group among them."""
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pair = tl.load(order + at, at < count * probes, 0).to(tl.int32)
    row, groups = pair // probes, tl.load(sorted_groups + at, at < count * probes, -1).to(tl.int32)
    unit, norm, share = tl.load(row_units + row), tl.load(row_norms + row), tl.load(row_shares + row)
    group = tl.max(groups)
    while group >= 0:
        first = tl.full([ROWS, LANES], NO_KEY, tl.int32)
        second, start = first, 0
        while center_at(start, members, group, size, k) >= 0:
            place = start + tl.arange(0, CENTERS)
            center = center_at(place, members, group, size, k)
            products = _products(row_codes, row, codes, tl.maximum(center, 0), PADDED, DEPTH)
            keys = _keys(products, unit, norm, units, norms, center, place, turn_mask, PADDED)
            first, second = _fold(keys, first, second)
            start += CENTERS
        record = _record(first, second, norm, share, norms, worst_share, members, group, size, k, turn_mask, PADDED)
        tl.store(records + pair[:, None] * RECORD + tl.arange(0, RECORD)[None, :], record, groups[:, None] == group)
        group = tl.max(tl.where(groups < group, groups, -1))


@triton.jit
def center_at(place: tl.tensor, members: tl.tensor, group: tl.tensor, size: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Return the center at each place of a group, or -1. Without `members`, groups are runs of the `k` centers."""
    if members is None:
        return tl.where(place < tl.minimum(size, k - group * size), group * size + place, -1)
    else:
        return tl.load(members + group * size + place, place < size, -1)


@triton.jit
def _products(
    row_codes: tl.tensor, row: tl.tensor, codes: tl.tensor, center: tl.tensor, PADDED: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    left = row_codes + row.to(tl.int64)[:, None] * PADDED + tl.arange(0, DEPTH)[None, :]
    right = codes + center.to(tl.int64)[None, :] * PADDED + tl.arange(0, DEPTH)[:, None]
    products = tl.full([row.shape[0], center.shape[0]], 0, tl.float32)
    for start in range(0, PADDED, DEPTH):
        products = tl.dot(tl.load(left + start), tl.load(right + start), products)
    return products


@triton.jit
def _slack(PADDED: tl.constexpr) -> tl.tensor:
    """Return the most that sums lose, as a share of the two norms, even if each addition truncates."""
    return (PADDED + 16) * 2.0**-23


@triton.jit
def _keys(
    products: tl.tensor, row_unit: tl.tensor, row_norm: tl.tensor, units: tl.tensor, norms: tl.tensor,
    center: tl.tensor, place: tl.tensor, turn_mask: tl.tensor, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As integers, keys below zero are in reverse order. That is harmless, since all of them are within reach."""
    kept = 1 - _slack(PADDED)
    products *= tl.load(units + center, center >= 0, 0)[None, :]
    floors = products * (-2 * row_unit)[:, None] + (tl.load(norms + center, center >= 0, INF) * kept)[None, :]
    floors += (row_norm * kept)[:, None]
    return floors.to(tl.int32, bitcast=True) & ~turn_mask | (place // LANES)[None, :]


@triton.jit
def _fold(keys: tl.tensor, first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the two least keys of each lane. Halving a tile moves nothing: a thread holds the same spots of both."""
    if keys.shape[1] == first.shape[1]:
        return tl.minimum(first, keys), tl.minimum(second, tl.maximum(first, keys))
    else:
        one, other = keys.reshape(keys.shape[0], 2, keys.shape[1] // 2).permute(0, 2, 1).split()
        first, second = _fold(one, first, second)
        return _fold(other, first, second)


@triton.jit
def _record(
    first: tl.tensor, second: tl.tensor, norm: tl.tensor, row_share: tl.tensor, norms: tl.tensor,
    worst_share: tl.tensor, members: tl.tensor, group: tl.tensor, size: tl.tensor, k: tl.tensor, turn_mask: tl.tensor,
    PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    # Name the three least keys. After that, `first` is a lower bound on the other centers of each lane.
    best, label, first = _take(first, second, turn_mask, members, group, size, k)
    next_best, runner, first = _take(first, second, turn_mask, members, group, size, k)
    _, third, first = _take(first, second, turn_mask, members, group, size, k)
    label = tl.maximum(label, 0)  # even for a row that is not finite

    # A rounded distance is within the two roundings of the true one, and no center is longer than the row plus that.
    ceiling = tl.maximum(best | turn_mask, 0).to(tl.float32, bitcast=True)
    root = tl.sqrt(ceiling + 2 * _slack(PADDED) * (norm + tl.load(norms + label)) + TINY)
    share = tl.load(worst_share)
    root = (root * (1 + share) + 2 * (row_share + share) * tl.sqrt(norm)) / (1 - share)
    reach = tl.where(root * root < HUGE, root * root, INF)
    in_reach = ~((first & ~turn_mask).to(tl.float32, bitcast=True) > reach[:, None])
    crowded = tl.sum(in_reach.to(tl.int32) << tl.arange(0, LANES)[None, :], 1)

    fields = label, runner, third, crowded, best & ~turn_mask, next_best & ~turn_mask, reach.to(tl.int32, bitcast=True)
    record = tl.full([first.shape[0], RECORD], 0, tl.int32)
    for field in tl.static_range(len(fields)):
        record = tl.where(tl.arange(0, RECORD)[None, :] == field, fields[field][:, None], record)
    return record


@triton.jit
def _take(
    first: tl.tensor, second: tl.tensor, turn_mask: tl.tensor, members: tl.tensor, group: tl.tensor, size: tl.tensor,
    k: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return the least key, its center or -1, and `first` with that lane's second key in its place."""
    key, lane = tl.min(first, 1, return_indices=True)
    center = center_at(tl.where(key < NO_KEY, (key & turn_mask) * LANES + lane, size), members, group, size, k)
    return key, center, tl.where(tl.arange(0, LANES)[None, :] == lane[:, None], second, first)

"""From a row's keys to its nearest centers. Only those that the keys cannot rule out are measured.

A cost is a squared distance plus a price. Points that were not rounded to int8 have no terms, and a radius of 0.
"""

from typing import Any, NamedTuple

import numpy as np

from kmeans_lit.kernels.cpu.jit import borrowing, inlined
from kmeans_lit.kernels.cpu.points import LOST, NORM, RADIUS
from kmeans_lit.kernels.cpu.shortlist import EMPTY
from kmeans_lit.kernels.cpu.simd import LANES
from kmeans_lit.kernels.cpu.tally import UNSURE

HUGE = int(np.float32(1e30).view(np.int32))  # a larger key may have overflowed
TINY = 1e-36  # a smaller one may have underflowed
COARSEST_KEY = 2.0**-9  # as a share of the squared distance, for a label with no check. Large prices coarsen keys.
MEASURED = 4  # centers for each row, where keys are only estimates
ESTIMATE_BLUR = 0.2  # the most that rounding may blur those, as a share of the distance to the farthest of them
USUAL_REST_ERROR = 5e-4  # as a share of a point's length. The rest comes from a difference of squares.


class Shortlists(NamedTuple):
    """Some rows, their keys, and all that is needed to read those."""

    rows: np.ndarray
    row_terms: np.ndarray
    lengths: np.ndarray  # of the rows, if they were projected
    centers: np.ndarray
    terms: np.ndarray
    prices: np.ndarray
    extents: np.ndarray  # G x 3: the largest NORM, the largest RADIUS and the least price in each group
    members: np.ndarray
    sizes: np.ndarray
    mask: int
    probed: np.ndarray
    keys: np.ndarray
    places: np.ndarray


class Rounding(NamedTuple):
    """How far a row's keys may be off."""

    mask: int
    slack: float  # of float32, as a share of a key
    noise: float  # likewise, by the row's NORM
    radius: float
    lost: float
    stretch: float  # projecting may lengthen a distance by this share
    shift: float  # and by this much


@borrowing
def check_bounds(lists: Shortlists, blur: float, labels: Any, costs: Any, margins: Any, start: int, stop: int) -> None:
    """Fill in the N x n `labels` of rows `start` to `stop`, and their `margins`. If n is above 1, also their `costs`.

    For n = 1 the best key wins unchecked if no other can be as near, or the radii are under `blur` times its distance.
    """
    rows, row_terms, lengths, _, terms, prices, extents, members, sizes, mask, probed, keys, places = lists
    slack = 1e-5 + 1e-7 * rows.shape[1]
    stretch = np.sqrt(slack) if len(lengths) else 0.0
    widest = 0.0
    for group in range(len(extents)):
        widest = max(widest, extents[group, 1])
    for row in range(start, stop):
        best, second, lead = np.intp(EMPTY), np.intp(EMPTY), np.intp(0)  # literals would compile each callee twice
        for probe in range(probed.shape[1]):
            key = _key(keys, places[row, probe], 0)
            second = min(second, min(max(best, key), _key(keys, places[row, probe], 1)))
            lead, best = np.intp(probe) if key < best else lead, min(best, key)
        label = members[probed[row, lead], min(best & mask, sizes[probed[row, lead]] - 1)]
        labels[row, 0], margins[row] = label, _value(second & ~mask) - _value(best & ~mask) if second < HUGE else 0.0
        radius, noise = _term(row_terms, row, RADIUS), slack * _term(row_terms, row, NORM) + TINY
        shift = 2 * stretch * lengths[row] + 10 * np.sqrt(TINY) if len(lengths) else 0.0
        rounding = Rounding(mask, slack, noise, radius, _term(row_terms, row, LOST), stretch, shift)
        if labels.shape[1] == 1 and not len(lengths):
            root, radii = np.sqrt(_value(best | mask) * (1 + slack) + noise), radius + _term(terms, label, RADIUS)
            square, step = _value(min(best, HUGE)) - prices[label] - noise, _value(best | mask) - _value(best & ~mask)
            if 0 < radii**2 < blur**2 * square and step < COARSEST_KEY * square:
                continue
            if _least_cost(second, rounding, np.inf, widest, 0.0) > (root + radii) ** 2:
                continue
        _check(lists, row, rounding, lead, labels, costs, margins)


@inlined
def _check(lists: Shortlists, row: int, rounding: Rounding, lead: int, labels: Any, costs: Any, margins: Any) -> None:
    rows, _, lengths, centers, terms, prices, extents, members, sizes, mask, probed, keys, places = lists
    depth, last, beyond = keys.shape[1], labels.shape[1] - 1, np.inf
    for rank in range(last + 1):
        labels[row, rank], costs[row, rank] = labels[row, 0], np.inf
    for turn in range(probed.shape[1]):
        probe = lead if turn == 0 else turn - (turn <= lead)  # the likely winner first, to rule out more
        group = probed[row, probe]
        for rank in range(min(depth, sizes[group])):
            key, limit = _key(keys, places[row, probe], rank), costs[row, np.uintp(last)]
            first = min(key & mask, sizes[group] - 1)
            center, end = members[group, first], first + 1
            if limit < np.inf:
                if _least_cost(key, rounding, extents[group, 0], extents[group, 1], extents[group, 2]) > limit:
                    break
                norm, radius = _term(terms, center, NORM), _term(terms, center, RADIUS)
                end -= _least_cost(key, rounding, norm, radius, prices[center]) > limit
            if rank == depth - 1 and sizes[group] > depth:  # members without a key may be as near
                if len(terms) or len(lengths):
                    margins[row] = UNSURE
                    return
                first, end = 0, sizes[group]
            for position in range(first, end):
                center, cost = members[group, position], 0.0
                for d in range(rows.shape[1]):
                    cost += (np.float64(rows[np.uintp(row), d]) - centers[np.uintp(center), d]) ** 2
                if not cost < np.inf:  # the row is not finite
                    return
                beyond = min(beyond, _insert(labels, costs, np.uintp(row), center, cost + prices[center]))
    if beyond < np.inf:
        margins[row] = beyond - costs[row, last]


@inlined
def _insert(labels: Any, costs: Any, row: int, center: int, cost: float) -> float:
    """Put a center in its place in a row's list, unless it is there. Return the cost that no longer fits the list."""
    length = place = labels.shape[1]
    while place and (cost, center) < (costs[row, np.uintp(place - 1)], labels[row, np.uintp(place - 1)]):
        place -= 1
    if place and labels[row, np.uintp(place - 1)] == center:
        return np.inf
    for rank in range(place, length):
        at = row, np.uintp(rank)
        center, cost, labels[at], costs[at] = labels[at], costs[at], center, cost
    return cost


@inlined
def _least_cost(key: int, rounding: Rounding, center_norm: float, center_radius: float, price: float) -> float:
    """Return the least cost of a center that has at least this key and price, and at most this NORM and RADIUS.

    The row's rounding moves a distance by at most its radius, which is tight for a row near its centers. It also moves
    a product by at most its radius times the center's length, which is tight for centers near the origin.
    """
    mask, slack, noise, radius, lost, stretch, shift = rounding
    square = _value(min(key, HUGE) & ~mask) * (1 - slack) - noise - price
    if not (radius or shift):
        return price + max(square, 0.0)
    by_product = square + lost - 2 * radius * np.sqrt(center_norm + TINY)
    floor = (np.sqrt(square) if square > 0 else 0.0) - radius
    floor = (np.sqrt(by_product) if by_product > floor * floor else floor) - center_radius
    floor = floor * (1 - stretch) - shift
    return price + (floor * floor if floor > 0 else 0.0)


@borrowing
def measure_best(lists: Shortlists, labels: Any, margins: Any, start: int, stop: int) -> None:
    """Give each of rows `start` to `stop` the nearest of the four centers with the least keys."""
    rows, row_terms, lengths, centers, _, prices, _, members, sizes, mask, probed, keys, places = lists
    for row in range(start, stop):
        # Each is a key, and in its lower half the key's group.
        first = second = third = fourth = np.int64(EMPTY) << 32
        for probe in range(probed.shape[1]):
            for rank in range(keys.shape[1]):
                entry = np.int64(_key(keys, places[row, probe], rank)) << 32 | probed[row, probe]
                first, entry = min(first, entry), max(first, entry)
                second, entry = min(second, entry), max(second, entry)
                third, fourth = min(third, entry), min(fourth, max(third, entry))
        a, b = _member(members, sizes, mask, first, first), _member(members, sizes, mask, second, first)
        c, d = _member(members, sizes, mask, third, first), _member(members, sizes, mask, fourth, first)
        to_a = to_b = to_c = to_d = np.float32(0)
        for column in range(rows.shape[1]):
            value = rows[np.uintp(row), column]
            to_a, to_b = to_a + (value - centers[a, column]) ** 2, to_b + (value - centers[b, column]) ** 2
            to_c, to_d = to_c + (value - centers[c, column]) ** 2, to_d + (value - centers[d, column]) ** 2
        label, best, runner_up = a, to_a + prices[a], np.inf
        for center, square in (b, to_b), (c, to_c), (d, to_d):
            cost = square + prices[center] if center != a else np.inf
            label, best, runner_up = center if cost < best else label, min(best, cost), min(runner_up, max(best, cost))
        blur = _term(row_terms, row, RADIUS) + USUAL_REST_ERROR * lengths[row]
        blur = blur**2 + _value(first >> 32 | mask) - _value(first >> 32 & ~mask) + TINY
        labels[row] = label
        margins[row] = runner_up - best if blur < ESTIMATE_BLUR**2 * max(to_a, to_b, to_c, to_d) < 1e30 else UNSURE
        margins[row] = margins[row] if margins[row] < np.inf else 0.0


@inlined
def _member(members: Any, sizes: Any, mask: int, entry: int, fallback: int) -> Any:
    entry = entry if entry >> 32 < EMPTY else fallback
    group = np.uintp(entry & 0xFFFFFFFF)
    return np.uintp(members[group, np.uintp(min(entry >> 32 & mask, sizes[group] - 1))])


@inlined
def _key(keys: np.ndarray, place: int, rank: int) -> Any:
    return keys[np.uintp(place // LANES), np.uintp(rank), np.uintp(place % LANES)]


@inlined
def _value(key: int) -> Any:
    return np.float64(np.int32(key).view(np.float32))


@inlined
def _term(terms: np.ndarray, point: int, column: int) -> Any:
    return np.float64(terms[np.uintp(point), column]) if len(terms) else 0.0

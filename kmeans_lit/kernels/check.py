"""From a row's keys to its nearest center, measuring in float64 only those centers that the keys cannot rule out.

Points that were not rounded to int8 have no terms, and a radius of 0. A cost is a squared distance plus a price.
"""

from typing import Any

import numpy as np

from kmeans_lit.kernels.jit import borrowing, inlined
from kmeans_lit.kernels.quantize import LOST, NORM, RADIUS
from kmeans_lit.kernels.shortlist import EMPTY
from kmeans_lit.kernels.simd import LANES
from kmeans_lit.kernels.tally import UNSURE

HUGE = int(np.float32(1e30).view(np.int32))  # a larger key may have overflowed
TINY = 1e-36  # a smaller one may have underflowed
COARSEST_KEY = 2.0**-9  # as a share of the squared distance, for a label with no check. Large prices coarsen keys.


def extents(terms: np.ndarray, prices: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return the largest NORM, the largest RADIUS and the least price in each group."""
    found = np.zeros((len(members), 3))
    if len(terms):
        found[:, :2] = np.stack([np.append(terms[:, column], 0)[members].max(1) for column in (NORM, RADIUS)], 1)
    found[:, 2] = np.append(prices, np.inf)[members].min(1)
    return found


@borrowing
def decide(
    rows: Any, row_terms: Any, centers: Any, prices: Any, terms: Any, extents: Any, blur: float,
    members: Any, sizes: Any, mask: int, probed: Any, keys: Any, places: Any, labels: Any, margins: Any,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Label rows `start` to `stop`. The best key wins unchecked if the radii are under `blur` times its distance."""
    slack = 1e-5 + 1e-7 * rows.shape[1]  # of float32, as a share of a key and of the row's NORM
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
        labels[row], margins[row] = label, _value(second & ~mask) - _value(best & ~mask) if second < HUGE else 0.0
        radius, noise = _term(row_terms, row, RADIUS), slack * _term(row_terms, row, NORM) + TINY
        rounding = (mask, slack, noise, radius, _term(row_terms, row, LOST))
        root, radii = np.sqrt(_value(best | mask) * (1 + slack) + noise), radius + _term(terms, label, RADIUS)
        alone = _least_cost(second, rounding, np.inf, widest, 0.0) > (root + radii) ** 2
        square = _value(min(best, HUGE)) - prices[label] - noise
        fine = 0 < radii**2 < blur**2 * square and _value(best | mask) - _value(best & ~mask) < COARSEST_KEY * square
        if not (alone or fine):
            _check(
                rows, row, centers, prices, terms, extents, rounding,
                members, sizes, probed, keys, places, lead, labels, margins,
            )  # fmt: skip


@inlined
def _check(
    rows: Any, row: int, centers: Any, prices: Any, terms: Any, extents: Any, rounding: Any,
    members: Any, sizes: Any, probed: Any, keys: Any, places: Any, lead: int, labels: Any, margins: Any,
) -> None:  # fmt: skip
    depth, nearest, second = keys.shape[1], np.inf, np.inf
    for turn in range(probed.shape[1]):
        probe = lead if turn == 0 else turn - (turn <= lead)  # the likely winner first, to rule out more
        group = probed[row, probe]
        for rank in range(min(depth, sizes[group])):
            key = _key(keys, places[row, probe], rank)
            if _least_cost(key, rounding, extents[group, 0], extents[group, 1], extents[group, 2]) > nearest:
                break
            first = min(key & rounding[0], sizes[group] - 1)
            center = members[group, first]
            norm, radius = _term(terms, center, NORM), _term(terms, center, RADIUS)
            end = first + (not _least_cost(key, rounding, norm, radius, prices[center]) > nearest)
            if rank == depth - 1 and sizes[group] > depth:  # members without a key may be as near
                if len(terms):
                    margins[row] = UNSURE
                    return
                first, end = 0, sizes[group]
            for position in range(first, end):
                center, distance = members[group, position], 0.0
                for d in range(rows.shape[1]):
                    distance += (np.float64(rows[np.uintp(row), d]) - centers[np.uintp(center), d]) ** 2
                distance += prices[center]
                if distance < nearest or (distance == nearest and center < labels[row]):
                    labels[row], nearest, second = center, distance, nearest
                elif center != labels[row]:
                    second = min(second, distance)
                if not nearest < np.inf:  # the row is not finite
                    return
    if second < np.inf:
        margins[row] = second - nearest


@inlined
def _least_cost(key: int, rounding: Any, center_norm: float, center_radius: float, price: float) -> float:
    """Return the least cost of a center that has at least this key and price, and at most this NORM and RADIUS.

    The row's rounding moves a distance by at most its radius, which is tight for a row near its centers. It also moves
    a product by at most its radius times the center's length, which is tight for centers near the origin.
    """
    mask, slack, noise, radius, lost = rounding
    square = _value(min(key, HUGE) & ~mask) * (1 - slack) - noise - price
    by_product = square + lost - 2 * radius * np.sqrt(center_norm + TINY)
    floor = (np.sqrt(square) if square > 0 else 0.0) - radius
    floor = (np.sqrt(by_product) if by_product > floor * floor else floor) - center_radius
    return price + (floor * floor if floor > 0 else 0.0)


@inlined
def _key(keys: np.ndarray, place: int, rank: int) -> Any:
    return keys[np.uintp(place // LANES), np.uintp(rank), np.uintp(place % LANES)]


@inlined
def _value(key: int) -> Any:
    return np.float64(np.int32(key).view(np.float32))


@inlined
def _term(terms: np.ndarray, point: int, column: int) -> Any:
    return np.float64(terms[np.uintp(point), column]) if len(terms) else 0.0

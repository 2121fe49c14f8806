"""The nearest center among many: route the rows, shortlist the members of their groups, and check the close calls.

The check measures in float64 only those centers that a row's keys cannot rule out. A cost is a squared distance plus a
price. Points that were not rounded to int8 have no terms, and a radius of 0.
"""

from typing import Any

import numpy as np

from kmeans_lit.kernels.base import Routes
from kmeans_lit.kernels.cpu.jit import VALUE_WORK, borrowing, inlined, spread
from kmeans_lit.kernels.cpu.shortlist import (
    EMPTY,
    LOST,
    NO_TERMS,
    NORM,
    RADIUS,
    Groups,
    Points,
    middle,
    quantize,
    shortlist,
)
from kmeans_lit.kernels.cpu.simd import LANES
from kmeans_lit.kernels.cpu.tally import UNSURE

CHUNK_BYTES = 2**24  # of codes and keys held at once
PANEL_BYTES = 2**19  # of codes, which stay in the second-level cache while a chunk's rows pass them
PANEL_SIZE = 2**12  # leaves a key 11 bits of precision, which is finer than int8
FLOAT_PANEL_SIZE = 252  # few, because a row with more close calls than keys measures the whole panel in float64
LENGTH_CLASSES = 5.0 ** np.arange(1, 20)  # their limits, in multiples of a short center's NORM
ROUTED_DEPTH = 3  # keys per row and group
ROUGH_DEPTH = 5  # the most keys per row and panel where labels need not be exact
ROUTE_BLUR = 0.1  # int8 routes a row if its rounding is under this share of the distance to the first group left out
LABEL_BLUR = 1 / 400  # likewise, times sqrt(D), for a rough label with no check: errors in the columns mostly cancel
HUGE = int(np.float32(1e30).view(np.int32))  # a larger key may have overflowed
TINY = 1e-36  # a smaller one may have underflowed
COARSEST_KEY = 2.0**-9  # as a share of the squared distance, for a label with no check. Large prices coarsen keys.


class GroupedCenters:
    """Scores centers in groups: those of `routes`, or else all, in panels.

    A `screen` scores them in int8. Labels are `rough`, and skip most checks, if asked or if there are routes.
    """

    def __init__(
        self, centers: np.ndarray, prices: np.ndarray, routes: Routes | None, screen: bool, rough: bool
    ) -> None:
        width, self._centers, self._prices = centers.shape[1], centers, prices
        self._blur = LABEL_BLUR * width**0.5 if rough or routes else 0.0
        self._origin = middle(centers) if screen else None
        self._scored = self._prepare(centers)
        if routes is None:
            self._groups, self._anchors = self._panels(), None
            self._probes = len(self._groups.sizes)
            # Wide rows have more close calls, and a key costs only as much as a few of their columns.
            self._depth = min(max(4, 3 + width // 40), ROUGH_DEPTH if rough else 64)
        else:
            count = len(routes.anchors)
            self._groups = Groups.of(routes.members.contiguous().numpy())
            self._anchors = self._prepare(routes.anchors.contiguous().numpy()), Groups.cut([np.arange(count)], count)
            self._probes, self._depth = min(routes.probes, count), ROUTED_DEPTH
        self._extents = _extents(self._scored.terms, prices, self._groups.members)

    def chunks(self, count: int) -> list[slice]:
        """Cut `count` rows into even spans for `label`."""
        row_bytes = 4 * self._scored.words.shape[1] + 4 * self._probes * (self._depth + 3)
        parts = min(count, -(-count * row_bytes // CHUNK_BYTES))
        return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]

    def label(self, rows: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> None:
        """Fill in `labels` and `margins`. A screen leaves some margins UNSURE."""
        points = self._prepare(rows, unsigned=True)
        probed, blurred = self._route(points)
        keys, places = shortlist(points, self._scored, self._prices, self._groups, probed, self._depth)
        spread(
            _decide, len(rows), VALUE_WORK * (rows.shape[1] + 8 * self._probes),
            rows, points.terms, self._centers, self._prices, self._scored.terms, self._extents, self._blur,
            *self._groups, probed, keys, places, labels, margins,
        )  # fmt: skip
        margins[blurred] = UNSURE

    def _prepare(self, points: np.ndarray, unsigned: bool = False) -> Points:
        return Points(points, NO_TERMS) if self._origin is None else quantize(points, self._origin, unsigned)

    def _panels(self) -> Groups:
        """Cut the centers into groups. Long ones are rounded coarsely, and go apart lest they loosen all bounds."""
        k, width = self._centers.shape
        if self._origin is None:
            return Groups.cut([np.arange(k)], FLOAT_PANEL_SIZE)
        norms = self._scored.terms[:, NORM]
        classes = np.searchsorted(np.sort(norms)[k // 16] * LENGTH_CLASSES, norms)
        size = min(PANEL_SIZE, max(FLOAT_PANEL_SIZE, PANEL_BYTES // width))
        return Groups.cut([np.flatnonzero(classes == number) for number in range(classes.max() + 1)], size)

    def _route(self, rows: Points) -> tuple[np.ndarray, Any]:
        """Return the groups that each row probes, and an index of the rows too coarse in int8 to choose them."""
        count, probes, screen = len(rows.words), self._probes, self._origin is not None
        if self._anchors is None or probes == len(self._groups.sizes):
            return np.arange(probes, dtype=np.int32)[None].repeat(count, 0), slice(0)
        anchors, as_one = self._anchors
        free = np.zeros(len(anchors.words))
        keys, _ = shortlist(rows, anchors, free, as_one, np.zeros((count, 1), np.int32), probes + screen)
        probed = np.bitwise_and(keys[:, :probes].transpose(0, 2, 1), as_one.mask, order="C").reshape(-1, probes)[:count]
        if not screen:
            return probed, slice(0)
        left_out = np.sqrt((keys[:, probes] & ~as_one.mask).view(np.float32).ravel()[:count])
        return probed, ~(rows.terms[:, RADIUS] + anchors.terms[probed[:, 0], RADIUS] < ROUTE_BLUR * left_out)


def _extents(terms: np.ndarray, prices: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Return the largest NORM, the largest RADIUS and the least price in each group."""
    found = np.zeros((len(members), 3))
    if len(terms):
        found[:, :2] = np.stack([np.append(terms[:, column], 0)[members].max(1) for column in (NORM, RADIUS)], 1)
    found[:, 2] = np.append(prices, np.inf)[members].min(1)
    return found


@borrowing
def _decide(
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

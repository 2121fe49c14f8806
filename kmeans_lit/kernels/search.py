"""The nearest center from shortlists: route the rows, score their groups, and check the close calls in float64."""

from typing import Any

import numpy as np

from kmeans_lit.kernels.base import Routes
from kmeans_lit.kernels.jit import borrowing, inlined, spread
from kmeans_lit.kernels.quantize import NORM, RADIUS, Points, middle, quantize
from kmeans_lit.kernels.shortlist import EMPTY, Groups, shortlist
from kmeans_lit.kernels.simd import LANES
from kmeans_lit.kernels.tally import UNSURE, VALUE_WORK

CHUNK_BYTES = 2**24  # of codes and keys held at once
PANEL_BYTES = 2**19  # of codes, which stay in the second-level cache while a chunk's rows pass them
PANEL_SIZE = 2**12  # leaves a key 11 bits of precision, which is finer than int8
FLOAT_PANEL_SIZE = 252  # few, because a row with more close calls than keys measures the whole panel in float64
DEPTH, ROUTED_DEPTH = 6, 3  # keys per row and group
ROUTE_BLUR = 0.1  # int8 routes a row if its rounding is under this share of the distance to the first group left out
LABEL_BLUR = 1 / 400  # likewise, times sqrt(D), for a routed label with no check. Errors in the columns mostly cancel.
HUGE = int(np.float32(1e30).view(np.int32))  # a larger key may have overflowed


class Search:
    """Scores centers in groups: those of `routes`, or else all, in panels. A `screen` scores them in int8."""

    def __init__(self, centers: np.ndarray, routes: Routes | None, screen: bool) -> None:
        (k, width), self._exact = centers.shape, centers
        self._origin = middle(centers) if screen else None
        self._centers = self._prepare(centers)
        self._worst = (0.0, 0.0)
        if (terms := self._centers.terms) is not None:
            with np.errstate(all="ignore"):
                self._worst = float(terms[:, RADIUS].max()), float(_shares(terms).max())
        if routes is None:
            size = min(PANEL_SIZE, max(FLOAT_PANEL_SIZE, PANEL_BYTES // width)) if screen else FLOAT_PANEL_SIZE
            self._groups, self._anchors = Groups.consecutive(k, size), None
            self._probes, self._depth, self._blur = len(self._groups.sizes), DEPTH, 0.0
        else:
            count = len(routes.anchors)
            self._groups = Groups.of(routes.members.contiguous().numpy())
            self._anchors = self._prepare(routes.anchors.contiguous().numpy()), Groups.consecutive(count, count)
            self._probes, self._depth, self._blur = min(routes.probes, count), ROUTED_DEPTH, LABEL_BLUR * width**0.5
        self.chunk_rows = LANES * max(1, CHUNK_BYTES // LANES // (width + 4 * self._probes * (self._depth + 3)))

    def label(self, rows: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> None:
        """Fill in `labels` and `margins` for about `chunk_rows` rows. A screen leaves some margins UNSURE."""
        points = self._prepare(rows, unsigned=True)
        probed, blurred = self._route(points)
        keys, places = shortlist(points, self._centers, self._groups, probed, self._depth)
        work = VALUE_WORK * (rows.shape[1] + 8 * self._probes)
        exact, bounds = (rows, self._exact), (points.terms, self._centers.terms, *self._worst, self._blur)
        spread(_decide, len(rows), work, *exact, *bounds, *self._groups, probed, keys, places, labels, margins)
        margins[blurred] = UNSURE

    def _prepare(self, points: np.ndarray, unsigned: bool = False) -> Points:
        return Points(points) if self._origin is None else quantize(points, self._origin, unsigned)

    def _route(self, rows: Points) -> tuple[np.ndarray, Any]:
        """Return the groups that each row probes, and an index of the rows too coarse in int8 to choose them."""
        count, probes = len(rows.words), self._probes
        if self._anchors is None or probes == len(self._groups.sizes):
            return np.arange(probes, dtype=np.int32)[None].repeat(count, 0), slice(0)
        anchors, as_one = self._anchors
        keys, _ = shortlist(rows, anchors, as_one, np.zeros((count, 1), np.int32), probes + (rows.terms is not None))
        probed = np.bitwise_and(keys[:, :probes].transpose(0, 2, 1), as_one.mask, order="C").reshape(-1, probes)[:count]
        if rows.terms is None or anchors.terms is None:
            return probed, slice(0)
        left_out = np.sqrt((keys[:, probes] & ~as_one.mask).view(np.float32).ravel()[:count])
        return probed, ~(rows.terms[:, RADIUS] + anchors.terms[probed[:, 0], RADIUS] < ROUTE_BLUR * left_out)


def _shares(terms: np.ndarray) -> np.ndarray:
    """Return each RADIUS as a share of the length of its codes. No share reaches 1, since one code is 127."""
    return np.fmin(terms[:, RADIUS] / np.sqrt(terms[:, NORM]), 1) * (terms[:, RADIUS] > 1e-25)


@borrowing
def _decide(
    rows: Any, centers: Any, row_terms: Any, terms: Any, worst_radius: float, worst_share: float, blur: float,
    members: Any, sizes: Any, mask: int, probed: Any, keys: Any, places: Any, labels: Any, margins: Any,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Choose each row's center among its keys.

    By the triangle inequality a true distance is within two radii, the row's and the center's, of a key's root.
    """
    probes, depth, slack = probed.shape[1], keys.shape[1], 1e-5 + 1e-7 * rows.shape[1]
    for row in range(start, stop):
        best = second = EMPTY
        lead = 0
        for probe in range(probes):
            key = _key(keys, places[row, probe], 0)
            second = min(second, min(max(best, key), _key(keys, places[row, probe], 1)))
            lead, best = probe if key < best else lead, min(best, key)
        label = members[probed[row, lead], min(best & mask, sizes[probed[row, lead]] - 1)]
        margin = _value(second & ~mask) - _value(best & ~mask) if second < HUGE else 0.0
        radius, norm = _term(row_terms, row, RADIUS), _term(row_terms, row, NORM)
        noise, length = slack * norm + 1e-36, np.sqrt(norm)  # of float32, on a key
        radii = radius + _term(terms, label, RADIUS)
        reach = np.sqrt(_value(best | mask) * (1 + slack) + noise) + radii
        root = _root(second, mask, slack, noise)
        alone = root - radius - min(worst_radius, worst_share * (length + root) + 1e-18) > reach
        if not (alone or 0 < radii < blur * (reach - radii)):
            nearest = runner_up = reach = np.inf
            for turn in range(probes):
                probe = lead if turn == 0 else turn - (turn <= lead)  # the likely winner first, to shorten the reach
                group = probed[row, probe]
                for rank in range(min(depth, sizes[group])):
                    key = _key(keys, places[row, probe], rank)
                    root = _root(key, mask, slack, noise)
                    if root - radius - min(worst_radius, worst_share * (length + root) + 1e-18) > reach:
                        break
                    first = min(key & mask, sizes[group] - 1)
                    end = first + (not root - radius - _term(terms, members[group, first], RADIUS) > reach)
                    if rank == depth - 1 and sizes[group] > depth:  # members without a key may be as near
                        if terms is not None:
                            margin, reach = UNSURE, -np.inf
                            break
                        first, end = 0, sizes[group]
                    for position in range(first, end):
                        center = members[group, position]
                        distance = _distance(rows, row, centers, center)
                        if distance < nearest or (distance == nearest and center < label):
                            label, nearest, runner_up, reach = center, distance, nearest, np.sqrt(distance)
                        elif center != label:
                            runner_up = min(runner_up, distance)
                        if not nearest < np.inf:  # the row is not finite
                            margin, reach = 0.0, -np.inf
            if runner_up < np.inf and margin != UNSURE:
                margin = runner_up - nearest
        labels[row], margins[row] = label, margin


@inlined
def _key(keys: np.ndarray, place: int, rank: int) -> int:
    return keys[np.uintp(place // LANES), np.uintp(rank), np.uintp(place % LANES)]


@inlined
def _value(key: int) -> Any:
    return np.float64(np.int32(key).view(np.float32))


@inlined
def _root(key: int, mask: int, slack: float, noise: float) -> float:
    """Return at most the distance that `key` stands for."""
    square = _value(min(key, HUGE) & ~mask) * (1 - slack) - noise
    return np.sqrt(square) if square > 0 else 0.0


@inlined
def _term(terms: Any, point: int, column: int) -> Any:
    return 0.0 if terms is None else np.float64(terms[np.uintp(point), column])


@inlined
def _distance(rows: np.ndarray, row: int, centers: np.ndarray, center: int) -> float:
    total = 0.0
    for d in range(rows.shape[1]):
        total += (np.float64(rows[np.uintp(row), d]) - centers[np.uintp(center), d]) ** 2
    return total

"""The nearest center among many: route the rows, shortlist the members of their groups, and check the close calls."""

from typing import Any

import numpy as np

from kmeans_lit.kernels.base import Routes
from kmeans_lit.kernels.check import decide, extents
from kmeans_lit.kernels.jit import VALUE_WORK, spread
from kmeans_lit.kernels.quantize import NO_TERMS, NORM, RADIUS, Points, middle, quantize
from kmeans_lit.kernels.shortlist import Groups, shortlist
from kmeans_lit.kernels.tally import UNSURE

CHUNK_BYTES = 2**24  # of codes and keys held at once
PANEL_BYTES = 2**19  # of codes, which stay in the second-level cache while a chunk's rows pass them
PANEL_SIZE = 2**12  # leaves a key 11 bits of precision, which is finer than int8
FLOAT_PANEL_SIZE = 252  # few, because a row with more close calls than keys measures the whole panel in float64
LENGTH_CLASSES = 5.0 ** np.arange(1, 20)  # their limits, in multiples of a short center's NORM
ROUTED_DEPTH = 3  # keys per row and group
ROUGH_DEPTH = 5  # the most keys per row and panel where labels need not be exact
ROUTE_BLUR = 0.1  # int8 routes a row if its rounding is under this share of the distance to the first group left out
LABEL_BLUR = 1 / 400  # likewise, times sqrt(D), for a rough label with no check: errors in the columns mostly cancel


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
        self._extents = extents(self._scored.terms, prices, self._groups.members)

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
            decide, len(rows), VALUE_WORK * (rows.shape[1] + 8 * self._probes),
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

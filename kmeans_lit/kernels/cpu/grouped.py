"""The nearest centers among many: prepare the points, route the rows, shortlist their groups' members, and decide."""

from typing import Any, NamedTuple

import numpy as np

from kmeans_lit.kernels.base import Routes, Subspace
from kmeans_lit.kernels.cpu.decide import MEASURED, Shortlists, check_bounds, measure_best
from kmeans_lit.kernels.cpu.jit import VALUE_WORK, spread
from kmeans_lit.kernels.cpu.points import NORM, RADIUS, Points, middle, pack_basis, project, quantize
from kmeans_lit.kernels.cpu.shortlist import Groups, shortlist
from kmeans_lit.kernels.cpu.tally import UNSURE

CHUNK_BYTES = 2**24  # of codes and keys held at once
PANEL_BYTES = 2**19  # of codes, which stay in the second-level cache while a chunk's rows pass them
PANEL_SIZE = 2**12  # leaves a key 11 bits of precision, which is finer than int8
FLOAT_PANEL_SIZE = 252  # few, because a row with more close calls than keys measures the whole panel in float64
BOUNDED_PANEL_SIZE, BOUNDED_DEPTH = 516, 8  # for exact labels from a subspace, whose bounds leave more centers
LENGTH_CLASSES = 5.0 ** np.arange(1, 20)  # their limits, in multiples of a short center's NORM
COPIED_CELLS = 2**22  # of the rows that another search has left UNSURE, at once
ROUTED_DEPTH = 3  # keys per row and group
ROUGH_DEPTH = 5  # the most keys per row and panel where labels need not be exact
ROUTE_BLUR = 0.1  # int8 routes a row if its rounding is under this share of the distance to the first group left out
LABEL_BLUR = 1 / 400  # likewise, times sqrt(D), for a rough label with no check: errors in the columns mostly cancel


class Found(NamedTuple):
    """The n nearest centers of N rows."""

    labels: np.ndarray  # N x n, int32
    costs: np.ndarray  # N x n, float64: squared distances plus prices, if n is above 1
    margins: np.ndarray  # N, float32, or UNSURE for a row that the search could not settle

    @classmethod
    def empty(cls, count: int, n: int = 1) -> "Found":
        return cls(np.empty((count, n), np.int32), np.empty((count, n)), np.empty(count, np.float32))

    def of(self, rows: slice | np.ndarray) -> "Found":
        return Found(*(part[rows] for part in self))


class GroupedCenters:
    """Scores centers in groups: those of `routes`, or else all, in panels.

    They are scored in the `subspace` if there is one, and in int8 if this is a `screen`. Labels are `rough`, and skip
    most checks, if asked or if there are routes.
    """

    def __init__(
        self, centers: np.ndarray, prices: np.ndarray, routes: Routes | None = None, subspace: Subspace | None = None,
        screen: bool = False, rough: bool = False,
    ) -> None:  # fmt: skip
        self._centers, self._prices, self._subspace, self._screen = centers, prices, subspace, screen
        self._rough = rough or routes is not None
        self._alignment = subspace.alignment if subspace and self._rough else None
        if subspace:
            self._basis = pack_basis(subspace.basis.numpy())
            self._origin = np.zeros(len(subspace.basis) + 1, np.float32)
        elif screen:
            self._origin = middle(centers)
        self._scored = self._prepare(centers)
        if routes is None:
            self._groups, self._anchors = self._panels(), None
            self._probes = len(self._groups.sizes)
        else:
            count = len(routes.anchors)
            self._groups = Groups.of(routes.members.contiguous().numpy())
            self._anchors = self._prepare(routes.anchors.contiguous().numpy()), Groups.cut([np.arange(count)], count)
            self._probes = min(routes.probes, count)
        self._extents = _extents(self._scored.terms, prices, self._groups.members)

    def fill(self, rows: np.ndarray, found: Found) -> Found:
        """Overwrite all of `found`, and return it."""
        count, depth = len(rows), self._depth(found.labels.shape[1])
        row_bytes = 4 * self._scored.words.shape[1] + 4 * self._probes * (depth + 3)
        if self._subspace and self._screen:
            row_bytes += 4 * len(self._origin)
        parts = min(count, -(-count * row_bytes // CHUNK_BYTES))
        for part in range(parts):
            span = slice(count * part // parts, count * (part + 1) // parts)
            self._search(rows[span], depth, found.of(span))
        return found

    def settle(self, rows: np.ndarray, found: Found) -> None:
        """Overwrite what was `found` for the rows that are UNSURE."""
        unsure = np.flatnonzero(found.margins == UNSURE)
        for some in np.array_split(unsure, 1 + len(unsure) * rows.shape[1] // COPIED_CELLS):
            found.labels[some], found.costs[some], found.margins[some] = self.fill(rows[some], found.of(some))

    def _search(self, rows: np.ndarray, depth: int, found: Found) -> None:
        points, scored, width = self._prepare(rows, unsigned=True), self._scored, rows.shape[1]
        probed, blurred = self._route(points)
        keys, places = shortlist(points, scored, self._prices, self._groups, probed, depth, self._alignment)
        lists = Shortlists(
            rows, points.terms, points.lengths, self._centers, scored.terms, self._prices, self._extents,
            *self._groups, probed, keys, places,
        )  # fmt: skip
        work = VALUE_WORK * (width + 8 * self._probes)
        if self._alignment is None:
            blur = LABEL_BLUR * width**0.5 if self._rough else 0.0
            spread(check_bounds, len(rows), work, lists, blur, *found)
        else:
            spread(measure_best, len(rows), work, lists, found.labels.ravel(), found.margins)
        found.margins[blurred] = UNSURE

    def _prepare(self, points: np.ndarray, unsigned: bool = False) -> Points:
        if not self._subspace:
            return quantize(points, self._origin, unsigned) if self._screen else Points(points)
        points, lengths = project(points, self._subspace.origin.numpy(), self._basis, len(self._origin))
        prepared = quantize(points, self._origin, unsigned) if self._screen else Points(points)
        return prepared._replace(rests=points[:, -1].copy(), lengths=lengths)

    def _depth(self, n: int) -> int:
        """Return the keys that a row keeps of each group, to find its `n` nearest centers."""
        if self._anchors is not None:
            return ROUTED_DEPTH
        if self._subspace:
            return MEASURED if self._rough else BOUNDED_DEPTH
        # Wide rows have more close calls, and a key costs only as much as a few of their columns.
        depth = min(max(4, 3 + self._centers.shape[1] // 40), ROUGH_DEPTH if self._rough else 64)
        return depth + (n - 1) * (1 + depth // 4 * self._screen)

    def _panels(self) -> Groups:
        """Cut the centers into groups. Long ones are rounded coarsely, and go apart lest they loosen all bounds."""
        k = len(self._centers)
        size = min(PANEL_SIZE, max(FLOAT_PANEL_SIZE, PANEL_BYTES // (4 * self._scored.words.shape[1])))
        if self._alignment is not None:
            return Groups.cut([np.arange(k)], size)
        if self._subspace:
            size = BOUNDED_PANEL_SIZE
        if not self._screen:
            return Groups.cut([np.arange(k)], FLOAT_PANEL_SIZE)
        norms = self._scored.terms[:, NORM]
        classes = np.searchsorted(np.sort(norms)[k // 16] * LENGTH_CLASSES, norms)
        return Groups.cut([np.flatnonzero(classes == number) for number in range(classes.max() + 1)], size)

    def _route(self, rows: Points) -> tuple[np.ndarray, Any]:
        """Return the groups that each row probes, and an index of the rows too coarse in int8 to choose them."""
        count, probes, screen = len(rows.words), self._probes, self._screen
        if self._anchors is None or probes == len(self._groups.sizes):
            return np.arange(probes, dtype=np.int32)[None].repeat(count, 0), slice(0)
        anchors, as_one = self._anchors
        free, all_of_them = np.zeros(len(anchors.words)), np.zeros((count, 1), np.int32)
        keys, _ = shortlist(rows, anchors, free, as_one, all_of_them, probes + screen, self._alignment)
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

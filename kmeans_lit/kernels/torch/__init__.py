"""The kernel in plain torch, for any device, and its sums by label."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, StepTotals, rounding_slack
from kmeans_lit.kernels.torch.search import PAIRS_PER_TILE, SHORTLIST, Screen, best_of, kept_bits, nearest_routed

CPU_TILE_CELLS = 2**19  # a tile of scores stays in cache
GPU_TILE_CELLS = 2**25  # a tile's work outlasts its launches
SHORTEST_PIECE = 256


class TiledAssigner(Assigner):
    @cached_property
    def _norms(self) -> Tensor:
        return self.centers.square().sum(1)

    @cached_property
    def _screen(self) -> Screen:
        if self.routes is None:
            return Screen(self.centers, self.prices)
        return Screen(self.routes.anchors, self.prices.new_zeros(len(self.routes.anchors)))

    @property
    def _cells(self) -> int:
        return CPU_TILE_CELLS if self.centers.is_cpu else GPU_TILE_CELLS

    def assign(self, rows: Tensor, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        labels, margins = self._label(rows, may_wait=not tally)
        distances, totals = torch.empty_like(margins), self.empty_totals(tally).zero_()
        for span, residuals in self._residuals(rows, labels):
            distances[span] = residuals.square().sum(1)
            if tally:
                terms = [rows[span], torch.ones_like(margins[span]), distances[span], margins[span]]
                _add_weighted(totals, labels[span], terms, None if weights is None else weights[span])
        return Assignment(labels.int(), distances, totals)

    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        labels, margins = self._label(rows, may_wait=False)
        distances, directions = torch.empty_like(margins), careful_directions(axes)
        pulls, spreads = torch.zeros_like(self.centers), torch.zeros_like(self.centers)
        for span, residuals in self._residuals(rows, labels):
            distances[span] = residuals.square().sum(1)
            along = (residuals * directions.index_select(0, labels[span])).sum(1, keepdim=True)
            if weights is not None:
                residuals *= weights[span, None].to(residuals.dtype)
            add_by_slot(pulls, labels[span], residuals)
            add_by_slot(spreads, labels[span], residuals.mul_(along))
        extras = torch.zeros(len(pulls), EXTRAS, dtype=torch.float64, device=rows.device)
        _add_weighted(extras, labels, [torch.ones_like(margins), distances, margins], weights)
        return StepTotals(labels.int(), distances, pulls, spreads, extras)

    def _residuals(self, rows: Tensor, labels: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield row - center in parts. Totalling a part touches all K totals, so it has at least K rows."""
        k, width = self.centers.shape
        step = max(k, self._cells // (2 * (width + EXTRAS)))
        for start in range(0, len(rows), step):
            span = slice(start, start + step)
            yield span, rows[span] - self.centers.index_select(0, labels[span])

    def _label(self, rows: Tensor, may_wait: bool) -> tuple[Tensor, Tensor]:
        """Return each row's nearest center, and its margin unless the host `may_wait` for exact labels instead."""
        (k, width), cells = self.centers.shape, self._cells
        labels, margins = rows.new_empty(len(rows), dtype=torch.int64), self.prices.new_empty(len(rows))
        float32 = self.centers.dtype == torch.float32
        # `_nearest` would make the host wait to count its unsure rows, and relies on products that are not rounded.
        screened = self.centers.is_cuda or (float32 and kept_bits(rows.device) is not None)
        if self.routes is None:
            tile_rows = max(256, cells // max(k, width + EXTRAS, screened * SHORTLIST * width))
        else:  # enough rows to fill most of the groups' tiles
            filling = 2 * PAIRS_PER_TILE * len(self.routes.anchors)
            tile_rows = max(256, max(filling, cells // (width + EXTRAS)) // self.routes.probes)
        with torch.autocast(rows.device.type, enabled=False):
            for start in range(0, len(rows), tile_rows):
                span = slice(start, start + tile_rows)
                tile = rows[span].to(self.centers.dtype)
                if self.routes is not None:
                    anchors = self._screen if screened or (float32 and rows.is_cpu) else None
                    found = nearest_routed(tile, self.centers, self.prices, self.routes, anchors, cells)
                    labels[span], margins[span] = found
                elif not screened:
                    labels[span], margins[span] = self._nearest(tile)
                elif may_wait:
                    labels[span] = self._screen.exact(tile, cells)
                else:
                    labels[span], margins[span] = best_of(*self._screen.shortlist(tile))
        return labels, margins

    def _nearest(self, tile: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's nearest center, and how much farther (squared) the second-nearest is."""
        nearest, margins = _best_two(torch.addmm(self._norms + self.prices, tile, self.centers.T, alpha=-2))
        magnitudes = tile.square().sum(1) + self._norms[nearest] + 2 * self.prices.abs().max()
        if len(self.centers) == 1:
            margins.zero_()
        elif len(unsure := (margins <= rounding_slack(tile.shape[1], tile.dtype) * magnitudes).nonzero()[:, 0]):
            points, copies = tile[unsure].double().unique(dim=0, return_inverse=True)  # copies of a row all tie alike
            centers, prices = self.centers.double(), self.prices.double()
            parts_of_rows = points.split(1 + self._cells // centers.numel())
            squares = torch.cat([(part[:, None] - centers).square_().sum(2) for part in parts_of_rows])
            closest, gaps = _best_two(squares + prices)
            nearest[unsure], margins[unsure] = closest[copies], gaps[copies].to(tile.dtype)
        return nearest, margins


def careful_directions(rows: Tensor) -> Tensor:
    """Return unit vectors, and zero for a zero row. Dividing by the largest entry first keeps the squares in range."""
    peaks = rows.abs().amax(-1, keepdim=True)
    rows = rows / peaks.masked_fill(peaks == 0, 1)
    return rows.div_(rows.norm(dim=-1, keepdim=True).clamp(min=1))


def _add_weighted(totals: Tensor, labels: Tensor, columns: list[Tensor], weights: Tensor | None) -> None:
    terms = torch.column_stack(columns).double()
    add_by_slot(totals, labels, terms if weights is None else terms.mul_(weights[:, None]))


def _best_two(scores: Tensor) -> tuple[Tensor, Tensor]:
    best, nearest = scores.min(1)
    return nearest, scores.scatter_(1, nearest[:, None], torch.inf).amin(1) - best


def add_by_slot(totals: Tensor, slots: Tensor, terms: Tensor) -> None:
    """Add each of `terms` to its slot of `totals`, in an order that gives the same bits on every run."""
    if terms.is_cuda:  # where `index_add_` adds atomically. So sort the terms, sum short pieces, and then sum those.
        order, cuts, first_pieces = sort_into_pieces(slots, len(totals))
        totals += _sum_between(_sum_between(terms.index_select(0, order), cuts), first_pieces)
    else:
        totals.index_add_(0, slots, terms)


def sort_into_pieces(slots: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Group rows by their slot, 0 to `count` - 1. No shape depends on the values, so the host never waits.

    Returns:
        order: the row numbers, sorted by slot.
        cuts: piece i is order[cuts[i] : cuts[i + 1]], and lies within one slot.
        first_pieces: slot s has the pieces from first_pieces[s] up to first_pieces[s + 1].
    """
    ranked, order = slots.sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, dtype=slots.dtype, device=slots.device))
    # At most sqrt(N) terms at either level, even when one slot has every row.
    piece = max(SHORTEST_PIECE, math.isqrt(len(slots)))
    cuts = torch.cat([bounds, torch.arange(0, len(slots), piece, device=slots.device)]).sort().values
    return order, cuts, torch.searchsorted(cuts, bounds)


def _sum_between(terms: Tensor, bounds: Tensor) -> Tensor:
    """Return the sums of terms[bounds[i] : bounds[i + 1]]."""
    return torch.segment_reduce(terms, "sum", offsets=bounds, unsafe=True)  # its checks would wait for the device

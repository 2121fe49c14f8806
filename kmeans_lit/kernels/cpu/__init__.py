"""The CPU kernel, compiled by Numba. It chooses among its paths by the CPU's features and the data, never by timing."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, StepTotals, Subspace
from kmeans_lit.kernels.cpu.fused import pack, score_all
from kmeans_lit.kernels.cpu.grouped import GroupedCenters
from kmeans_lit.kernels.cpu.simd import HAS_BYTE_PRODUCTS, HAS_VNNI
from kmeans_lit.kernels.cpu.tally import UNSURE, Job, pull_clusters, tally_clusters
from kmeans_lit.kernels.torch.search import principal_subspace

PRIVATE_CELLS = 2**18  # the largest K x (D + EXTRAS) at which each thread of a large call has totals of its own
LARGE_CALL = 2**26  # the least rows x K x D that repays working in stages
PACKING_ROWS = 128  # laying out the centers for float32 takes as long as scoring so many rows
PROJECTED_WIDTHS = (16, 24, 32, 64, 96, 128, 192, 256, 384, 512)  # whole blocks of floats, and from 32 on of codes
SUBSPACE_WORK = 2**34  # rows x K x D of exact labels, after which looking for a subspace is a small part of the job
TRIAL_ROWS, MOST_UNSURE = (
    256,
    0.1,
)  # a subspace serves exact labels if it leaves no more than this share of so many rows
NO_WEIGHTS, NO_PRICES, NO_MARGINS, NO_TOTALS = np.empty(0), np.empty(0), np.empty(0, np.float32), np.empty((0, 0))


def screens(k: int, width: int) -> bool:
    """Return whether int8 products repay rounding the rows and checking the close calls."""
    return HAS_BYTE_PRODUCTS and 32 <= width <= 2**14 and k >= max(256, width // 4) and k * width >= 25_000


def scoring_work(scored: float, width: int) -> float:
    """Return about the time in which a row scores so many centers, in multiply-adds of float32."""
    if screens(int(scored), width):
        return 40 * width + scored * (width / (5 if HAS_VNNI else 2.4) + 14)
    return scored * (width + 14)


class NumbaAssigner(Assigner):
    """Prepares each path when a call first takes it, so that none is compiled unless it runs."""

    most_ranked = 64
    _labelled = 0  # rows so far, by exact calls
    _bounds: GroupedCenters | None = None  # which rules out most centers for those, in a subspace

    @classmethod
    def subspace_sizes(cls, scored: float, width: int) -> list[int]:
        def pays(projected: int) -> bool:
            projecting = (1.4 * projected + 30) * width  # the row and its share of the centers, and measuring a few
            return projecting + scoring_work(scored, projected) < 0.75 * scoring_work(scored, width)

        return [
            projected - 1 for projected in PROJECTED_WIDTHS if width / 16 < projected <= width / 3 and pays(projected)
        ]

    @cached_property
    def _prices(self) -> np.ndarray:
        """The prices less the least, since keys and their bounds need them not to be negative."""
        prices = self.prices.numpy().astype(np.float64)
        return prices - prices.min()

    @cached_property
    def _packed(self) -> np.ndarray:
        return pack(self.centers.numpy(), self._prices)

    @cached_property
    def _screen(self) -> GroupedCenters:
        return GroupedCenters(self.centers.numpy(), self._prices, screen=True)

    @cached_property
    def _float_search(self) -> GroupedCenters:
        return GroupedCenters(self.centers.numpy(), self._prices, self.routes)

    @cached_property
    def _rough_search(self) -> GroupedCenters:
        return self._search(self.subspace, rough=True)

    def assign(self, rows: Tensor, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        (k, width), totals = self.centers.shape, self.empty_totals(tally)
        large, screened = self._is_large(len(rows)), screens(k, width)
        staged = self.routes is not None or (large and (screened or k * (width + EXTRAS) > PRIVATE_CELLS))
        job = self._job(rows, weights, keeps_margins=staged)
        if not staged:
            score_all(job, self._packed, self._prices, totals.numpy())
        else:
            searches = [self._rough_search if self.routes else self._screen] if self.routes or screened else []
            if not (self.routes or tally) and (bounds := self._bounds_for(job.rows)):  # they give no margins
                searches.insert(0, bounds)
            self._label(job, searches)
            tally_clusters(job, totals.numpy())
        return Assignment(torch.from_numpy(job.labels), torch.from_numpy(job.distances), totals)

    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        (k, width), job = self.centers.shape, self._job(rows, weights, keeps_margins=True)
        # With routes or a subspace a search may change a label, so the number of rows must not choose it.
        if self.routes or self.subspace or (self._is_large(len(rows)) and screens(k, width)):
            self._label(job, [self._rough_search])
        else:
            score_all(job, self._packed, self._prices, NO_TOTALS)
        sums = np.empty((k, width), np.float32), np.empty((k, width), np.float32), np.empty((k, EXTRAS))
        pull_clusters(job, axes.contiguous().numpy(), *sums)
        return StepTotals(*map(torch.from_numpy, (job.labels, job.distances, *sums)))

    def nearest(self, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Return the n nearest centers of each row, and for n above 1 their float64 squared distances plus prices."""
        labels, squares = np.empty((len(rows), n), np.int32), np.empty((len(rows), n))
        screened = self._is_large(len(rows)) and screens(*self.centers.shape)
        searches = [self._screen] if screened else []
        _cascade(
            [*searches, self._float_search], rows.float().numpy(), labels, squares, np.empty(len(rows), np.float32)
        )
        return torch.from_numpy(labels), torch.from_numpy(squares)

    def _is_large(self, count: int) -> bool:
        return (count + PACKING_ROWS) * self.centers.numel() >= LARGE_CALL

    def _job(self, rows: Tensor, weights: Tensor | None, keeps_margins: bool) -> Job:
        return Job(
            rows.float().numpy(),
            self.centers.numpy(),
            NO_WEIGHTS if weights is None else weights.numpy(),
            np.empty(len(rows), np.int32),
            np.empty(len(rows), np.float32),
            np.empty(len(rows), np.float32) if keeps_margins else NO_MARGINS,
        )

    def _label(self, job: Job, searches: list[GroupedCenters]) -> None:
        """Fill in the job's labels and margins: by the `searches` or else the fused loop, and last by differences."""
        found = job.labels[:, None], np.empty((len(job.rows), 1)), job.margins
        if searches:
            _cascade(searches, job.rows, *found)
        else:
            score_all(job, self._packed, NO_PRICES, NO_TOTALS)
        if (job.margins == UNSURE).any():
            _settle(self._float_search, job.rows, *found)

    def _search(self, subspace: Subspace | None, rough: bool) -> GroupedCenters:
        k, width = self.centers.shape
        screen = screens(k, len(subspace.basis) + 1 if subspace else width)
        return GroupedCenters(self.centers.numpy(), self._prices, self.routes, subspace, screen, rough)

    def _bounds_for(self, rows: np.ndarray) -> GroupedCenters | None:
        """Once enough rows have come, look for the narrowest subspace whose bounds settle most of them."""
        before, self._labelled = self._labelled, self._labelled + len(rows)
        due = before < SUBSPACE_WORK / self.centers.numel() <= self._labelled
        if due and (sizes := self.subspace_sizes(*self.centers.shape)):
            widest, some = principal_subspace(self.centers, sizes[-1]), rows[:: 1 + len(rows) // TRIAL_ROWS].copy()
            for size in reversed(sizes):
                search, margins = (
                    self._search(replace(widest, basis=widest.basis[:size]), False),
                    np.empty(len(some), "f4"),
                )
                search.nearest(some, np.empty((len(some), 1), np.int32), np.empty((len(some), 1)), margins)
                if (margins == UNSURE).mean() > MOST_UNSURE:
                    break
                self._bounds = search
        return self._bounds


def _cascade(searches: list[GroupedCenters], rows: np.ndarray, *found: np.ndarray) -> None:
    """Let the first search take all rows, and each of the others those that are still UNSURE."""
    searches[0].nearest(rows, *found)
    for search in searches[1:]:
        _settle(search, rows, *found)


def _settle(search: GroupedCenters, rows: np.ndarray, *found: np.ndarray) -> None:
    unsure = np.flatnonzero(found[-1] == UNSURE)
    for some in np.array_split(unsure, 1 + len(unsure) * rows.shape[1] // 2**22):
        parts = [part[some] for part in found]
        search.nearest(rows[some], *parts)
        for whole, part in zip(found, parts, strict=True):
            whole[some] = part

"""The CPU kernel, compiled by Numba. It chooses among its paths by the CPU's features and the data, never by timing."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, StepTotals, Subspace
from kmeans_lit.kernels.cpu.fused import pack, score_all
from kmeans_lit.kernels.cpu.grouped import Found, GroupedCenters
from kmeans_lit.kernels.cpu.simd import HAS_BYTE_PRODUCTS, HAS_VNNI, loadable
from kmeans_lit.kernels.cpu.tally import UNSURE, Job, pull_clusters, tally_clusters
from kmeans_lit.kernels.torch.search import principal_subspace

PRIVATE_CELLS = 2**18  # the largest K x (D + EXTRAS) at which each thread of a large call has totals of its own
LARGE_CALL = 2**26  # the least rows x K x D that repays working in stages
PACKING_ROWS = 128  # laying out the centers for float32 takes as long as scoring so many rows
PROJECTED_WIDTHS = (16, 24, 32, 64, 96, 128, 192, 256, 384, 512)  # whole blocks of floats, and from 32 on of codes
SUBSPACE_WORK = 2**34  # rows x K x D of exact labels, after which looking for a subspace is a small part of the job
TRIAL_ROWS = 256
MOST_UNSURE = 0.1  # a subspace serves exact labels if it leaves no more than this share of those rows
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
    splits_steps = True
    _labelled = 0  # rows so far, by calls that a subspace could serve
    _subspace_search: GroupedCenters | None = None

    @classmethod
    def subspace_sizes(cls, scored: float, width: int) -> list[int]:
        def pays(projected: int) -> bool:
            projecting = (1.4 * projected + 30) * width  # the row and its share of the centers, and measuring a few
            return projecting + scoring_work(scored, projected) < 0.75 * scoring_work(scored, width)

        fitting = [projected for projected in PROJECTED_WIDTHS if width / 16 < projected <= width / 3]
        return [projected - 1 for projected in fitting if pays(projected)]  # one column is the length of the rest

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
        has_stages = screens(k, width) or k * (width + EXTRAS) > PRIVATE_CELLS
        staged = self.routes is not None or (has_stages and self._is_large(len(rows)))
        job = self._job(rows.float() if staged else rows, weights, keeps_margins=staged)
        if staged:
            self._label(job, [self._rough_search] if self.routes else self._exact_searches(job.rows, tally))
            tally_clusters(job, totals.numpy())
        else:
            score_all(job, self._packed, self._prices, totals.numpy())
        return Assignment(torch.from_numpy(job.labels), torch.from_numpy(job.distances), totals)

    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        return self.step_sums(rows, weights, axes, *self.step_labels(rows))

    def step_labels(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows' labels and margins, each of which is the same whatever other rows come with it."""
        if self.routes or self.subspace or screens(*self.centers.shape):
            self._label(job := self._job(rows.float(), None, keeps_margins=True), [self._rough_search])
        else:
            score_all(job := self._job(rows, None, keeps_margins=True), self._packed, self._prices, NO_TOTALS)
        return torch.from_numpy(job.labels), torch.from_numpy(job.margins)

    def step_sums(
        self, rows: Tensor, weights: Tensor | None, axes: Tensor, labels: Tensor, margins: Tensor, rounded: bool = True
    ) -> StepTotals:
        """Sums that are not `rounded` stay float64, so that other processes' can be added exactly."""
        job = self._job(rows, weights, keeps_margins=False)._replace(labels=labels.numpy(), margins=margins.numpy())
        (k, width), dtype = self.centers.shape, np.float32 if rounded else np.float64
        sums = np.empty((k, width), dtype), np.empty((k, width), dtype), np.empty((k, EXTRAS))
        pull_clusters(job, axes.contiguous().numpy(), *sums)
        return StepTotals(*map(torch.from_numpy, (job.labels, job.distances, *sums)))

    def nearest(self, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Return the n nearest centers of each row, and for n above 1 their float64 squared distances plus prices."""
        found, points = Found.empty(len(rows), n), rows.float().numpy()
        (self._screen if self._screens(len(rows)) else self._float_search).fill(points, found)
        self._float_search.settle(points, found)
        return torch.from_numpy(found.labels), torch.from_numpy(found.costs)

    def _screens(self, count: int) -> bool:
        return self._is_large(count) and screens(*self.centers.shape)

    def _is_large(self, count: int) -> bool:
        return (count + PACKING_ROWS) * self.centers.numel() >= LARGE_CALL

    def _job(self, rows: Tensor, weights: Tensor | None, keeps_margins: bool) -> Job:
        return Job(
            loadable(rows),
            self.centers.numpy(),
            NO_WEIGHTS if weights is None else weights.numpy(),
            np.empty(len(rows), np.int32),
            np.empty(len(rows), np.float32),
            np.empty(len(rows), np.float32) if keeps_margins else NO_MARGINS,
        )

    def _label(self, job: Job, searches: list[GroupedCenters]) -> None:
        """Fill in the job's labels and margins: by the `searches` or else the fused loop, and last by differences."""
        found = Found(job.labels[:, None], np.empty((len(job.rows), 1)), job.margins)
        if searches:
            searches[0].fill(job.rows, found)
        else:
            score_all(job, self._packed, NO_PRICES, NO_TOTALS)
        for search in searches[1:]:
            search.settle(job.rows, found)
        if (job.margins == UNSURE).any():
            self._float_search.settle(job.rows, found)

    def _search(self, subspace: Subspace | None, rough: bool) -> GroupedCenters:
        k, width = self.centers.shape
        screen = screens(k, len(subspace.basis) + 1 if subspace else width)
        return GroupedCenters(self.centers.numpy(), self._prices, self.routes, subspace, screen, rough)

    def _exact_searches(self, rows: np.ndarray, tally: bool) -> list[GroupedCenters]:
        """Return those that come before differences, the quickest first."""
        searches = [self._screen] if screens(*self.centers.shape) else []
        if tally:  # which needs margins, and the bounds from a subspace give none
            return searches
        before, self._labelled = self._labelled, self._labelled + len(rows)
        if before < SUBSPACE_WORK / self.centers.numel() <= self._labelled:
            self._try_subspaces(rows[:: 1 + len(rows) // TRIAL_ROWS].copy())
        return [self._subspace_search, *searches] if self._subspace_search else searches

    def _try_subspaces(self, rows: np.ndarray) -> None:
        """Keep the narrowest whose bounds settle most of the rows."""
        if not (sizes := self.subspace_sizes(*self.centers.shape)):
            return
        widest = principal_subspace(self.centers, sizes[-1])
        for size in reversed(sizes):
            search = self._search(replace(widest, basis=widest.basis[:size]), rough=False)
            if (search.fill(rows, Found.empty(len(rows))).margins == UNSURE).mean() > MOST_UNSURE:
                break
            self._subspace_search = search

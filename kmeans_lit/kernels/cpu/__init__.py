"""The CPU kernel, compiled by Numba. It chooses among its paths by the CPU's features and the shapes alone."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, StepTotals
from kmeans_lit.kernels.cpu.fused import pack, score_all
from kmeans_lit.kernels.cpu.grouped import GroupedCenters
from kmeans_lit.kernels.cpu.simd import HAS_VNNI
from kmeans_lit.kernels.cpu.tally import UNSURE, Job, pull_clusters, tally_clusters

PRIVATE_CELLS = 2**18  # the largest K x (D + EXTRAS) at which each thread of a large call has totals of its own
LARGE_CALL = 2**26  # the least rows x K x D that repays working in stages
PACKING_ROWS = 128  # laying out the centers for float32 takes as long as scoring so many rows
NO_WEIGHTS, NO_PRICES, NO_MARGINS, NO_TOTALS = np.empty(0), np.empty(0), np.empty(0, np.float32), np.empty((0, 0))


def screens(k: int, width: int) -> bool:
    """Return whether int8 products repay rounding the rows and checking the close calls."""
    return HAS_VNNI and 32 <= width <= 2**14 and k >= max(256, width // 4) and k * width >= 25_000


class NumbaAssigner(Assigner):
    """Prepares each path when a call first takes it, so that none is compiled unless it runs."""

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
        return GroupedCenters(self.centers.numpy(), self._prices, self.routes, screen=True, rough=False)

    @cached_property
    def _rough_screen(self) -> GroupedCenters:
        return GroupedCenters(self.centers.numpy(), self._prices, self.routes, screen=True, rough=True)

    @cached_property
    def _float_search(self) -> GroupedCenters:
        return GroupedCenters(self.centers.numpy(), self._prices, self.routes, screen=False, rough=False)

    def assign(self, rows: Tensor, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        totals, (screened, staged) = self.empty_totals(tally), self._path(len(rows))
        job = self._job(rows, weights, keeps_margins=staged)
        if staged:
            self._label(job, self._screen if screened else None, staged)
            tally_clusters(job, totals.numpy())
        else:
            score_all(job, self._packed, self._prices, totals.numpy())
        return Assignment(torch.from_numpy(job.labels), torch.from_numpy(job.distances), totals)

    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        (k, width), (screened, staged) = self.centers.shape, self._path(len(rows))
        job = self._job(rows, weights, keeps_margins=True)
        self._label(job, self._rough_screen if screened else None, staged)
        sums = np.empty((k, width), np.float32), np.empty((k, width), np.float32), np.empty((k, EXTRAS))
        pull_clusters(job, axes.contiguous().numpy(), *sums)
        return StepTotals(*map(torch.from_numpy, (job.labels, job.distances, *sums)))

    def _path(self, count: int) -> tuple[bool, bool]:
        """Return whether `count` rows are screened in int8, and whether they take stages and not one fused loop."""
        k, width = self.centers.shape
        routed, large = self.routes is not None, (count + PACKING_ROWS) * k * width >= LARGE_CALL
        # With routes a screen may change a label, so the number of rows must not choose it.
        screened = (routed or large) and screens(k, width)
        return screened, routed or screened or (large and k * (width + EXTRAS) > PRIVATE_CELLS)

    def _job(self, rows: Tensor, weights: Tensor | None, keeps_margins: bool) -> Job:
        return Job(
            rows.float().numpy(),
            self.centers.numpy(),
            NO_WEIGHTS if weights is None else weights.numpy(),
            np.empty(len(rows), np.int32),
            np.empty(len(rows), np.float32),
            np.empty(len(rows), np.float32) if keeps_margins else NO_MARGINS,
        )

    def _label(self, job: Job, screen: GroupedCenters | None, staged: bool) -> None:
        """Fill in the job's labels and margins."""
        rows, labels, margins = job.rows, job.labels, job.margins
        if screen or self.routes:
            search = screen or self._float_search
            for span in search.chunks(len(rows)):
                search.label(rows[span], labels[span], margins[span])
        else:
            score_all(job, self._packed, NO_PRICES if staged else self._prices, NO_TOTALS)
        if staged:
            self._settle(rows, labels, margins)

    def _settle(self, rows: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> None:
        """Rank the UNSURE rows again, by differences."""
        if len(unsure := np.flatnonzero(margins == UNSURE)):
            for span in self._float_search.chunks(len(unsure)):
                some = unsure[span]
                found = labels[some], margins[some]
                self._float_search.label(rows[some], *found)
                labels[some], margins[some] = found

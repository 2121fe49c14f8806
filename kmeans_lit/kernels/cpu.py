"""The CPU kernel, compiled by Numba. It chooses among its paths by the CPU's features and the shapes alone."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment
from kmeans_lit.kernels.fused import pack, score_all
from kmeans_lit.kernels.grouped import GroupedCenters
from kmeans_lit.kernels.simd import HAS_VNNI
from kmeans_lit.kernels.tally import UNSURE, tally_clusters

PRIVATE_CELLS = 2**18  # the largest K x (D + EXTRAS) at which each thread of a large call has totals of its own
LARGE_CALL = 2**26  # the least rows x K x D that repays working in stages
PACKING_ROWS = 128  # laying out the centers for float32 takes as long as scoring so many rows
NO_WEIGHTS, NO_AXES, NO_MARGINS = np.empty(0, np.float64), np.empty((0, 0), np.float32), np.empty(0, np.float32)


def screens(k: int, width: int) -> bool:
    """Return whether int8 products repay rounding the rows and checking the close calls."""
    return HAS_VNNI and 32 <= width <= 2**14 and k >= max(256, width // 4) and k * width >= 25_000


class NumbaAssigner(Assigner):
    """Prepares each path when a call first takes it, so that none is compiled unless it runs."""

    @cached_property
    def _packed(self) -> np.ndarray:
        return pack(self.centers.numpy())

    @cached_property
    def _screen(self) -> GroupedCenters:
        return GroupedCenters(self.centers.numpy(), self.routes, screen=True)

    @cached_property
    def _float_search(self) -> GroupedCenters:
        return GroupedCenters(self.centers.numpy(), self.routes, screen=False)

    def assign(
        self, rows: Tensor, weights: Tensor | None = None, tally: bool = True, out: Tensor | None = None
    ) -> Assignment:
        centers, points, totals = self.centers.numpy(), rows.float().numpy(), self.empty_totals(tally, out)
        k, width = centers.shape
        routed, large = self.routes is not None, (len(points) + PACKING_ROWS) * k * width >= LARGE_CALL
        # With routes a screen may change a label, so the number of rows must not choose it.
        screened = (routed or large) and screens(k, width)
        at_once = not (routed or screened or (large and k * (width + EXTRAS) > PRIVATE_CELLS))
        labels, distances = np.empty(len(points), np.int32), np.empty(len(points), np.float32)
        margins = NO_MARGINS if at_once else np.empty(len(points), np.float32)
        job = (
            points,
            centers,
            NO_WEIGHTS if weights is None else weights.numpy(),
            NO_AXES if self.axes is None else self.axes.numpy(),
            labels,
            distances,
            margins,
        )
        if routed or screened:
            search = self._screen if screened else self._float_search
            for span in search.chunks(len(points)):
                search.label(points[span], labels[span], margins[span])
        else:
            score_all(job, self._packed, totals.numpy() if at_once else np.empty((k, 0, 0)))
        if not at_once:
            self._settle(points, labels, margins)
            tally_clusters(job, totals.numpy())
        return Assignment(torch.from_numpy(labels), torch.from_numpy(distances), totals)

    def _settle(self, rows: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> None:
        """Rank the UNSURE rows again, by differences."""
        if len(unsure := np.flatnonzero(margins == UNSURE)):
            for span in self._float_search.chunks(len(unsure)):
                some = unsure[span]
                found = labels[some], margins[some]
                self._float_search.label(rows[some], *found)
                labels[some], margins[some] = found

"""The CPU kernel, compiled by Numba. It chooses among its paths by the CPU's features and the centers' shape alone."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, Routes
from kmeans_lit.kernels.fused import pack, score_all
from kmeans_lit.kernels.search import Search
from kmeans_lit.kernels.simd import HAS_VNNI
from kmeans_lit.kernels.tally import UNSURE, tally_clusters

PRIVATE_CELLS = 2**16  # the largest K x (D + EXTRAS) at which each thread totals its rows as it labels them
NO_WEIGHTS, NO_AXES, NO_MARGINS = np.empty(0, np.float64), np.empty((0, 0), np.float32), np.empty(0, np.float32)


def screens(k: int, width: int) -> bool:
    """Return whether int8 products repay rounding the rows and checking the close calls."""
    return HAS_VNNI and 32 <= width <= 2**14 and k >= 128 and k * width >= 2**16


class NumbaAssigner(Assigner):
    def __init__(self, centers: Tensor, axes: Tensor | None = None, routes: Routes | None = None) -> None:
        super().__init__(centers, axes, routes)
        k, width = centers.shape
        self._screen = Search(centers.numpy(), routes, screen=True) if screens(k, width) else None
        self._packed = pack(centers.numpy()) if self._screen is None and routes is None else None

    @cached_property
    def _float_search(self) -> Search:
        return Search(self.centers.numpy(), self.routes, screen=False)

    def assign(
        self, rows: Tensor, weights: Tensor | None = None, tally: bool = True, out: Tensor | None = None
    ) -> Assignment:
        (k, width), points, totals = self.centers.shape, rows.float().numpy(), self.empty_totals(tally, out)
        at_once = self._packed is not None and k * (width + EXTRAS) <= PRIVATE_CELLS
        labels, distances = np.empty(len(points), np.int32), np.empty(len(points), np.float32)
        margins = NO_MARGINS if at_once else np.empty(len(points), np.float32)
        job = (
            points,
            self.centers.numpy(),
            NO_WEIGHTS if weights is None else weights.numpy(),
            NO_AXES if self.axes is None else self.axes.numpy(),
            labels,
            distances,
            margins,
        )
        if self._packed is not None:
            score_all(job, self._packed, totals.numpy() if at_once else np.empty((k, 0, 0)))
        else:
            search = self._screen or self._float_search
            for span in _chunks(len(points), search):
                search.label(points[span], labels[span], margins[span])
        if not at_once:
            self._settle(points, labels, margins)
            tally_clusters(job, totals.numpy())
        return Assignment(torch.from_numpy(labels), torch.from_numpy(distances), totals)

    def _settle(self, rows: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> None:
        """Rank the UNSURE rows again, by differences."""
        if len(unsure := np.flatnonzero(margins == UNSURE)):
            for span in _chunks(len(unsure), self._float_search):
                some = unsure[span]
                found = labels[some], margins[some]
                self._float_search.label(rows[some], *found)
                labels[some], margins[some] = found


def _chunks(count: int, search: Search) -> list[slice]:
    parts = -(-count // search.chunk_rows)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]

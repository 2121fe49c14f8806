"""The core's fit, for rows that may be sparse. Dense ones pass straight through."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.init.start import SAMPLE_BYTES, Sample, default_sample_size
from kmeans_lit.core.precision import blur_bound
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.sizes import least_step_rows, row_cells
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.core.survey import DatasetStats
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.variants.sparse.narrowing import Narrowing


class SparseAwareFitter(Fitter):
    """For sparse rows it has a search of its own, routes none, and takes steps in only the columns that are used."""

    _narrowing = Narrowing()  # of the step under way
    _last_narrowing = Narrowing()

    def learn(self, batch: Batch, last: bool, budget: Budget) -> Measurement | None:
        assert self.model is not None
        if not is_sparse(batch.rows):
            self._last_narrowing = Narrowing()
            return super().learn(batch, last, budget)
        model = self.model.to(self.device)
        points = model.points(batch.rows)
        self._narrowing = self._last_narrowing = self._last_narrowing.next(points, model.state, self.world)
        self._narrowing.narrow(model.state)
        try:
            return super().learn(batch, last, budget)
        finally:
            self._narrowing.widen(model.state)
            self._narrowing = Narrowing()

    def as_points(self, *arguments: Any) -> PointBatch:  # type: ignore[override]
        batch = super().as_points(*arguments)
        return batch if self._narrowing.used is None else replace(batch, points=self._narrowing.points(batch.points))

    def sample_size(self, width: int, nonzeros: float | None = None) -> int:
        """A search on sparse rows has little K x D work, so it may as well have the rows of a step."""
        k, cells = self.params.k, row_cells(width, nonzeros)
        step = min(least_step_rows(k, width, nonzeros), SAMPLE_BYTES // (4 * cells))
        return self.params.sample_size or max(default_sample_size(k, cells), step)

    def _first_centers(self, sample: Sample) -> tuple[Tensor, bool]:
        if not is_sparse(sample.points) or self.params.algorithm == "lloyd":
            return super()._first_centers(sample)
        from kmeans_lit.variants.sparse.search import search_sparse  # imports Numba, which a tiny fit does without

        return search_sparse(sample, self.params)

    def _first_state(
        self, sample: Sample, batch: PointBatch, given: Tensor | None, stats: DatasetStats
    ) -> tuple[TrainingState, Measurement]:
        narrowing = Narrowing.of_start(sample.points, given, self.params.k)
        sample = sample._replace(points=narrowing.points(sample.points))
        batch = replace(batch, points=narrowing.points(batch.points))
        state, found = super()._first_state(sample, batch, None if given is None else narrowing.points(given), stats)
        narrowing.widen(state)
        self._last_narrowing = Narrowing()
        return state, found

    def _measured_blur(self, rows: Tensor, scaler: Scaler, points: PointBatch, found: Measurement) -> float:
        """Measuring would fill in the zeros. Unless the rows were rounded, their own error bounds the blur."""
        if not is_sparse(points.points):
            return super()._measured_blur(rows, scaler, points, found)
        return blur_bound(found) if scaler.rounds(rows) else min(blur_bound(found), found.inertia)

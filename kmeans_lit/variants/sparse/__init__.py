"""The core's fit, for rows that may be sparse. Dense ones pass straight through.

A step is spared the columns in which all its rows and centers are zero. Of hashed features, that is nearly all.
Between steps the state has all D columns, so that nothing else knows of this.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.init.seeding import Measure, measure_within, sketch_of
from kmeans_lit.core.init.start import SAMPLE_BYTES, Sample, default_sample_size
from kmeans_lit.core.precision import blur_bound
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import POINTS, TOTALS, TrainingState
from kmeans_lit.core.stats import DatasetStats
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.kernels.base import EXTRAS
from kmeans_lit.kernels.sparse import SparseRows, is_sparse, least_step_rows, row_cells
from kmeans_lit.parallel.distributed import World

LEAST_CELLS = 2**16  # K x D


class Narrowing:
    """Keeps the columns that `used` marks. One with none marked keeps them all, and costs nothing."""

    def __init__(self, used: np.ndarray | None = None) -> None:
        self.used = used if used is not None and 0 < 2 * used.sum() <= len(used) else None

    @classmethod
    def of_start(cls, points: Tensor, given: Tensor | None, k: int) -> "Narrowing":
        if not _may_pay(points, k):
            return cls()
        return cls(_used_by(points) if given is None else _used_by(points) | _used_by(given))

    def next(self, points: Tensor, state: TrainingState, world: World) -> "Narrowing":
        """Return the narrowing of the step after this one's. It depends on `points` and `state` alone."""
        if not _may_pay(points, len(state.centers)) or state.router is not None:
            return Narrowing()
        used = np.logical_or.reduce(world.all_gather(_used_by(points))) | _used_by(state.centers)
        if Narrowing(used).used is None:
            return Narrowing()
        # The step before left zeros in all other columns.
        places = slice(len(used)) if self.used is None else np.flatnonzero(self.used & ~used)

        def mark(name: str, values: Tensor) -> Tensor:
            if name in ("given", "mean", *TOTALS):
                used[places] |= _used_by(values[..., places])
            return values

        copy(state).convert(mark)
        return Narrowing(used)

    def points(self, points: Tensor) -> Tensor:
        if self.used is None:
            return points
        return points.in_columns(self.used) if isinstance(points, SparseRows) else points[:, self._places(points, 0)]

    def narrow(self, state: TrainingState) -> None:
        def narrowed(name: str, values: Tensor) -> Tensor:
            if name not in POINTS + TOTALS:
                return values
            return values.index_select(-1, self._places(values, EXTRAS * (name in TOTALS)))

        if self.used is not None:
            state.convert(narrowed)

    def widen(self, state: TrainingState) -> None:
        def widened(name: str, values: Tensor) -> Tensor:
            if name not in POINTS + TOTALS or self.used is None:
                return values
            extras = EXTRAS * (name in TOTALS)
            return _zeros(values, len(self.used) + extras).index_copy_(-1, self._places(values, extras), values)

        if self.used is not None:
            state.convert(widened)

    def _places(self, like: Tensor, extras: int) -> Tensor:
        assert self.used is not None
        return torch.from_numpy(np.flatnonzero(np.append(self.used, np.ones(extras, bool)))).to(like.device)


def _may_pay(points: Tensor, k: int) -> bool:
    return isinstance(points, SparseRows) and k * points.shape[1] >= LEAST_CELLS


def _zeros(like: Tensor, width: int) -> Tensor:
    shape = *like.shape[:-1], width
    # NumPy asks for huge pages, which are several times quicker to touch first.
    return torch.from_numpy(np.zeros(shape, like.numpy().dtype)) if like.is_cpu else like.new_zeros(shape)


def _used_by(values: Tensor) -> np.ndarray:
    if not isinstance(values, SparseRows):
        return np.asarray(torch.atleast_2d(values).cpu().numpy().any(0))
    used = np.zeros(values.shape[1], bool)
    used[values.csr.indices] = True
    return used


@sketch_of.register
def _unsketched(rows: SparseRows, rng: np.random.Generator) -> SparseRows:
    """Their products cost only their non-zeros anyway."""
    return rows


@measure_within.register
def _sparse_measure(rows: SparseRows, members: Tensor) -> Measure:
    groups = [rows[own].cpu().double() for own in members]
    parts = [(group.csr, group.csr.T.tocsr(), group.squared_lengths()) for group in groups]

    def measure(places: Tensor) -> Tensor:
        squares = [
            norms - 2 * (csr[some] @ by_column).toarray() + norms[some, None]
            for (csr, by_column, norms), some in zip(parts[: len(places)], places.cpu().numpy(), strict=True)
        ]
        return torch.from_numpy(np.stack(squares)).to(rows.device, rows.dtype)

    return measure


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

    def first_centers(self, sample: Sample) -> tuple[Tensor, bool]:
        if not is_sparse(sample.points) or self.params.algorithm == "lloyd":
            return super().first_centers(sample)
        from kmeans_lit.variants.sparse.search import search_sparse  # imports Numba, which a tiny fit does without

        return search_sparse(sample, self.params)

    def first_state(
        self, sample: Sample, batch: PointBatch, given: Tensor | None, stats: DatasetStats
    ) -> tuple[TrainingState, Measurement]:
        narrowing = Narrowing.of_start(sample.points, given, self.params.k)
        sample = sample._replace(points=narrowing.points(sample.points))
        batch = replace(batch, points=narrowing.points(batch.points))
        state, found = super().first_state(sample, batch, None if given is None else narrowing.points(given), stats)
        narrowing.widen(state)
        self._last_narrowing = Narrowing()
        return state, found

    def measured_blur(self, rows: Tensor, scaler: Scaler, points: PointBatch, found: Measurement) -> float:
        """Measuring would fill in the zeros. Unless the rows were rounded, their own error bounds the blur."""
        if not is_sparse(points.points):
            return super().measured_blur(rows, scaler, points, found)
        return blur_bound(found) if scaler.rounds(rows) else min(blur_bound(found), found.inertia)

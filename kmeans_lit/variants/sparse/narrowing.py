"""Spare a step the columns in which all its rows and centers are zero. Of hashed features, that is nearly all.

Between steps the state has all D columns, so that nothing else knows of this.
"""

from copy import copy

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.state import POINTS, TOTALS, TrainingState
from kmeans_lit.kernels.base import EXTRAS
from kmeans_lit.kernels.sparse import SparseRows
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

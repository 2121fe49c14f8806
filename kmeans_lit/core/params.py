"""The model's options, checked."""

import math
import os
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from kmeans_lit.config import ModelConfig
from kmeans_lit.core.seeding import SEEDINGS
from kmeans_lit.errors import UserError, require_choice, require_whole
from kmeans_lit.kernels import KERNELS

DEFAULT_TOL = 1e-4
MOST_CELLS = 2**30  # K x D
BYTES_PER_CELL = 100  # the totals of the step, the pass and the recent batches, all in float64 and in halves


@dataclass
class Hyperparameters(ModelConfig):
    """The `model.*` options with `k` and `seed`, in types that a weights-only checkpoint can hold."""

    init: str | Tensor = "k-means++"  # type: ignore[assignment]  # the centers themselves, in place of their file
    tol: float = DEFAULT_TOL
    k: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        self.k, self.seed = require_whole("k", self.k, 1), require_whole("seed", self.seed, 0)
        require_choice("model.algorithm", self.algorithm, ("minibatch", "lloyd"))
        require_choice("model.distance", self.distance, ("euclidean", "cosine"))
        require_choice("model.kernel", self.kernel, KERNELS)
        self.routing = "off" if self.routing is False else self.routing  # YAML reads a bare `off` so
        require_choice("model.routing", self.routing, ("auto", "off"))
        require_choice("model.relocate", str(self.relocate).lower(), ("auto", "true", "false"))
        self.relocate = {"true": True, "false": False}.get(str(self.relocate).lower(), "auto")
        if self.sample_size is not None:
            self.sample_size = require_whole("model.sample_size", self.sample_size, self.k)
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= float(self.tol) < math.inf):
            raise UserError(f"model.tol must be a number of 0 or more, not {self.tol!r}.")
        self.tol = DEFAULT_TOL if self.tol is None else float(self.tol)
        if not isinstance(self.init, Tensor):
            require_choice("model.init", self.init, SEEDINGS)
        elif self.init.ndim != 2 or len(self.init) != self.k or not self.init.isfinite().all():
            shape = tuple(self.init.shape)
            raise UserError(f"model.init must hold k={self.k} rows of finite numbers, and has the shape {shape}.")

    def require_room(self, width: int) -> None:
        """Refuse a model that would not fit in memory."""
        most = min(MOST_CELLS, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // BYTES_PER_CELL)
        if self.k * width > most:
            raise UserError(f"k={self.k:,} times {width:,} columns is over the limit here, {most:,}. Lower either.")

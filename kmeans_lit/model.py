"""A clustering in the input's units: how it starts from rows, trains on them, labels them and is stored."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.algorithm.fit import Fit, Phase
from kmeans_lit.algorithm.start import SEEDINGS, Sample, default_sample_size, start_fit
from kmeans_lit.config import DataConfig
from kmeans_lit.data.batch import as_tensor
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError, require_choice, require_whole
from kmeans_lit.io import open_memory
from kmeans_lit.kernels import KERNELS, TINY_WORK, choose_kernel
from kmeans_lit.kernels.base import totals_device
from kmeans_lit.space import Space

FORMAT_VERSION = 1
KERNEL_HOMES = {"numba": "cpu", "triton": "cuda", "triton-tf32": "cuda"}
PLACING_ROWS = 64  # with given centers, the sample only shows where the data lies
DEFAULT_TOL = 1e-4
MOST_CELLS = 2**28  # K x D
BYTES_PER_CELL = 100  # the totals, their memory and the message between processes, all in float64 and in halves


@dataclass(frozen=True)
class Settings:
    """The arguments of `KMeansModule`, checked, and in types that a weights-only checkpoint can hold."""

    k: int
    algorithm: str
    init: str | Tensor
    distance: str
    tol: float
    kernel: str
    seed: int
    sample_size: int | None

    @classmethod
    def check(
        cls, k: int, algorithm: str, init: Any, distance: str, tol: float | None, kernel: str, seed: int, size: Any
    ) -> "Settings":
        require_whole("k", k, 1)
        require_whole("seed", seed, 0)
        require_choice("model.algorithm", algorithm, ("minibatch", "lloyd"))
        require_choice("model.distance", distance, ("euclidean", "cosine"))
        require_choice("model.kernel", kernel, KERNELS)
        if size is not None:
            require_whole("model.sample_size", size, k)
        if tol is not None and not (isinstance(tol, Real) and 0 <= float(tol) < math.inf):
            raise UserError(f"model.tol must be a number of 0 or more, not {tol!r}.")
        tol = DEFAULT_TOL if tol is None else float(tol)
        return cls(int(k), algorithm, _read_init(init, k), distance, tol, kernel, int(seed), size and int(size))

    def require_rows(self, rows: float, width: int) -> None:
        """Refuse more clusters than rows, and a model that would not fit in memory."""
        if rows < self.k:
            raise UserError(f"k={self.k} is more than the {rows} rows to fit. Choose a smaller k.")
        most = min(MOST_CELLS, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // BYTES_PER_CELL)
        if self.k * width > most:
            raise UserError(
                f"k={self.k:,} times {width:,} columns is over the limit here, {most:,}. Lower one of them."
            )

    def sample_rows(self, width: int) -> int:
        return PLACING_ROWS if isinstance(self.init, Tensor) else self.sample_size or default_sample_size(self.k, width)


def _read_init(init: Any, k: int) -> str | Tensor:
    if isinstance(init, str) and init in SEEDINGS:
        return init
    try:
        values = np.load(os.path.expanduser(init)) if isinstance(init, str | os.PathLike) else init  # noqa: PTH111
        centers = as_tensor(values).cpu().to(torch.float64, copy=True)
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise UserError(f"model.init must be k-means++, random or a .npy file of centers: {error}") from None
    centers = centers[:, None] if centers.ndim == 1 else centers
    if centers.ndim != 2 or len(centers) != k or not centers.isfinite().all():
        raise UserError(f"model.init must hold k={k} rows of finite numbers, and has the shape {tuple(centers.shape)}.")
    return centers


class Labelled(NamedTuple):
    points: Tensor  # the rows as the kernel saw them
    labels: Tensor
    squares: Tensor  # squared distances between points


@dataclass
class Model:
    space: Space
    fit: Fit
    kernel: str
    columns: list[str] | None = None
    missing: str = "error"
    cluster_names: list[str | None] | None = None

    @classmethod
    def start(
        cls,
        settings: Settings,
        space: Space,
        rows: Tensor,
        weights: Tensor,
        total: int,
        device: torch.device,
        world: World,
    ) -> "Model":
        """Start from a random sample of `total` rows, which every process holds. They all get the leader's centers."""
        k, init, state = settings.k, settings.init, None
        points, weights = space.project(rows, device).float(), weights.to(totals_device(device))
        if space.cosine:
            weights = weights * _has_direction(points)
        if not (counted := weights > 0).all():
            points, weights = points[counted.to(device)], weights[counted]
            total -= len(rows) - len(points)
        if isinstance(init, Tensor):
            if init.shape[1] != rows.shape[1]:
                raise UserError(f"model.init has {init.shape[1]} columns, but the data has {rows.shape[1]}.")
            init = space.project(init, device)
        elif total < k or not len(points):
            raise UserError(f"k={k} is more than the {len(points)} rows that have a weight or direction. Lower k.")
        if world.is_leader:
            kernel = choose_kernel(settings.kernel, device, len(points) * k)
            sample, lloyd = Sample(points, weights, total), settings.algorithm == "lloyd"
            with torch.autocast(device.type, enabled=False), _threads_for(len(points) * k):
                state = start_fit(sample, k, init, lloyd, space.cosine, kernel, settings.seed).state()
        return cls(space, Fit(**world.broadcast(state) or {}).to(device), settings.kernel)

    @property
    def centers(self) -> Tensor:
        return self.space.restore(self.fit.centers)

    def step(self, rows: Tensor, weights: Tensor | None, world: World, flags: Tensor) -> Tensor:
        points = self._project(rows)
        if self.space.cosine:
            weights = _has_direction(points) if weights is None else weights * _has_direction(points)
        kernel = choose_kernel(self.kernel, points.device, len(points) * len(self.fit.centers))
        return self.fit.step(points, weights, kernel, world, flags)

    def label(self, rows: Tensor) -> Labelled:
        if self.missing == "mean" and rows.is_floating_point():
            rows = torch.where(rows.isnan(), self.space.mean.to(rows.dtype).to(rows.device), rows)
        points = self._project(rows)
        # A fitted model moves between devices, and its kernel may not be able to follow.
        name = self.kernel if KERNEL_HOMES.get(self.kernel) in (None, points.device.type) else "auto"
        kernel = choose_kernel(name, points.device, len(points) * len(self.fit.centers))
        labels, squares, _ = kernel(self.fit.centers).assign(points, tally=False)
        if len(squares) and not squares.max().isfinite():
            row = int(squares.isfinite().byte().argmin())
            raise UserError(f"Row {row} holds NaN, an infinity or a value far too large for this model.")
        if self.space.cosine:  # a zero row is at right angles to every center
            zero = ~points.any(1)
            labels, squares = labels.masked_fill(zero, 0), squares.masked_fill(zero, 2)
        return Labelled(points, labels, squares)

    def distances(self, squares: Tensor) -> Tensor:
        """Return the distances that users are told, from squared ones between points."""
        if self.space.cosine:
            return squares / 2
        return squares.sqrt() if self.space.unit == 1 else squares.cpu().double().sqrt() * self.space.unit

    def in_fitted_order(self, rows: Any) -> Any:
        """Return a frame's features by name, a list as an array, and other rows as they are."""
        if hasattr(rows, "columns"):
            features = open_memory(rows, DataConfig(), expected=self.columns).features
            return features.read(np.array([0]), np.array([features.shape[0]]))
        return np.array(rows) if isinstance(rows, list) else rows

    def require(self, settings: Settings) -> None:
        """Refuse to go on under settings that the centers were not made with."""
        made = len(self.fit.centers), self.fit.phase == Phase.LLOYD, self.space.cosine
        if made != (settings.k, settings.algorithm == "lloyd", settings.distance == "cosine"):
            raise UserError(
                f"The checkpoint has k={made[0]}, algorithm={'lloyd' if made[1] else 'minibatch'} and "
                f"distance={'cosine' if made[2] else 'euclidean'}. Give the module the same, or start a new run."
            )

    def state(self) -> dict[str, Any]:
        described = {name: getattr(self, name) for name in ("columns", "missing", "cluster_names")}
        return {"format_version": FORMAT_VERSION, "space": self.space.state(), "fit": self.fit.state(), **described}

    @classmethod
    def from_state(cls, state: dict[str, Any], kernel: str) -> "Model":
        if (version := state["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"The checkpoint has format version {version}, which is newer than this kmeans_lit. Upgrade."
            )
        space, fit = Space(**state["space"]), Fit(**state["fit"])
        return cls(space, fit, kernel, state["columns"], state["missing"], state["cluster_names"])

    def _project(self, rows: Tensor) -> Tensor:
        if rows.shape[1] != (width := len(self.space.mean)):
            raise UserError(f"The model has {width} columns, but these rows have {rows.shape[1]}.")
        return self.space.project(rows, self.fit.centers.device)


@contextmanager
def _threads_for(work: int) -> Iterator[None]:
    """Keep tiny work on one thread: on a busy machine, each of its many calls would wait for the others."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if work > TINY_WORK else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _has_direction(points: Tensor) -> Tensor:
    """Return a weight of 0 for each zero row, which under cosine distance should pull no center, and else 1."""
    return points.any(1).to(totals_device(points.device)).double()

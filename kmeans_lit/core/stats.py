"""What a fit must know of its input before it starts, and the column moments behind it, merged block by block."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import read, send, threads_for
from kmeans_lit.kernels.sparse import SparseRows

TILE_CELLS = 2**16  # in float64, a tile stays in cache
GPU_TILE_CELLS = 2**25
COMPILED_CELLS = 2**21  # with fewer, a fit may be over before Numba has loaded
NARROW = 32  # with fewer columns, a tile is laid out by column: sums are quick only along a long run of memory


@dataclass(frozen=True)
class DatasetStats:
    """Of the fitted rows. A dataset measures all of them, and a stream its first batches."""

    count: int
    weight: float  # infinite for a stream
    mean: Tensor  # D
    deviation: Tensor  # D
    shuffled: bool  # whether batches can be fair draws. Rows that some process can only read in order cannot.
    standardize: bool = False
    columns: list[str] | None = None
    missing: str = "error"
    nonzeros: float | None = None  # per row, if the rows are sparse
    whole_pass: bool = True  # whether the fit can count on seeing all rows in its first pass


@dataclass(frozen=True)
class Moments:
    """Of each column's present values, weighted, in float64. A constant column has exactly its value as its mean."""

    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared differences from the mean

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor | None = None, gaps: bool = False) -> "Moments":
        """With `gaps`, NaN is a missing value. Without, any value that is not finite shows in `squares`."""
        if not len(rows):
            return cls(*np.zeros((3, rows.shape[1])))
        if isinstance(rows, SparseRows):
            return cls._of_sparse(rows, np.ones(len(rows)) if weights is None else weights.cpu().numpy())
        with threads_for(0):  # so that the bits do not depend on the number of threads
            origin, weight, sums, squares = (part.numpy() for part in read(*_sums(rows, weights, gaps)))
        with np.errstate(over="ignore", invalid="ignore"):
            shift = _share(sums, weight)
            return cls(weight, origin + shift, (squares - weight * shift**2).clip(0))

    @classmethod
    def _of_sparse(cls, rows: SparseRows, weights: np.ndarray) -> "Moments":
        values, columns, masses, weight = rows.csr.data, rows.csr.indices, rows.per_entry(weights), weights.sum()
        by_column = partial(np.bincount, columns.astype(np.intp), minlength=rows.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            mean = by_column(masses * values) / (weight or 1.0)
            zeros = np.where(by_column() < len(rows), weight - by_column(masses), 0).clip(0)  # their weight
            squares = by_column(masses * (values - mean[columns]) ** 2) + zeros * mean**2
        return cls(np.full(len(mean), weight), mean, squares)

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        gap, share = other.mean - self.mean, _share(other.weight, weight)
        return Moments(weight, self.mean + gap * share, self.squares + other.squares + self.weight * share * gap * gap)

    def mean_and_deviation(self, weight: float) -> tuple[Tensor, Tensor]:
        """The deviation is the population's, over rows of this `weight`, of which the missing ones sit at the mean."""
        return torch.from_numpy(self.mean), torch.from_numpy(np.sqrt(self.squares / (weight or 1)))


def _sums(rows: Tensor, weights: Tensor | None, gaps: bool) -> tuple[Tensor, ...]:
    """Return an origin for each column, and the weight, sum and sum of squares of its values as measured from there.

    The origin is one of the column's own values, so that no digits are lost to a large offset.
    """
    count, width = rows.shape
    origin = rows[0 if weights is None else int(weights.argmax())].double()
    weight = torch.full_like(origin, count if weights is None else float(weights.sum()))
    gaps = gaps and rows.is_floating_point()
    if rows.is_cpu and rows.numel() >= COMPILED_CELLS and weights is None and not gaps:
        return origin, weight, *_plain_sums(rows, origin)
    if gaps:
        origin = rows.masked_fill(rows.isnan(), -torch.inf).amax(0).double().nan_to_num(neginf=0)
    size = min(count, max(16, (TILE_CELLS if rows.is_cpu else GPU_TILE_CELLS) // width))
    buffer = origin.new_empty(width, size).T if width < NARROW else origin.new_empty(size, width)
    masses = None if weights is None else send(weights, rows.device)[:, None]
    present, sums, squares = origin.new_zeros(3, width)
    for start in range(0, count, size):
        part = rows[start : start + size]
        tile = buffer[: len(part)].copy_(part).sub_(origin)
        mass = 1.0 if masses is None else masses[start : start + size]
        if gaps:
            absent = tile.isnan()
            present += (mass * ~absent).sum(0)
            tile.masked_fill_(absent, 0)
        weighted = tile if masses is None else tile * mass
        sums += weighted.sum(0)
        squares += tile.mul_(weighted).sum(0)
    return origin, present if gaps else weight, sums, squares


def _plain_sums(rows: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """Compiled, these keep up with a read from the page cache."""
    from kmeans_lit.kernels.cpu.simd import loadable
    from kmeans_lit.kernels.cpu.tally import add_column_sums

    sums, squares = origin.new_zeros(2, len(origin))
    add_column_sums(loadable(rows), origin.numpy(), sums.numpy(), squares.numpy())
    return sums, squares


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)

"""Column means and deviations, merged block by block."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.sparse import SparseRows

TILE_CELLS = 2**16  # in float64, a tile stays in cache


@dataclass(frozen=True)
class Moments:
    """Of each column's present values, weighted, in float64. A constant column has exactly its value as its mean."""

    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared differences from the mean

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor | None = None, gaps: bool = False) -> "Moments":
        """With `gaps`, NaN is a missing value. Without, any value that is not finite shows in `squares`."""
        if isinstance(rows, SparseRows):
            return cls._of_sparse(rows, np.ones(len(rows)) if weights is None else weights.numpy())
        values, width = (rows.float() if rows.dtype == torch.bfloat16 else rows).cpu().numpy(), rows.shape[1]
        zeros, tile_rows = np.zeros(width), max(64, TILE_CELLS // width)
        total, all_weights = cls(zeros, zeros, zeros), None if weights is None else weights.numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(values), tile_rows):
                # NumPy is quick only along a long run of memory.
                tile = values[start : start + tile_rows].astype(np.float64, order="F" if width < 32 else "C")
                masses = np.ones(len(tile)) if all_weights is None else all_weights[start : start + tile_rows]
                # Measured from a value of their own, the columns lose no digits to a large offset.
                weight, origin = np.full(width, masses.sum()), tile[masses.argmax()].copy()
                if gaps:
                    absent = np.isnan(tile)
                    weight, origin = np.einsum("i,ij->j", masses, ~absent), np.nan_to_num(np.fmax.reduce(tile))
                    np.copyto(tile, origin, where=absent)
                tile -= origin
                weighted = tile if all_weights is None else tile * masses[:, None]
                shift = _share(weighted.sum(0), weight)
                squares = np.einsum("ij,ij->j", weighted, tile) - weight * shift**2
                total += cls(weight, origin + shift, squares.clip(0))
        return total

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


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, 1)

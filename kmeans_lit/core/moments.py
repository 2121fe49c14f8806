"""Column means and deviations, merged block by block."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

TILE_CELLS = 2**16  # in float64, a tile stays in cache


@dataclass(frozen=True)
class Moments:
    """Of each column's present values, in float64. A constant column has exactly its value as its mean."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared differences from the mean

    @classmethod
    def of(cls, rows: Tensor, gaps: bool = False) -> "Moments":
        """With `gaps`, NaN is a missing value. Without, any value that is not finite shows in `squares`."""
        values, width = (rows.float() if rows.dtype == torch.bfloat16 else rows).cpu().numpy(), rows.shape[1]
        zeros, tile_rows = np.zeros(width), max(64, TILE_CELLS // width)
        total = cls(zeros, zeros, zeros)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(values), tile_rows):
                # NumPy is quick only along a long run of memory.
                tile = values[start : start + tile_rows].astype(np.float64, order="F" if width < 32 else "C")
                # Measured from a value of their own, the columns lose no digits to a large offset.
                count, origin = np.full(width, len(tile)), tile[0].copy()
                if gaps:
                    absent = np.isnan(tile)
                    count, origin = count - absent.sum(0), np.nan_to_num(np.fmax.reduce(tile))
                    np.copyto(tile, origin, where=absent)
                tile -= origin
                shift = tile.sum(0) / count.clip(1)
                total += cls(count, origin + shift, (np.einsum("ij,ij->j", tile, tile) - count * shift**2).clip(0))
        return total

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / count.clip(1)
        return Moments(count, self.mean + gap * share, self.squares + other.squares + self.count * share * gap * gap)

    def mean_and_deviation(self, rows: int) -> tuple[Tensor, Tensor]:
        """The deviation is the population's, over `rows` rows, of which the missing ones sit at the mean."""
        return torch.from_numpy(self.mean), torch.from_numpy(np.sqrt(self.squares / max(rows, 1)))

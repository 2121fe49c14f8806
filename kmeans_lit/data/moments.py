"""Column means and deviations, merged block by block."""

from dataclasses import dataclass

import torch
from torch import Tensor

TILE_CELLS = 2**17  # in float64, a tile stays in cache


@dataclass(frozen=True)
class Moments:
    """Of each column's present values, in float64. A constant column has exactly its value as its mean."""

    count: Tensor
    mean: Tensor
    squares: Tensor  # the sum of squared differences from the mean

    @classmethod
    def of(cls, rows: Tensor, gaps: bool = False) -> "Moments":
        """With `gaps`, NaN is a missing value. Without, any value that is not finite shows in `squares`."""
        zeros = torch.zeros(rows.shape[1], dtype=torch.float64)
        total = cls(zeros, zeros, zeros)
        for tile in rows.cpu().split(max(64, TILE_CELLS // rows.shape[1])) if len(rows) else ():
            count = torch.full_like(zeros, len(tile))
            # Measured from a value of their own, the columns lose no digits to a large offset.
            origin, tile = tile[0].double(), tile.to(torch.float64, copy=True)
            if gaps:
                present = ~tile.isnan()
                count, origin = present.sum(0).double(), tile.gather(0, present.byte().argmax(0)[None])[0].nan_to_num()
                tile = torch.where(present, tile, origin)
            tile -= origin
            ones = tile.new_ones(len(tile))
            shift = ones @ tile / count.clamp(min=1)
            total += cls(count, origin + shift, (ones @ tile.square_() - count * shift.square()).clamp(min=0))
        return total

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / count.clamp(min=1)
        return Moments(count, self.mean + gap * share, self.squares + other.squares + self.count * share * gap * gap)

    def deviation(self, rows: int) -> Tensor:
        """Return the population deviation over `rows` rows, of which the missing ones sit at the mean."""
        return (self.squares / max(rows, 1)).sqrt()

"""The one interface that every kernel has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A row of totals holds the D weighted sums of a cluster's rows, and then these three.
WEIGHT = -3  # the sum of the weights
ERROR = -2  # the weighted sum of squared distances to the center
UTILITY = -1  # what ERROR would grow by if the rows went to their second-nearest centers; 0 when K is 1
EXTRAS = 3
MOST_FORGOTTEN = 2  # times the weight that a cluster has just had. This keeps rarely visited clusters in place.
TINY = 1e-300


class Assignment(NamedTuple):
    labels: Tensor  # N, int32: the nearest center, and the first of several that tie
    distances: Tensor  # N, typed like the centers: squared, from differences, so that a row on its center has exactly 0
    totals: Tensor  # K x (D + EXTRAS), float64


class StepTotals(NamedTuple):
    """What a mini-batch step needs. Sums are weighted, and are 0 for a cluster with no rows. All may be overwritten."""

    labels: Tensor  # N, int32
    distances: Tensor  # N, as in an Assignment
    pulls: Tensor  # K x D, like the centers: the sum of row - center
    spreads: Tensor  # likewise, each times its length along the cluster's axis, which is Oja's rule
    extras: Tensor  # K x EXTRAS, float64


class Routes(NamedTuple):
    """Groups of centers. A row scores the anchors, and then only the members of its `probes` nearest groups."""

    anchors: Tensor  # G x D, like the centers
    members: Tensor  # G x S, int32, ascending and padded with -1. Each center is in one group, and no group is empty.
    probes: int


@dataclass(frozen=True)
class Subspace:
    """The centers' principal axes. A point is projected to its coordinates there, and the length of its *rest*.

    Projected points are never farther apart than the points themselves, and have far fewer columns.
    """

    origin: Tensor  # D
    basis: Tensor  # m x D, orthonormal
    alignment: float = 1.0  # the usual cosine between the rest of a row and that of its nearest center


class Assigner(ABC):
    """Finds the nearest of a set of centers. Whatever depends on the centers alone is prepared once, here.

    Args:
        centers: K x D, contiguous float32, or float64 for the torch kernel.
        routes: lets a kernel give a row the nearest of the centers that it is routed to, ranked to within rounding.
            UTILITY then counts the second nearest of those, and nothing for a row that met only one center.
        prices: K, like `centers`, of any sign. A center's price is added to its squared distances when centers are
            ranked. So labels and UTILITY depend on it, but it is no part of a distance or of ERROR.
        subspace: lets a step give a row the nearest of the few that look nearest there.
    """

    most_ranked = 0  # the largest n for which it has `nearest(rows, n)`
    splits_steps = False  # whether it has `step_totals` in two halves, `step_labels` and `step_sums`

    def __init__(
        self, centers: Tensor, routes: Routes | None = None, prices: Tensor | None = None,
        subspace: Subspace | None = None,
    ) -> None:  # fmt: skip
        self.centers, self.routes, self.subspace = centers, routes, subspace
        self.prices = centers.new_zeros(len(centers)) if prices is None else prices.contiguous()

    @classmethod
    def follows_routes(cls, k: int, width: int) -> bool:
        """Tell whether routes would be of any use to this kernel."""
        return True

    @classmethod
    def subspace_sizes(cls, scored: float, width: int) -> list[int]:
        """Return the numbers of axes, ascending, that would save time where a row meets `scored` centers."""
        return []

    @abstractmethod
    def assign(self, rows: Tensor, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        """Give each row to its nearest center, and total the rows of each cluster, without ever holding N x K.

        Args:
            rows: N x D, contiguous float32, float16 or bfloat16, or float64 if the centers are. N may be 0. A row
                that is not finite gets some valid label and a distance that is not finite.
            weights: N, float64; all 1 when None.
            tally: False gives the totals of no cluster, for a caller that needs only labels and distances.
        """

    @abstractmethod
    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        """Like `assign`, for a mini-batch step. Centers may be ranked only to within a small share of the distance.

        Args:
            axes: K x D, like the centers. Only their directions count, and an axis of zeros gives a spread of zeros.
        """

    @staticmethod
    def ema_update(
        centers: Tensor, pulls: Tensor, spreads: Tensor, extras: Tensor, counts: Tensor, axes: Tensor, averages: Tensor,
        rows: int, rate: float, averaging: float, cosine: bool,
    ) -> None:  # fmt: skip
        """Take a step of so many `rows` into the contiguous centers, counts, axes and averages, in place.

        The first three forget up to `rate` of their past. The averages go `averaging` of the way to the step's.
        """
        weights = extras[:, WEIGHT]
        kept = 1 - (MOST_FORGOTTEN * weights / counts.clamp(min=TINY)).clamp(max=rate)
        torch.addcmul(weights, kept, counts, out=counts)
        torch.addcmul(spreads, axes, kept[:, None].to(axes), out=axes)
        averages.lerp_(extras / rows, averaging)
        divisors = counts[:, None].to(pulls).clamp(min=torch.finfo(pulls.dtype).tiny)
        if cosine:
            centers.copy_(on_sphere(centers.addcdiv(pulls, divisors), centers))
            # All rows lie inward of their center, which is no direction to split along.
            axes.addcmul_(centers, (axes * centers).sum(1, keepdim=True), value=-1)
        else:
            centers.addcdiv_(pulls, divisors)

    def empty_totals(self, tally: bool) -> Tensor:
        """Return a buffer for the totals, not cleared."""
        k, width = self.centers.shape
        shape = k if tally else 0, width + EXTRAS
        if self.centers.is_cpu:  # NumPy asks for huge pages, which are several times quicker to touch first
            return torch.from_numpy(np.empty(shape))
        return torch.empty(shape, dtype=torch.float64, device=self.centers.device)


def on_sphere(points: Tensor, fallback: Tensor) -> Tensor:
    """Return the points' directions, or the row of `fallback` for one that is zero."""
    lengths = points.norm(dim=1, keepdim=True)
    found = (points / lengths).to(fallback)
    return torch.where(lengths.to(fallback.device) > 0, found, fallback, out=found)


def rounding_slack(width: int, dtype: torch.dtype = torch.float32) -> float:
    """Return the share of |row|^2 + |center|^2 within which products in `dtype` cannot rank two centers."""
    return 2 * torch.finfo(dtype).eps * (2 + width**0.5)

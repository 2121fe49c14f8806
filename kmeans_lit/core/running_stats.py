"""Running averages per cluster, and the update of the centers that they give."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import read, send, write
from kmeans_lit.core.scaler import directions
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.step import Measurement
from kmeans_lit.kernels.base import ERROR, EXTRAS, TINY, WEIGHT


@dataclass
class RunningStats:
    counts: Tensor  # K, float64: the weight of the rows that each center is the mean of
    axes: Tensor  # K x D: each cluster's longest axis, as long as the sum of those rows' squares along it
    averages: Tensor  # K x EXTRAS, float64: each cluster's weight, error and utility, per row of the input

    @classmethod
    def empty(cls, centers: Tensor, rng: np.random.Generator) -> "RunningStats":
        averages = centers.new_zeros(len(centers), EXTRAS, dtype=torch.float64)
        running = cls(averages[:, WEIGHT].clone(), torch.empty_like(centers), averages)
        running.renew_axes(torch.ones(len(centers), dtype=torch.bool), inertia=1, rng=rng)  # a step outweighs them
        return running

    def ema_update(self, state: TrainingState, found: Measurement, rate: float, averaging: float = 0) -> None:
        """Move the centers in place, to the means of a batch and of the past, of which a share is forgotten."""
        pulls, spreads = found.sums
        found.kernel.ema_update(
            state.centers, pulls, spreads, found.extras, self.counts, self.axes, self.averages,
            max(1, found.rows), rate, averaging, state.cosine,
        )  # fmt: skip
        state.forget_assigner()

    def on_host(self) -> "RunningStats":
        """Return the stats in one read, with each axis as one column that holds its length. A CPU copies nothing."""
        return type(self)(*read(self.counts, self.lengths()[:, None], self.averages))

    def take_from_host(self, stats: "RunningStats") -> None:
        write(self.counts, stats.counts)
        write(self.averages, stats.averages)

    def inherit(self, leavers: Tensor, heirs: Tensor, margins: Tensor) -> None:
        """An heir's utility was low only because the leaver was near. Now both their rows have the wider margin."""
        (weights, _, utilities), left = self.averages.T, self.averages[leavers[: len(heirs)], WEIGHT]
        utilities.scatter_reduce_(0, heirs, (left + weights[heirs]) * margins, "amax")
        weights.scatter_reduce_(0, heirs, left, "amax")  # not the sum, since other centers may take some of the rows

    def restart(self, clusters: Tensor, counts: Tensor, weights: Tensor, utilities: Tensor) -> None:
        """Give centers that were relocated a new past."""
        self.counts[clusters] = counts
        self.averages[clusters] = torch.stack([weights, torch.zeros_like(weights), utilities], 1)
        self.axes.index_fill_(0, clusters, 0)

    def rescale(self, factors: Tensor | float) -> None:
        """Let each center stand for so many times as many rows."""
        factors = torch.ones_like(self.counts) * factors
        self.counts, self.axes = self.counts * factors, self.axes * factors[:, None].to(self.axes)

    def mean_squares(self) -> Tensor:
        """Return each cluster's mean squared distance from its center."""
        return self.averages[:, ERROR] / self.averages[:, WEIGHT].clamp(min=TINY)

    def lengths(self) -> Tensor:
        """Return the length of each axis, in float64."""
        if self.axes.is_cuda and self.axes.dtype == torch.float32:  # whose squares float64 can hold
            return torch.linalg.vector_norm(self.axes, dim=1, dtype=torch.float64)
        return torch.linalg.vecdot(directions(self.axes), self.axes).double()

    def variances(self) -> Tensor:
        """Return each cluster's variance along its axis."""
        return (self.lengths() / self.counts).where(self.counts > 0, 0)

    def discounts(self) -> Tensor:
        """Return a price per center. The mean of few rows is noisy, and so looks farther from a row than it is.

        This is Hartigan's rule. The median bounds it, since a center that has come far still has the error of its way.
        """
        squares = self.mean_squares()
        divisors = torch.rsub(self.counts, -1, alpha=2)  # -(2 count + 1), in one launch
        return torch.div(squares.minimum(squares.median()), divisors, out=self.axes.new_empty(len(squares)))

    def renew_axes(self, marked: Tensor, inertia: float, rng: np.random.Generator) -> None:
        """Give the clusters `marked` on the host a random axis, too short to count. Steps cannot grow one from zero."""
        (k, width), device = self.axes.shape, self.axes.device
        if marked.any():
            axis = torch.from_numpy(rng.standard_normal(width) * 1e-9 * inertia / k / math.sqrt(width))
            self.axes[send(marked.nonzero()[:, 0], device)] = send(axis.to(self.axes.dtype), device)

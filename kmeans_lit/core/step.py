"""One process's share of a batch, and what all processes together measure on a batch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kmeans_lit.core.devices import send
from kmeans_lit.kernels.base import ERROR, WEIGHT, Assigner
from kmeans_lit.parallel.distributed import World


class Measurement(NamedTuple):
    """A batch against some centers. The labels and distances are of this process's rows, and the rest of all rows."""

    centers: Tensor
    labels: Tensor
    distances: Tensor  # squared
    extras: Tensor  # K x EXTRAS: each cluster's weight, error and utility
    sums: list[Tensor]  # whatever else was totalled
    rows: int
    outliers: int  # rows whose error is above the limit that was given
    weight: float
    inertia: float
    magnitude: float  # the weighted sum of the squared lengths of the rows' centers
    votes: list[float]


@dataclass(frozen=True)
class PointBatch:
    points: Tensor  # N x D
    weights: Tensor | None  # N, float64; all 1 when None
    kernel: type[Assigner]
    world: World
    votes: tuple[float, ...] = ()  # the caller's own numbers, which are summed with the totals to save a message

    def share(self) -> "PointBatch":
        """Return this process's part of points that all processes hold."""
        mine = self.world.share(len(self.points))
        return replace(self, points=self.points[mine], weights=None if self.weights is None else self.weights[mine])

    def errors(self, distances: Tensor) -> Tensor:
        return distances if self.weights is None else distances * self.weights

    def some(self, rows: int) -> "PointBatch":
        """Return at most so many of all processes' rows, evenly spaced."""
        spaced = slice(None, None, 1 + len(self.points) * self.world.size // rows)
        weights = None if self.weights is None else self.weights[spaced].contiguous()
        return replace(self, points=self.points[spaced].contiguous(), weights=weights)

    def weighted_rows(self) -> int:
        """Count the rows that have a weight, in all processes."""
        ones = torch.ones(len(self.points), device=self.points.device)
        return int(self.world.all_reduce(self.errors(ones).count_nonzero())[0])

    def step_totals(self, assigner: Assigner, axes: Tensor, error_limit: Tensor | None = None) -> Measurement:
        """Measure the batch for a mini-batch step. The `sums` are the pulls and the spreads of `StepTotals`."""
        found, centers = assigner.step_totals(self.points, self.weights, axes), assigner.centers
        sums = [found.pulls, found.spreads]
        return self.summed(centers, found.labels, found.distances, found.extras, sums, error_limit)

    def summed(
        self, centers: Tensor, labels: Tensor, distances: Tensor, extras: Tensor, sums: list[Tensor],
        error_limit: Tensor | None = None,
    ) -> Measurement:  # fmt: skip
        """Add up the processes' totals in one all-reduce, and read the few numbers that the host decides by."""
        outliers = (
            extras.new_zeros(()) if error_limit is None else (self.errors(distances) > error_limit).sum().double()
        )
        magnitude = extras[:, WEIGHT] @ centers.norm(dim=1).double().square()
        counts = send(torch.tensor([len(self.points), *self.votes], dtype=torch.float64), extras.device)
        sum_of = extras.sum(0)
        numbers = torch.cat([torch.stack([outliers, sum_of[WEIGHT], sum_of[ERROR], magnitude]), counts])
        numbers, extras, *totals = self.world.all_reduce(numbers, extras, *sums)
        totals = [total.to(own.dtype) for total, own in zip(totals, sums, strict=True)]
        above, weight, inertia, length, rows, *votes = numbers.tolist()
        return Measurement(
            centers, labels, distances, extras, totals, int(rows), int(above), weight, inertia, length, votes
        )

"""One process's share of a batch, and what all processes together measure on a batch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kmeans_lit.core.devices import send
from kmeans_lit.kernels.base import ERROR, EXTRAS, Assigner
from kmeans_lit.kernels.torch import TiledAssigner
from kmeans_lit.parallel.distributed import World


class Measurement(NamedTuple):
    """A batch against some centers. The labels and distances are of this process's rows, and the rest of all rows."""

    centers: Tensor
    labels: Tensor
    distances: Tensor  # squared
    extras: Tensor  # K x EXTRAS: each cluster's weight, error and utility
    sums: list[Tensor]  # whatever else was totalled
    kernel: type[Assigner]  # that is to update the centers with these totals
    rows: int
    weight: float
    inertia: float
    worst_error: float  # no cluster's is larger, and so no row's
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
        """Return at most so many of all processes' rows, evenly spaced. They are the same however they are shared."""
        counts = self.world.all_gather(len(self.points))
        stride = 1 + sum(counts) // rows
        spaced = slice(-sum(counts[: self.world.rank]) % stride, None, stride)
        weights = None if self.weights is None else self.weights[spaced].contiguous()
        return replace(self, points=self.points[spaced].contiguous(), weights=weights)

    def weighted_rows(self) -> int:
        """Count the rows that have a weight, in all processes."""
        ones = torch.ones(len(self.points), device=self.points.device)
        return int(self.world.all_reduce(self.errors(ones).count_nonzero())[0])

    def step_totals(self, assigner: Assigner, axes: Tensor) -> Measurement:
        """Measure the batch for a mini-batch step. The `sums` are the pulls and the spreads of `StepTotals`."""
        total = assigner.step_totals if self.world.size == 1 else assigner.partial_totals
        labels, distances, pulls, spreads, extras = total(self.points, self.weights, axes)
        found = self.summed(assigner.centers, labels, distances, extras, [pulls, spreads])
        return found._replace(sums=[part.to(axes.dtype) for part in found.sums])

    def summed(
        self, centers: Tensor, labels: Tensor, distances: Tensor, extras: Tensor, sums: list[Tensor]
    ) -> Measurement:
        """Add up the processes' totals in one all-reduce, and read the few numbers that the host decides by."""
        kernel, counts, shared = self.kernel, [len(self.points), *self.votes], None
        if self.world.size > 1:
            shared = send(torch.tensor(counts, dtype=torch.float64), extras.device)
            shared, extras, *sums = self.world.all_reduce(shared, extras, *sums)
            kernel = TiledAssigner  # all must round alike, though one with few rows may have another kernel
        # Results go straight to their places, since joining or casting them would take more launches.
        numbers, squares = extras.new_empty(2 * EXTRAS + 1), extras.new_empty(len(centers))
        lengths = centers.norm(dim=1)
        torch.sum(extras, 0, out=numbers[:EXTRAS])
        torch.mv(extras.T, torch.mul(lengths, lengths, out=squares), out=numbers[EXTRAS:-1])
        torch.amax(extras[:, ERROR], 0, out=numbers[-1])
        if shared is not None:
            numbers, counts = torch.cat([numbers, shared]), []
        weight, inertia, _, magnitude, _, _, worst, rows, *votes = numbers.tolist() + counts
        return Measurement(
            centers, labels, distances, extras, sums, kernel, int(rows), weight, inertia, worst, magnitude, votes
        )

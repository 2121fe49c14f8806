"""One process's share of a batch, and what all processes together measure on a batch."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kmeans_lit.core.devices import send
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT, Assigner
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
    none_empty: bool  # whether all clusters are known to have had rows before


@dataclass(frozen=True)
class PointBatch:
    points: Tensor  # N x D
    weights: Tensor | None  # N, float64; all 1 when None
    kernel: type[Assigner]
    world: World
    votes: tuple[float, ...] = ()  # the caller's own numbers, which are summed with the totals to save a message
    cosine: bool = False  # then all centers have length 1
    whole: "PointBatch | None" = None  # the points of all processes, if each holds those too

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
        return replace(self, points=self.points[spaced].contiguous(), weights=weights, whole=None)

    def weighted_rows(self) -> int:
        """Count the rows that have a weight, in all processes."""
        ones = torch.ones(len(self.points), device=self.points.device)
        return int(self.world.all_reduce(self.errors(ones).count_nonzero())[0])

    def step_totals(self, assigner: Assigner, axes: Tensor) -> Measurement:
        """Measure the batch for a mini-batch step. The `sums` are the pulls and the spreads of `StepTotals`."""
        if self.world.size == 1 or not assigner.splits_steps:
            totals = assigner.step_totals(self.points, self.weights, axes)
        else:
            kernel: Any = assigner
            labels, margins = kernel.step_labels(self.points)
            if self.whole is not None:
                return self.whole._summed_by_each(kernel, axes, labels, margins)
            totals = kernel.step_sums(self.points, self.weights, axes, labels, margins, rounded=False)
        labels, distances, pulls, spreads, extras = totals
        found = self.summed(assigner.centers, labels, distances, extras, [pulls, spreads])
        return found._replace(sums=[part.to(axes.dtype) for part in found.sums])

    def _summed_by_each(self, kernel: Any, axes: Tensor, own_labels: Tensor, own_margins: Tensor) -> Measurement:
        """Each process holds these points, and has labelled its share. They exchange labels in place of K x D sums."""
        mine, found = self.world.share(len(self.points)), torch.zeros(2, len(self.points), dtype=torch.float64)
        found[0, mine], found[1, mine] = own_labels, own_margins
        (labels, margins), votes = self.world.all_reduce(found, torch.tensor(self.votes))
        _, distances, *sums, extras = kernel.step_sums(self.points, self.weights, axes, labels.int(), margins.float())
        alone = replace(self, world=World(), votes=tuple(votes.tolist()))
        return alone.summed(kernel.centers, own_labels, distances[mine], extras, sums)

    def summed(
        self, centers: Tensor, labels: Tensor, distances: Tensor, extras: Tensor, sums: list[Tensor],
        past_weights: Tensor | None = None,
    ) -> Measurement:  # fmt: skip
        """Add up the processes' totals in one all-reduce, and read the few numbers that the host decides by."""
        kernel, counts, shared = self.kernel, [len(self.points), *self.votes], None
        if self.world.size > 1:
            shared = send(torch.tensor(counts, dtype=torch.float64), extras.device)
            shared, extras, *sums = self.world.all_reduce(shared, extras, *sums)
            kernel = TiledAssigner  # all must round alike, though one with few rows may have another kernel
        # Results go straight to their places, since joining or casting them would take more launches.
        numbers = extras.new_empty(EXTRAS + 3)
        sums_of_extras, (worst_error, least_weight, magnitude) = numbers[:EXTRAS], numbers[EXTRAS:]
        torch.sum(extras, 0, out=sums_of_extras)
        torch.amax(extras[:, ERROR], 0, out=worst_error)
        if past_weights is not None:
            torch.amin(past_weights, 0, out=least_weight)
        if not self.cosine:
            lengths, squares = centers.norm(dim=1), extras.new_empty(len(centers))
            torch.dot(extras[:, WEIGHT], torch.mul(lengths, lengths, out=squares), out=magnitude)
        read = numbers.tolist() + counts if shared is None else torch.cat([numbers, shared]).tolist()
        weight, inertia, _, worst, least, size, rows, *votes = read
        return Measurement(
            centers, labels, distances, extras, sums, kernel, int(rows), weight, inertia, worst_error=worst,
            magnitude=weight if self.cosine else size, votes=votes, none_empty=past_weights is not None and least > 0,
        )  # fmt: skip

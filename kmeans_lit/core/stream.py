"""Rows that come sorted or drift. Forgetting would lose those that never come again, so here nothing is forgotten."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kmeans_lit.core.lloyd import finish_with_lloyd
from kmeans_lit.core.relocation import split_clusters
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.scaler import directions
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import Method, TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.core.totals import mean_and_variance
from kmeans_lit.kernels.base import ERROR, TINY, WEIGHT

ALARM = 16  # a squared z-score, which a steady stream passes in fewer than one of 10,000 batches
LAG = 0.1  # the share of a batch's error that may come from centers lagging behind its rows, beyond chance
ROUNDS = 12  # of relocation in one step; each can double the centers that the new rows have
# In standard deviations along a cluster's axis. With two, drifting blobs end 11% higher; with six, 1% lower.
STAND_INS = tuple(place / 5**0.5 for place in (-3, -1, 1, 3))
REGROUPING_STEPS = 8  # centers that follow drifting rows never settle


@dataclass
class DriftTest:
    """Tests each batch against those before it. A false alarm costs little: the fit only stops forgetting."""

    mean: Tensor  # D
    variance: float = 0.0  # the mean squared distance from that
    weight: float = 0.0

    def add(self, found: Measurement) -> tuple[float, float]:
        """Take in a batch. Return the squared shift of its mean, and how much farther it lies from the old mean."""
        if not (weight := found.weight):
            return 0.0, 0.0
        mean, variance = mean_and_variance(found.centers, found.sums[0], found.extras)
        shift, share = float((mean - self.mean).square().sum()), weight / (weight + self.weight)
        growth = variance + shift - self.variance
        self.variance += share * (growth - share * shift)
        self.mean, self.weight = self.mean.lerp(mean.to(self.mean), share), self.weight + weight
        return shift, growth

    def rejects(self, found: Measurement, counts: Tensor, state: TrainingState) -> bool:
        """Take in a batch, and tell whether it is unlike the rows before. The centers are means of so many `counts`."""
        old_weight, variance = self.weight, self.variance
        shift, growth = self.add(found)
        if not (weight := found.weight):
            return False
        evidence = old_weight / self.weight * found.rows  # the rest of a difference is the old rows' own noise
        mean_moved = evidence * shift > ALARM * variance
        # The squares of a Gaussian column have a variance of 2 sigma^4. Few columns get room for heavier tails.
        tails = 2 + 6 / len(self.mean)
        spread_changed = math.sqrt(evidence) * abs(growth) > math.sqrt(ALARM * tails) * variance
        if mean_moved or spread_changed:
            return True
        # Clusters may be far smaller than the whole, so look inside them too.
        pulls, weights = found.sums[0].double(), found.extras[:, WEIGHT].clamp(min=TINY)
        if state.cosine:  # all rows lie inward of their center, which is no drift
            pulls = pulls - found.centers * (pulls * found.centers).sum(1, keepdim=True)
        all_pulled_one_way = evidence * pulls.sum(0).square().sum() > ALARM * weight * found.inertia
        if state.balance is not None:  # its prices and relocations keep single centers off their rows
            return bool(all_pulled_one_way)
        by_chance = found.extras[:, ERROR] @ (weight / found.rows * (1 / weights + 1 / counts)).clamp(max=1)
        each_pulled_far = (pulls.square().sum(1) / weights).sum() > by_chance + LAG * found.inertia
        return bool(all_pulled_one_way | each_pulled_far)


@dataclass
class Stream(Method):
    """Clusters each batch together with a summary of all before it, which is a few stand-ins for each cluster.

    So new rows get centers at the cost of those that earlier rows need least. Any further passes are whole ones.
    """

    running: RunningStats  # its counts are the weights of all rows so far
    rows_drift = True

    @classmethod
    def after(cls, running: RunningStats, rows: int) -> "Stream":
        """Go on from mini-batches, which have had so many `rows`."""
        running.rescale(rows * running.averages[:, WEIGHT] / running.counts.clamp(min=1e-9))
        return cls(running)

    def measure(self, state: TrainingState, batch: PointBatch) -> Measurement:
        return batch.step_totals(batch.kernel(state.centers, state.routes), self.running.axes)

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        if state.steps % REGROUPING_STEPS == 0:
            state.regroup(batch)
        if not state.max_relocations:
            return self.running.ema_update(state, found, 0)
        both = self._with_summary(state, batch)
        for rounds_left in reversed(range(ROUNDS)):
            self._recluster(state, both)
            self._recluster(state, both)  # which measures the clusters about their means
            if not (rounds_left and split_clusters(state, self.running, self.running.on_host())):
                break

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        finish_with_lloyd(state)

    def _with_summary(self, state: TrainingState, batch: PointBatch) -> PointBatch:
        """The stand-ins lie along their cluster's axis, and have its mean, and its variance there."""
        share = batch.world.share(len(state.centers))
        offsets = directions(self.running.axes[share]) * self.running.variances()[share, None].sqrt().to(state.centers)
        centers, masses = state.centers[share], self.running.counts[share] / len(STAND_INS)
        weights = masses.new_ones(len(batch.points)) if batch.weights is None else batch.weights
        points = torch.cat([*(centers + place * offsets for place in STAND_INS), batch.points.to(centers)])
        return replace(batch, points=points, weights=torch.cat([masses.repeat(len(STAND_INS)), weights]))

    def _recluster(self, state: TrainingState, both: PointBatch) -> None:
        """One of Lloyd's iterations, and one of the power method for each axis."""
        found = self.measure(state, both)
        self.running.rescale(0)
        self.running.ema_update(state, found, 0, averaging=1)
        state.inertia = found.inertia

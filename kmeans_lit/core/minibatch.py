"""The default method: every batch moves the centers, and every few batches some are relocated."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kmeans_lit.core.farthest import FAR_ROWS, farthest_rows, merge_farthest
from kmeans_lit.core.lloyd import finish_with_lloyd
from kmeans_lit.core.relocation import adopt_far_rows, split_clusters
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.schedule import Budget, Schedule
from kmeans_lit.core.state import Method, Purpose, TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.core.stream import DriftTest, Stream
from kmeans_lit.core.subspace import choose_subspace
from kmeans_lit.kernels.base import ERROR, UTILITY, Subspace

LEAST_OUTLIER_ROWS = 256  # an outlier has at least the error of so many typical rows
OUTLIER_ROUNDS = 8  # in one step


@dataclass
class MiniBatch(Method):
    running: RunningStats
    schedule: Schedule
    drift: DriftTest | None  # unless the batches are known to be fair draws
    subspace: Subspace | None = None

    @classmethod
    def starting(cls, state: TrainingState, schedule: Schedule, shuffled: bool) -> Self:
        drift = None if shuffled else DriftTest(torch.zeros_like(state.centers[0]))
        return cls(RunningStats.empty(state.centers, state.rng(Purpose.AXES)), schedule, drift)

    def prices(self) -> Tensor:
        """Return what a step adds to each center's squared distances when it ranks them."""
        return self.running.discounts()

    def measure(self, state: TrainingState, batch: PointBatch) -> Measurement:
        assigner = batch.kernel(state.centers, state.routes, self.prices(), self.subspace)
        return batch.step_totals(assigner, self.running.axes)

    def warm_up(self, state: TrainingState, sample: PointBatch, found: Measurement) -> None:
        """The sample is the first step, and leaves the centers as heavy as one window of rows."""
        self.running.averages = found.extras / found.rows  # which the search for outliers goes by
        found = self._give_outliers_centers(state, sample, found)
        if self.drift is not None:
            self.drift.add(found)
        state.centers = state.centers.clone()  # steps move them in place, and the first may be the user's own
        self.running.ema_update(state, found, 1, averaging=1)
        self.running.rescale(min(1, self.schedule.window / found.rows))

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        schedule = self.schedule
        if self.drift is not None and self.drift.rejects(found, self.running.counts, state):
            self.stop_forgetting(state)
            return state.method.update(state, batch, found, budget)
        schedule.advance(found.rows, budget)
        progress = schedule.progress(state.steps, schedule.passes_to_come(state.passes, state.tol, budget), budget)
        if _regrouping_is_due(state):
            state.regroup(batch, may_probe_fewer=state.passes < 2)
            if self.subspace is not None and state.passes < 2:
                self.subspace = choose_subspace(state.centers, state.routes, batch, self.subspace)
        # The host knows only the mean cluster's error. Half of that spares most steps a look at the median's.
        first = found
        if found.worst_error > state.inertia / schedule.pass_rows * self._outlier_rows() / schedule.k / 2:
            found = self._give_outliers_centers(state, batch, found)
        # A center that outliers pull far has errors from before its way, which are no guide to a split.
        relocates = schedule.take_relocation_turn(progress, can_wait=found is not first)
        self.learn(state, found, schedule.rate(found.rows, progress), relocates)

    def stop_forgetting(self, state: TrainingState) -> None:
        state.method = Stream.after(self.running, max(self.schedule.sampled, self.schedule.rows))

    def learn(self, state: TrainingState, found: Measurement, rate: float, relocates: bool) -> None:
        """Move the centers, and perhaps relocate some."""
        self.running.ema_update(state, found, rate, averaging=1 - math.exp(-found.rows / self.schedule.memory))
        if relocates:
            on_host = self.running.on_host()
            state.inertia = float(on_host.averages[:, ERROR].sum()) * self.schedule.pass_rows
            if state.max_relocations:
                split_clusters(state, self.running, on_host)

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        self.schedule.pass_steps = state.steps
        # The test is dear at large K. It lasts a second pass if most rows were held for the sample, which mixed them.
        if not budget.pass_is_stretch and self.schedule.rows >= 2 * self.schedule.sampled:
            self.drift = None
        # A fit that its limit ends here stays with mini-batches, in case that limit is raised.
        if budget.passes_left and not self.schedule.passes_to_come(state.passes, state.tol, budget):
            finish_with_lloyd(state)

    def _outlier_rows(self) -> float:
        """An outlier has at least the error that a typical cluster gathers while so many rows go by."""
        return max(self.schedule.pass_rows, LEAST_OUTLIER_ROWS * self.schedule.k)

    def _outlier_costs(self, state: TrainingState) -> Tensor:
        """Return the error that a row must exceed to take each center. A utility fades between a rare row's visits."""
        errors, utilities = self.running.averages[:, ERROR], self.running.averages[:, UTILITY]
        typical = errors.where(errors > 0, torch.nan).nanmedian().nan_to_num()
        return (2 * self.schedule.pass_rows * utilities).maximum(typical * self._outlier_rows())

    def _give_outliers_centers(self, state: TrainingState, batch: PointBatch, found: Measurement) -> Measurement:
        """Move centers onto outliers, and measure again. One would drag its center away, and may not come again."""
        for _ in range(OUTLIER_ROUNDS if state.max_relocations else 0):
            errors = batch.errors(found.distances)
            costs = self._outlier_costs(state).maximum(found.extras[:, UTILITY])  # what this batch alone would lose
            if not batch.world.all_reduce((errors > costs.min()).sum())[0]:
                break
            far = farthest_rows(batch, found.labels, found.distances, errors, FAR_ROWS)
            far = merge_farthest(batch.world.all_reduce(far)[0], by_error=True)
            moved, _, gains, heirs, margins = adopt_far_rows(state, far, costs)
            if not len(moved):
                break
            self.running.inherit(moved, heirs, margins)
            nothing = torch.zeros_like(gains)
            self.running.restart(moved, nothing, nothing, gains / self.schedule.pass_rows)
            found = self.measure(state, batch)
            state.inertia = min(state.inertia, found.inertia * max(1, self.schedule.pass_rows / found.rows))
        return found


def _regrouping_is_due(state: TrainingState) -> bool:
    """Centers move most in the first pass. After that, once a pass is enough."""
    return state.steps == 1 if state.passes else state.steps in (8, 64, 512)

"""Lloyd's algorithm: total a whole pass against fixed centers, and then move each to the mean of its rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kmeans_lit.core.farthest import FAR_ROWS, LABEL, farthest_rows, merge_farthest, move_to_clusters, off_center
from kmeans_lit.core.relocation import adopt_far_rows
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import Method, TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.core.totals import mean_and_variance, means, squared_shifts
from kmeans_lit.kernels.base import EXTRAS, UTILITY, WEIGHT


@dataclass
class Lloyd(Method):
    """Whole passes until one gains less than `tol`. They end every default fit."""

    totals: Tensor | None = None  # K x (D + EXTRAS), of this pass so far
    farthest: Tensor | None = None  # likewise: the rows that empty clusters would get
    far_rows: int = FAR_ROWS  # to keep of those
    last_inertia: float = math.inf  # that the pass before met
    none_empty: bool = False  # once that is known in this pass. It only saves work, and is not stored.

    def measure(self, state: TrainingState, batch: PointBatch) -> Measurement:
        centers = self._measured_centers(state)
        labels, distances, totals = state.assigner(batch.kernel, centers).assign(batch.points, batch.weights)
        ranks = distances if self._needs_far_rows(state, totals) else distances[:0]
        far = farthest_rows(batch, labels, distances, ranks, min(self.far_rows, len(centers)))
        past_weights = None if self.totals is None else self.totals[:, WEIGHT]
        return batch.summed(centers, labels, distances, totals[:, -EXTRAS:], [totals, far], past_weights)

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        (totals, far), self.none_empty = found.sums, found.none_empty
        self.totals = totals if self.totals is None else totals.add_(self.totals)
        self.farthest = merge_farthest(far if self.farthest is None else torch.cat([self.farthest[None], far]))

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        assert self.totals is not None and self.farthest is not None
        totals, far, before = self.totals, off_center(self.farthest), self._measured_centers(state)
        empty = (totals[:, WEIGHT] == 0).nonzero()[:, 0]
        self.totals, self.farthest, self.far_rows = None, None, max(FAR_ROWS, len(empty))
        if len(empty) and not len(far):
            return state.tell_rows_apart(len(empty))
        moved, far = self._rows_for_new_clusters(state, totals, far, empty)
        inertia, last_inertia = state.pass_inertia, self.last_inertia
        move_to_clusters(totals, far, moved)
        if state.router is not None:
            state.router = state.router.after_moving(moved, far[:, LABEL].long())
        state.centers = means(totals, before, state.cosine)
        shifts = squared_shifts(before, state.centers)
        gain = float(totals[:, WEIGHT] @ shifts)
        self.last_inertia, state.inertia = inertia, inertia if len(moved) else max(0, inertia - gain)
        if not len(moved):
            state.stopped = self._reason_to_stop(state, float(shifts.sum()), gain, last_inertia - inertia)
        elif not self._gains_enough(state, last_inertia - inertia):
            state.stopped = "a pass gains less than tol"

    def drop_pass(self, state: TrainingState) -> None:
        self.totals, self.farthest = None, None

    def _measured_centers(self, state: TrainingState) -> Tensor:
        return state.centers

    def _needs_far_rows(self, state: TrainingState, totals: Tensor) -> bool:
        """Only while some cluster has no row. On a GPU, the host learns that late, with the figures of a step."""
        if self.none_empty and self.totals is not None:
            return False
        met = totals[:, WEIGHT] if self.totals is None else totals[:, WEIGHT] + self.totals[:, WEIGHT]
        return not (met.is_cpu and met.all())

    def _rows_for_new_clusters(
        self, state: TrainingState, totals: Tensor, far: Tensor, empty: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the clusters that start again from one far row each, and those rows."""
        return empty[: len(far)], far[: len(empty)]

    def _gains_enough(self, state: TrainingState, progress: float) -> bool:
        """A pass lowers the inertia by a fixed share, or is the last. So the fit must end."""
        return progress > state.tol * state.pass_inertia / 4

    def _reason_to_stop(self, state: TrainingState, shift: float, gain: float, progress: float) -> str | None:
        # The same assignments give the same sums, so centers that stand still tell what N labels would.
        if not shift:
            return "assignments unchanged"
        # The next pass would gain about as much again: half by reassigning the rows, and half by moving the centers.
        if gain <= state.tol * state.pass_inertia or not self._gains_enough(state, progress):
            return "a pass gains less than tol"
        return None


def finish_with_lloyd(state: TrainingState) -> None:
    """Hand a fit on to whole passes. A balanced one ends instead, since they would undo its balance."""
    if state.balance is None:
        state.method, state.shuffled = Lloyd(), False
    else:
        state.stopped = "the planned passes are done"


@dataclass
class Textbook(Lloyd):
    """`algorithm=lloyd`, with scikit-learn's `tol`. Its first passes may relocate, for far rows that seeding missed."""

    width: int = 1
    variance: float = 0.0  # of the rows, per column, which makes `tol` free of their units

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        if not state.passes and (totals := self.totals) is not None:
            pulls = totals[:, :-EXTRAS] - totals[:, WEIGHT, None] * state.centers
            self.variance = mean_and_variance(state.centers, pulls, totals)[1] / self.width
        super().end_pass(state, budget)

    def _needs_far_rows(self, state: TrainingState, totals: Tensor) -> bool:
        return state.max_relocations > 0 or super()._needs_far_rows(state, totals)

    def _rows_for_new_clusters(
        self, state: TrainingState, totals: Tensor, far: Tensor, empty: Tensor
    ) -> tuple[Tensor, Tensor]:
        if len(empty) or not (state.max_relocations and len(far)):
            return super()._rows_for_new_clusters(state, totals, far, empty)
        shares = 1 - far[:, WEIGHT] / totals[far[:, LABEL].long(), WEIGHT]  # its own center would follow a row anyway
        moved, places, *_ = adopt_far_rows(state, far, totals[:, UTILITY], shares)
        # Fewer each time, so that relocating must end.
        state.max_relocations = state.max_relocations - 1 if len(moved) else 0
        return moved, far[places]

    def _gains_enough(self, state: TrainingState, progress: float) -> bool:
        """With none at all, rounding has led in a circle."""
        return progress != 0

    def _reason_to_stop(self, state: TrainingState, shift: float, gain: float, progress: float) -> str | None:
        if shift <= state.tol * self.variance:
            return "centers moved less than tol" if shift else "assignments unchanged"
        return None if self._gains_enough(state, progress) else "a pass gains less than tol"


@dataclass
class Refit(Lloyd):
    """The first pass from given centers. Wherever it is cut short, each center is the mean of its rows so far."""

    given: Tensor | None = None  # that rows are measured against. None measures against the running means.

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        super().update(state, batch, found, budget)
        assert self.totals is not None
        state.centers = means(self.totals, found.centers, state.cosine)
        if not budget.pass_ends:
            self.given, state.inertia = None, max(state.inertia, state.pass_inertia)
            if state.steps.bit_count() == 1:  # running means move ever less, so at the powers of two
                state.regroup(batch)

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        super().end_pass(state, budget)
        if self.given is None:  # the centers stood still only because they were the means already
            state.stopped = None
        state.method = Lloyd(far_rows=self.far_rows, last_inertia=self.last_inertia)

    def drop_pass(self, state: TrainingState) -> None:
        super().drop_pass(state)
        state.centers = self._measured_centers(state)

    def _measured_centers(self, state: TrainingState) -> Tensor:
        return state.centers if self.given is None else self.given

"""Clusters of even size. Relocation takes centers to the crowded ones, and prices move the borders between the rest."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.schedule import Budget, Schedule
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.step import Measurement
from kmeans_lit.kernels.base import ERROR, TINY, WEIGHT

LEAST_STEPS = 96  # prices and relocations need steps, however few the rows
MARGIN_STEP = 0.5  # of the mean gap to a row's second center. A longer step of a price makes the rows swing.
MOST_EXCESS = 2  # in mean cluster sizes. A larger excess raises a price no faster.


class BalancedSchedule(Schedule):
    def passes_to_come(self, passes_done: int, tol: float, budget: Budget) -> float:
        """All passes take mini-batch steps, since Lloyd's algorithm would undo the balance."""
        planned = max(self.planned_passes(tol), LEAST_STEPS / self.pass_steps)
        return max(0, min(math.ceil(planned) - passes_done - 1, budget.passes_left))


@dataclass
class Balanced(MiniBatch):
    """Mini-batch steps in which a cluster with too many rows grows dearer, and one with too few cheaper."""

    size_prices: Tensor = None  # type: ignore[assignment]  # K, float64. They start at 0.

    def __post_init__(self) -> None:
        if self.size_prices is None:
            self.size_prices = torch.zeros_like(self.running.counts)

    def prices(self) -> Tensor:
        return super().prices().add_(self.size_prices)

    def learn(self, state: TrainingState, found: Measurement, rate: float, relocates: bool) -> None:
        super().learn(state, found, rate, relocates)
        balance = state.balance
        assert balance is not None
        weights, errors, utilities = self.running.averages.T
        steps = rate * (balance.price_step * errors).minimum(MARGIN_STEP * utilities) / weights.clamp(min=TINY)
        shares = found.extras[:, WEIGHT] * len(weights) / max(TINY, found.weight)
        # A proximal step on the dual of the size constraints: a share between `least` and `most` needs no price.
        wanted = (shares + self.size_prices / steps.clamp(min=TINY)).clamp(balance.least, balance.most)
        prices = (1 - balance.fading * rate) * self.size_prices + steps * (shares - wanted).clamp(max=MOST_EXCESS)
        self.size_prices = prices.where(errors > 0, 0)  # a center that was just relocated has no error yet

    def _outlier_costs(self, state: TrainingState) -> Tensor:
        """A center for an outlier also costs imbalance: its cluster is all but empty, and another one doubles."""
        assert state.balance is not None
        cluster_error = self.running.averages[:, ERROR].mean() * self.schedule.pass_rows
        return super()._outlier_costs(state) + 2 * state.balance.weight * cluster_error

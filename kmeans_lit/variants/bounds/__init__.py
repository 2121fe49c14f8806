"""Bounds on the clusters' sizes. A min-cost flow on a sample sets a price per center, by which the stream is labelled.

`flow` poses it and `transport` solves it. `start` finds centers that suit the bounds, `fitter` refines them on all the
rows, and `labels` moves the last few rows by count. Those need Numba, so the state that a checkpoint holds is here.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import Method, TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.kernels.base import EXTRAS, Assigner
from kmeans_lit.kernels.torch import add_by_slot

# Copies of a row that are split between clusters tie at their prices. Prices that fall a little short send them all to
# the nearest of those centers, so that they do not mix with other rows.
PRICE_SHARE = 0.995


@dataclass
class Bounded(Method):
    """Whole passes in which a price is added to each center's squared distances. `BoundedFitter` concludes them."""

    prices: Tensor  # K, float64
    sample_labels: Tensor  # where the last flow put each row of the sample
    totals: Tensor | None = None  # K x (D + EXTRAS), of this pass so far
    sizes: Tensor | None = None  # K: likewise, the rows, whatever their weights
    last_inertia: float = math.inf
    labels_by_nearest = False

    def assigner(self, kernel: type[Assigner], centers: Tensor) -> Assigner:
        prices = PRICE_SHARE * (self.prices - self.prices.min())
        return kernel(centers, prices=prices.to(centers))

    def measure(self, state: TrainingState, batch: PointBatch) -> Measurement:
        assigner = self.assigner(batch.kernel, state.centers)
        labels, distances, totals = assigner.assign(batch.points, batch.weights)
        add_by_slot(sizes := torch.zeros_like(self.prices), labels, self.prices.new_ones(len(labels)))
        return batch.summed(state.centers, labels, distances, totals[:, -EXTRAS:], [totals, sizes])

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        totals, sizes = found.sums
        self.totals = totals if self.totals is None else self.totals + totals
        self.sizes = sizes if self.sizes is None else self.sizes + sizes

    def drop_pass(self, state: TrainingState) -> None:
        self.totals, self.sizes = None, None

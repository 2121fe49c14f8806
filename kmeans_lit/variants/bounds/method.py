"""The state of a fit within bounds, and its passes. It is apart from the flows, so that a checkpoint loads no Numba."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import Method, TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.kernels.base import EXTRAS, Assigner
from kmeans_lit.kernels.torch import add_by_slot

PRICE_SHARE = (
    0.995  # copies of a row tie at their prices. This sends them to the nearest center, apart from other rows.
)


@dataclass
class Bounded(Method):
    """Whole passes in which a price is added to each center's squared distances."""

    prices: Tensor  # K, float64
    sample_labels: Tensor  # where the last flow put each row of the sample
    totals: Tensor | None = None  # K x (D + EXTRAS), of this pass so far
    sizes: Tensor | None = None  # K: likewise, the rows, whatever their weights
    last_inertia: float = math.inf
    labels_by_nearest = False

    def assigner(self, kernel: type[Assigner], centers: Tensor) -> Assigner:
        return kernel(centers, prices=(PRICE_SHARE * (self.prices - self.prices.min())).to(centers))

    def measure(self, state: TrainingState, batch: PointBatch) -> Measurement:
        labels, distances, totals = self.assigner(batch.kernel, state.centers).assign(batch.points, batch.weights)
        add_by_slot(sizes := torch.zeros_like(self.prices), labels, self.prices.new_ones(len(labels)))
        return batch.summed(state.centers, labels, distances, totals[:, -EXTRAS:], [totals, sizes])

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        totals, sizes = found.sums
        self.totals = totals if self.totals is None else self.totals + totals
        self.sizes = sizes if self.sizes is None else self.sizes + sizes

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        """`BoundedFitter` has moved the centers by then, since that takes its sample."""
        self.drop_pass(state)

    def drop_pass(self, state: TrainingState) -> None:
        self.totals, self.sizes = None, None

"""The method for one column that the sample does not hold: a pass keeps its values, and ends at their optimum."""

from dataclasses import dataclass, field

import numpy as np
import torch

from kmeans_lit.core.devices import read, send
from kmeans_lit.core.init.borders import bin_borders, in_order, means_between, optimal_centers
from kmeans_lit.core.lloyd import Lloyd
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import Method, TrainingState
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.kernels.base import EXTRAS

MOST_KEPT = 2**21  # values. More are merged into bins, an eighth as many.
LEAST_KEPT = 4096  # per cluster. The inertia that bins cost falls as the square of their number.
SURPRISE = 1.5  # times the expected inertia. A pass that meets more solves its values so far, as it may be cut short.


def solved_centers(values: torch.Tensor, weights: torch.Tensor, k: int) -> torch.Tensor:
    """Return the P x K x 1 optimal centers of P x N values, in float64 and on their device."""
    own, masses = read(values.double(), weights)
    return send(torch.from_numpy(optimal_centers(own.numpy(), masses.numpy(), k)), values.device)[..., None]


@dataclass
class Column(Method):
    parts: list[torch.Tensor] = field(default_factory=list)  # each 2 x N, on the host: values and their weights
    count: int = 0  # of those values

    def measure(self, state: TrainingState, batch: PointBatch) -> Measurement:
        labels, distances, totals = state.assigner(batch.kernel, state.centers).assign(batch.points, batch.weights)
        return batch.summed(state.centers, labels, distances, totals[:, -EXTRAS:], [])

    def update(self, state: TrainingState, batch: PointBatch, found: Measurement, budget: Budget) -> None:
        values = batch.points[:, 0].double()
        mine = read(torch.stack([values, batch.errors(torch.ones_like(values))]))[0]
        self.parts, self.count = self.parts + batch.world.all_gather(mine), self.count + found.rows
        if self.count > (most := max(MOST_KEPT, LEAST_KEPT * len(state.centers))):
            bins = binned(self._kept(), most // 8)
            self.parts, self.count = [bins[:, 0]], bins.shape[2]
        # Rows that can be shuffled gave a fair sample, which tells more of all rows than the first so many do.
        if not state.shuffled and state.pass_inertia > SURPRISE * state.inertia:
            self._solve(state)
            (values, weights), centers = self._kept()[:, 0], state.centers[:, 0].cpu().double()
            nearest = centers[torch.bucketize(values, (centers[1:] + centers[:-1]) / 2)]
            state.inertia = state.pass_inertia = float(weights @ (values - nearest).square())

    def end_pass(self, state: TrainingState, budget: Budget) -> None:
        self._solve(state)
        state.method, state.shuffled = Lloyd(), False

    def drop_pass(self, state: TrainingState) -> None:
        self.parts, self.count = [], 0

    def _solve(self, state: TrainingState) -> None:
        values, weights = self._kept()
        centers = solved_centers(values, weights, len(state.centers))[0]
        state.centers = send(centers.to(state.centers.dtype), state.centers.device)

    def _kept(self) -> torch.Tensor:
        """Return the values and the weights, each as one problem: 2 x 1 x N."""
        return torch.cat(self.parts, 1)[:, None]


def binned(kept: torch.Tensor, count: int) -> torch.Tensor:
    """Merge 2 x 1 x N values and weights into about `count` bins, on the host."""
    values, weights = in_order(*read(kept)[0].numpy())
    return torch.from_numpy(np.stack(means_between(values, weights, bin_borders(values, weights, count))))

"""Any kernel, with a price per center."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, Assigner, Assignment, StepTotals
from kmeans_lit.kernels.torch import add_by_slot

ROWS = UTILITY  # in whose place priced totals count the rows, whatever their weights
DISCOUNT = 0.995  # copies of a row tie at their prices. This sends them to the nearest center, apart from other rows.


class PricedAssigner(Assigner):
    """Adds a center's price to its squared distances, by lifting it into one more dimension, in which rows are at 0."""

    def __init__(self, kernel: type[Assigner], centers: Tensor, prices: Tensor) -> None:
        super().__init__(centers)
        heights = (DISCOUNT * (prices - prices.min())).sqrt().to(centers)
        self._lifted, self._prices = kernel(torch.column_stack([centers, heights])), heights.square()

    def assign(
        self, rows: Tensor, weights: Tensor | None = None, tally: bool = True, out: Tensor | None = None
    ) -> Assignment:
        """Distances keep the price in them, and the totals' ERROR does not."""
        labels, distances, totals = self._lifted.assign(pad(rows, (0, 1)), weights, tally)
        totals = torch.cat([totals[..., : -EXTRAS - 1], totals[..., -EXTRAS:]], -1)
        if tally:
            totals[:, 0, ERROR] -= totals[:, 0, WEIGHT] * self._prices.to(totals)
            add_by_slot(counts := totals.new_zeros(len(totals)), labels.to(totals.device), totals.new_ones(len(rows)))
            totals[:, 0, ROWS] = counts
        return Assignment(labels, distances, totals)

    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        raise NotImplementedError

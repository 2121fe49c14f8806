"""The rows farthest from their centers, which is where empty clusters go, and where outliers show.

Each is a float64 row of D values and then its weight, its label and its squared distance.
"""

import torch
from torch import Tensor

from kmeans_lit.core.step import PointBatch
from kmeans_lit.errors import TooFewDistinct
from kmeans_lit.kernels.base import EXTRAS, WEIGHT
from kmeans_lit.kernels.sparse import row_keys
from kmeans_lit.kernels.torch import add_by_slot

FAR_ROWS, MOST_FAR_ROWS = 64, 1024  # that are kept at once: usually, and for many empty clusters
MOST_CELLS = 2**22  # of very wide rows, fewer are
LABEL, DISTANCE = -2, -1
COSINE_ROUNDING = {torch.float32: 1e-12, torch.float64: 1e-28}  # unit vectors this close are one direction


def farthest_rows(batch: PointBatch, labels: Tensor, distances: Tensor, ranks: Tensor, count: int) -> Tensor:
    """Return up to `count` rows with the highest `ranks`, in this process's slot among zeros for all the others."""
    width = batch.points.shape[1] + EXTRAS
    count = min(count, MOST_FAR_ROWS, 1 + MOST_CELLS // width)
    slots = distances.new_zeros(batch.world.size, count, width, dtype=torch.float64)
    if not len(ranks):
        return slots
    weights = torch.ones_like(ranks) if batch.weights is None else batch.weights
    rows = (ranks * (weights > 0)).topk(min(count, len(ranks))).indices.sort().values  # ties go by position
    mine = slots[batch.world.rank, : len(rows)]
    mine[:, :-EXTRAS], mine[:, WEIGHT] = batch.points[rows], weights[rows]
    mine[:, LABEL], mine[:, DISTANCE] = labels[rows], distances[rows] * (weights[rows] > 0)
    return slots


def merge_farthest(slots: Tensor, by_error: bool = False) -> Tensor:
    """Return as many of the farthest rows as one of these `slots` holds, from the top."""
    rows = slots.flatten(0, 1)
    ranks = rows[:, DISTANCE] * rows[:, WEIGHT] if by_error else rows[:, DISTANCE]
    return rows[ranks.argsort(descending=True, stable=True)[: slots.shape[1]]]


def off_center(farthest: Tensor) -> Tensor:
    """Return the rows that lie more than rounding away from their centers, and of copies only the first."""
    rows = farthest.cpu()
    rows = rows[rows[:, DISTANCE] > COSINE_ROUNDING[torch.float64] * rows[:, :-EXTRAS].square().sum(1)]
    return rows[without_copies(rows[:, :-EXTRAS])].to(farthest.device)


def without_copies(rows: Tensor) -> Tensor:
    """Return the positions of the first of each set of equal rows, ascending."""
    backwards = range(len(rows))[::-1]
    firsts = dict(zip(row_keys(rows, backwards), backwards, strict=True))
    return torch.tensor(sorted(firsts.values()), dtype=torch.long)


def move_to_clusters(totals: Tensor, farthest: Tensor, clusters: Tensor) -> None:
    """In K x (D + EXTRAS) `totals`, make each far row the only one of its new cluster, as scikit-learn does."""
    if len(farthest):
        alone = farthest[:, WEIGHT, None] * farthest
        alone[:, WEIGHT], alone[:, LABEL:] = farthest[:, WEIGHT], 0
        before = totals[:, WEIGHT].clone()
        add_by_slot(totals, farthest[:, LABEL].long(), -alone)
        # A cluster that gave up all its rows keeps only rounding.
        totals.masked_fill_((totals[:, WEIGHT] < 1e-14 * before)[:, None], 0)
        totals[clusters] = alone


def too_few_distinct(k: int, distinct: int, cosine: bool) -> TooFewDistinct:
    kind = ("direction" if cosine else "row") + "s" * (distinct != 1)
    return TooFewDistinct(
        f"k={k} is more than the {distinct} distinct {kind} in the data, to the precision of float64. "
        f"Choose k of at most {distinct}."
    )

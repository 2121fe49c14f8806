"""The rows farthest from their centers, which is where empty clusters go, and where outliers show.

Each is a float64 row of D values and then its weight, its label and its squared distance.
"""

import torch
from torch import Tensor

from kmeans_lit.core.transfers import picked
from kmeans_lit.errors import TooFewDistinct
from kmeans_lit.kernels.base import EXTRAS, WEIGHT, Assignment
from kmeans_lit.kernels.sparse import row_keys
from kmeans_lit.kernels.torch import add_by_slot

LEAST_KEPT, MOST_KEPT = 32, 1024  # in a pass: as many as the pass before left clusters empty
KEPT_CELLS = 2**22  # which lowers the least, for sparse rows that are wider than dense ones may be
LABEL, DISTANCE = -2, -1
COSINE_ROUNDING = {torch.float32: 1e-12, torch.float64: 1e-28}  # unit vectors this close are one direction


def no_farthest(totals: Tensor, empty: int = 0) -> Tensor:
    least = min(LEAST_KEPT, 1 + KEPT_CELLS // totals.shape[-1])
    return totals.new_zeros(min(len(totals), max(least, empty), MOST_KEPT), totals.shape[-1])


def find_farthest(points: Tensor, weights: Tensor | None, assignment: Assignment, farthest: Tensor) -> None:
    """Fill the zeros of `farthest`."""
    labels, distances, _ = assignment
    if weights is not None:
        distances = distances * (weights > 0).to(distances.device)
    distances, rows = distances.topk(min(len(farthest), len(points)))
    found = farthest[: len(rows)]
    found[:, :-EXTRAS] = points[rows].to(farthest.device)
    found[:, WEIGHT] = 1 if weights is None else weights.index_select(0, rows.to(weights.device))
    found[:, LABEL], found[:, DISTANCE] = labels[rows].to(farthest.device), distances.to(farthest.device)


def merge_farthest(kept: Tensor, more: Tensor) -> Tensor:
    farthest = torch.cat([kept, more])
    return farthest[farthest[:, DISTANCE].argsort(descending=True, stable=True)[: len(kept)]]


def as_totals(farthest: Tensor) -> Tensor:
    """Return the totals of clusters that are each one of these rows alone."""
    totals = farthest[:, WEIGHT, None] * farthest
    totals[:, WEIGHT], totals[:, LABEL:] = farthest[:, WEIGHT], 0
    return totals


def off_center(farthest: Tensor) -> Tensor:
    return picked(farthest, off_center_positions(farthest.cpu()))


def off_center_positions(farthest: Tensor) -> Tensor:
    """Find the rows that lie more than rounding away from their centers, and of copies only the first."""
    values = farthest[:, :-EXTRAS]
    off = (farthest[:, DISTANCE] > COSINE_ROUNDING[torch.float64] * values.square().sum(1)).nonzero()[:, 0]
    return off[without_copies(values[off])]


def without_copies(rows: Tensor) -> Tensor:
    """Return the positions of the first of each set of equal rows, ascending."""
    backwards = range(len(rows))[::-1]
    firsts = dict(zip(row_keys(rows, backwards), backwards, strict=True))
    return torch.tensor(sorted(firsts.values()), dtype=torch.long)


def refill(totals: Tensor, empty: Tensor, farthest: Tensor) -> None:
    """Move a far row to each empty cluster of K x (D + EXTRAS) `totals`, as scikit-learn does."""
    if len(farthest := farthest[: len(empty)]):
        totals[empty[: len(farthest)]] = alone = as_totals(farthest)
        add_by_slot(totals, farthest[:, LABEL].long(), -alone)


def too_few_distinct(k: int, distinct: int, cosine: bool) -> TooFewDistinct:
    kind = ("direction" if cosine else "row") + "s" * (distinct != 1)
    return TooFewDistinct(
        f"k={k} is more than the {distinct} distinct {kind} in the data, to the precision of float64. "
        f"Choose k of at most {distinct}."
    )

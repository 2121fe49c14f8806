"""The rows farthest from their centers, which is where empty clusters go, and where outliers show.

A row is a float64 row of D values and then its weight, its label and its squared distance.
"""

import torch
from torch import Tensor

from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import EXTRAS, WEIGHT, Assignment

MOST_FARTHEST = 32  # kept per pass. Any more empty clusters wait for the next pass.
LABEL, DISTANCE = -2, -1
COSINE_ROUNDING = {torch.float32: 1e-12, torch.float64: 1e-28}  # unit vectors this close are one direction


def no_farthest(totals: Tensor) -> Tensor:
    return totals.new_zeros(min(len(totals), MOST_FARTHEST), totals.shape[-1])


def find_farthest(points: Tensor, weights: Tensor | None, assignment: Assignment) -> Tensor:
    labels, distances, totals = assignment
    farthest = no_farthest(totals)
    if weights is not None:
        distances = distances * (weights > 0).to(distances.device)
    distances, rows = distances.topk(min(len(farthest), len(points)))
    found = farthest[: len(rows)]
    found[:, :-EXTRAS] = points[rows].to(farthest.device)
    found[:, WEIGHT] = 1 if weights is None else weights.index_select(0, rows.to(weights.device))
    found[:, LABEL], found[:, DISTANCE] = labels[rows].to(farthest.device), distances.to(farthest.device)
    return farthest


def merge_farthest(kept: Tensor, more: Tensor) -> Tensor:
    farthest = torch.cat([kept, more])
    return farthest[farthest[:, DISTANCE].argsort(descending=True, stable=True)[: len(kept)]]


def as_totals(row: Tensor) -> Tensor:
    """Return the totals of a cluster that is this row alone."""
    return row[WEIGHT] * torch.cat([row[:-EXTRAS], row.new_tensor([1, 0, 0])])


def refill(totals: Tensor, empty: list[int], farthest: Tensor, cosine: bool) -> list[int]:
    """Move a row to each empty cluster of K x (D + EXTRAS) `totals`, as scikit-learn does. Return those filled."""
    farthest = farthest[farthest[:, DISTANCE] > (1e-12 if cosine else 0)]
    if empty and not len(farthest):
        raise too_few_distinct(len(totals), int((totals[:, WEIGHT] > 0).sum()), cosine)
    for cluster, row in zip(empty, farthest, strict=False):
        totals[cluster] = as_totals(row)
        totals[int(row[LABEL])] -= totals[cluster]
    return empty[: len(farthest)]


def too_few_distinct(k: int, distinct: int, cosine: bool) -> UserError:
    kind = ("direction" if cosine else "row") + "s" * (distinct != 1)
    return UserError(f"k={k} is more than the {distinct} distinct {kind} in the data. Choose k of at most {distinct}.")

"""The rows farthest from their centers, which is where empty clusters go, and where outliers show.

A stray is a float64 row of D values and then its weight, its label and its squared distance.
"""

import torch
from torch import Tensor

from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import EXTRAS, WEIGHT, Assignment

MOST_STRAYS = 32  # kept per pass. Any more empty clusters wait for the next pass.
LABEL, DISTANCE = -2, -1
COSINE_ROUNDING = 1e-12  # unit vectors this close are one direction


def no_strays(totals: Tensor) -> Tensor:
    return totals.new_zeros(min(len(totals), MOST_STRAYS), totals.shape[-1])


def find_strays(points: Tensor, weights: Tensor | None, assignment: Assignment) -> Tensor:
    labels, distances, totals = assignment
    strays = no_strays(totals)
    if weights is not None:
        distances = distances * (weights > 0).to(distances.device)
    distances, rows = distances.topk(min(len(strays), len(points)))
    found = strays[: len(rows)]
    found[:, :-EXTRAS] = points[rows].to(strays.device)
    found[:, WEIGHT] = 1 if weights is None else weights.index_select(0, rows.to(weights.device))
    found[:, LABEL], found[:, DISTANCE] = labels[rows].to(strays.device), distances.to(strays.device)
    return strays


def farthest_of(kept: Tensor, more: Tensor) -> Tensor:
    strays = torch.cat([kept, more])
    return strays[strays[:, DISTANCE].argsort(descending=True, stable=True)[: len(kept)]]


def as_totals(stray: Tensor) -> Tensor:
    """Return the totals of a cluster that is this row alone."""
    return stray[WEIGHT] * torch.cat([stray[:-EXTRAS], stray.new_tensor([1, 0, 0])])


def refill(totals: Tensor, empty: list[int], strays: Tensor, cosine: bool) -> list[int]:
    """Move a stray to each empty cluster of K x (D + EXTRAS) `totals`, as scikit-learn does. Return those filled."""
    strays = strays[strays[:, DISTANCE] > (COSINE_ROUNDING if cosine else 0)]
    if empty and not len(strays):
        distinct = int((totals[:, WEIGHT] > 0).sum())
        kind = "direction" if cosine else "row"
        raise UserError(
            f"k={len(totals)} is more than the {distinct} distinct {kind}{'s' * (distinct != 1)} in the data, to "
            f"the precision of float32. Choose k of at most {distinct}."
        )
    for cluster, stray in zip(empty, strays, strict=False):
        totals[cluster] = as_totals(stray)
        totals[int(stray[LABEL])] -= totals[cluster]
    return empty[: len(strays)]

"""What follows from a kernel's totals."""

import math

import torch
from torch import Tensor

from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT

TOLERATED_ROUNDING = 1e-6  # of the inertia


def means(totals: Tensor, fallback: Tensor, cosine: bool) -> Tensor:
    """Return the center that each row of `totals` asks for, or that of `fallback` where it has no rows."""
    sums = totals[..., :-EXTRAS]
    divisor = sums.norm(dim=-1, keepdim=True) if cosine else totals[..., WEIGHT, None]
    # Totals that have faded down to denormals no longer hold a mean.
    found = (sums / divisor).to(fallback)
    return torch.where((divisor > 1e-290).to(fallback.device), found, fallback, out=found)


def joined(halves: Tensor) -> Tensor:
    return halves[:, 0] + halves[:, 1]  # several times quicker than `sum(1)`


def residuals(points: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """Return each point less its center."""
    chosen = centers.index_select(0, labels)
    return torch.sub(points, chosen, out=chosen)


def squared_shifts(before: Tensor, after: Tensor, like: Tensor) -> Tensor:
    """Return how far each center moved, squared, with the device and dtype of `like`."""
    return (after - before).square_().sum(-1).to(like.device).double()


def mean_and_variance(totals: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows' mean and their mean squared distance from it, from totals measured against `centers`."""
    weights, sums = totals[:, WEIGHT, None], totals[:, :-EXTRAS]
    centers, mean = centers.to(totals), sums.sum(0) / weights.sum()
    offsets = centers - mean
    # |row - mean|^2 = |row - center|^2 + 2 (row - center) . offset + |offset|^2
    terms = (weights * centers).neg_().add_(sums).mul_(2).add_(weights * offsets).mul_(offsets)
    spread = totals[:, ERROR].sum() + terms.sum()
    return mean, spread / weights.sum()


def needs_float64(
    totals: Tensor, centers: Tensor, rounded: bool, rows: float, moved_to: Tensor | None = None
) -> Tensor:
    """Tell whether float32 blurs the inertia of these K x sides `totals`, which stand for so many `rows`.

    Unless the points were `rounded` on their way to float32, only the centers are, and a cluster's error bounds that.
    """
    if centers.dtype == torch.float64:
        return totals.new_zeros((), dtype=torch.bool)
    weights, errors = totals[..., WEIGHT].sum(1), totals[..., ERROR].sum(1)
    if moved_to is not None:  # the means, which leave less error for the blur to hide in
        errors = (errors - weights * squared_shifts(centers, moved_to, errors)).clamp(min=0)
    blurs = weights * rounding_squares(centers).to(totals)
    blur = (blurs if rounded else blurs.minimum(errors)).sum()
    return blurs_inertia(blur, errors.sum(), rows if rounded else math.inf)


def rounding_squares(points: Tensor) -> Tensor:
    """Return how far, squared, rounding to float32 may have moved each point."""
    return (points.norm(dim=1) * 2.0**-24).square()


def blurs_inertia(blur: Tensor, inertia: Tensor, rows: float) -> Tensor:
    """Rounding adds its square to a row's error, and a cross term of either sign, which averages out."""
    return blur + (blur * inertia / rows) ** 0.5 > TOLERATED_ROUNDING * inertia

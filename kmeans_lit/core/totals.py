"""What follows from a kernel's totals."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor

from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT, Assigner, on_sphere


def means(totals: Tensor, fallback: Tensor, cosine: bool) -> Tensor:
    """Return the center that each row of `totals` asks for, or that of `fallback` where it has no rows."""
    sums = totals[:, :-EXTRAS]
    if cosine:
        return on_sphere(sums, fallback)
    weights = totals[:, WEIGHT, None]
    found = (sums / weights).to(fallback)
    return torch.where(weights.to(fallback.device) > 0, found, fallback, out=found)


def lloyd_iterations(
    points: Tensor, weights: Tensor | None, centers: Tensor, kernel: Callable[[Tensor], Assigner], cosine: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run Lloyd's algorithm on points in memory, without end. Yield each iteration's totals, and their means."""
    while True:
        totals = kernel(centers).assign(points, weights).totals
        centers = means(totals, centers, cosine)
        yield totals, centers


def centers_after(iterations: Iterator[tuple[Tensor, Tensor]], count: int) -> Tensor:
    return next(islice(iterations, count - 1, None))[1]


def residuals(points: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """Return each point less its center."""
    chosen = centers.index_select(0, labels)
    return torch.sub(points, chosen, out=chosen)


def squared_shifts(before: Tensor, after: Tensor) -> Tensor:
    return (after - before).square_().sum(1).double()


def mean_and_variance(centers: Tensor, pulls: Tensor, extras: Tensor) -> tuple[Tensor, float]:
    """Return the rows' mean and their mean squared distance from it. A pull is a cluster's sum of row - center."""
    centers, pulls, weights = centers.double(), pulls.double(), extras[:, WEIGHT]
    mean = (weights @ centers + pulls.sum(0)) / weights.sum()
    offsets = centers - mean
    # |row - mean|^2 = |row - center|^2 + 2 (row - center) . offset + |offset|^2
    between = (weights[:, None] * offsets).add_(pulls, alpha=2).mul_(offsets).sum()
    return mean, float((extras[:, ERROR].sum() + between) / weights.sum())

"""`kmeans`: a clustering for each of many problems, all of the same shape."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import as_tensor, without_autocast
from kmeans_lit.core.column import solved_centers
from kmeans_lit.core.devices import send
from kmeans_lit.core.farthest import without_copies
from kmeans_lit.core.init.lockstep import native, side_by_side
from kmeans_lit.core.init.seeding import random_rows
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.estimator.fitting import Problem
from kmeans_lit.kernels.sparse import is_sparse

CELLS, GPU_CELLS = 2**21, 2**26  # N x (K + D), of the problems that are solved at once
MOST_CELLS = 2**22  # N x K. A larger problem is an ordinary fit.
MOST_PASSES = 300  # of such a fit
LARGEST = 1e150  # that float64 can square and sum
MINUTE = 2.0**-300  # a problem with no larger value is scaled up, exactly, so that its squares do not underflow


class Clustering(NamedTuple):
    centers: Any  # ... x K x D: float32 for rows of floats up to that size, or else float64
    labels: Any  # ... x N: the nearest center, also for a row without weight
    inertia: Any  # ..., float64: the weighted sum of squared distances


@without_autocast()
def kmeans(rows: Any, k: int, weights: Any = None, seed: int = 0) -> Clustering:
    """Cluster ... x N x D `rows`, a problem for each leading index. docs/small-problems.md has the details.

    `weights` are ... x N, or anything that broadcasts to that. One column is solved exactly, with ascending centers.
    An array gives arrays, and a tensor gives tensors on its device.

    >>> found = kmeans([[[0], [2], [10], [12]], [[5], [5], [7], [0]]], 2, weights=[[1, 1, 1, 1], [1, 1, 1, 0]])
    >>> found.centers[..., 0].tolist(), found.labels.tolist(), found.inertia.tolist()
    ([[1.0, 11.0], [5.0, 7.0]], [[0, 0, 1, 1], [0, 0, 1, 0]], [4.0, 0.0])
    """
    k, seed = require_whole("k", k, 1), require_whole("seed", seed, 0)
    points, masses = _checked(rows, weights)
    *lead, count, width = points.shape
    points, masses = points.reshape(-1, count, width), masses.reshape(-1, count)
    centers = points.new_empty(len(points), k, width)
    labels, inertia = masses.new_empty(masses.shape, dtype=torch.long), masses.new_empty(len(points))
    size = max(1, (CELLS if points.is_cpu else GPU_CELLS) // (count * (k + width)))
    for some in (slice(at, at + size) for at in range(0, len(points), size)):
        exact, heaviest = points[some].double(), masses[some].amax(1, keepdim=True)
        shares = (masses[some] / heaviest).nan_to_num_(1)  # a problem that is all padding is clustered as it is
        if width == 1:
            centers[some] = solved_centers(exact[..., 0], shares, k)
            labels[some] = _nearest_in_column(exact[..., 0], centers[some, :, 0].double())
        else:
            largest = (exact.abs() * (shares > 0)[..., None]).amax((1, 2), keepdim=True)
            unit = torch.ones_like(largest).masked_fill_(largest < MINUTE, MINUTE**2)
            scaled = (exact / unit).clamp_(-LARGEST, LARGEST)  # padding may be of any size
            solved, labels[some] = _solve_tables(scaled, shares, k, seed, centers.dtype)
            centers[some] = solved * unit
        gaps = centers[some].double().gather(1, labels[some, :, None].expand_as(exact)).sub_(exact)
        inertia[some] = torch.as_tensor(native(gaps.square_().mul_(masses[some, :, None])).sum((1, 2)))
    found = centers.view(*lead, k, width), labels.view(*lead, count), inertia.view(lead)
    if not isinstance(rows, Tensor):
        return Clustering(*(part.numpy()[()] for part in found))
    if rows.device != points.device:  # Apple's GPU has no float64
        found = found[0].float(), found[1], found[2].float()
    return Clustering(*(part.to(rows.device) for part in found))


def _checked(rows: Any, weights: Any) -> tuple[Tensor, Tensor]:
    """Return the rows in the centers' type, and a weight for each."""
    if np.ma.is_masked(rows):
        raise UserError("The mask of rows would be ignored. Pass rows.filled(0), and give those rows a weight of 0.")
    if "complex" in str(getattr(rows, "dtype", "")):
        raise UserError("rows must be real numbers. Pass the real and the imaginary parts as two columns.")
    points = as_tensor(rows)
    if is_sparse(points) or points.ndim < 2 or 0 in points.shape[-2:]:
        raise UserError(
            f"rows must be dense real numbers of the shape ... x N x D, not {tuple(points.shape)}. "
            "For single values, pass values[..., None]."
        )
    points = points.float() if points.is_floating_point() and points.element_size() <= 4 else points.double()
    masses = send(as_tensor([1.0] if weights is None else weights), points.device).double()
    try:
        shaped = masses.expand(points.shape[:-1])
    except RuntimeError:
        raise UserError(f"weights must have the shape {tuple(points.shape[:-1])}, not {tuple(masses.shape)}.") from None
    for values, least, fault in (
        (points.flatten(-2), -LARGEST, "NaN, an infinity or a value too large to square"),
        (masses, 0, "a weight that is negative, NaN or too large"),
    ):
        lowest, highest = values.aminmax(dim=-1)
        if len(faulty := (~((lowest.double() >= least) & (highest.double() < LARGEST))).nonzero()):
            raise UserError(f"{f'Problem {faulty[0].tolist()}' if faulty.shape[1] else 'The input'} holds {fault}.")
    return points, shaped


def _nearest_in_column(values: Tensor, centers: Tensor) -> Tensor:
    lower, upper = centers[:, :-1], centers[:, 1:]
    middles = (lower + upper) / 2
    middles = middles.where(middles < upper, lower)  # no number lies between two that are next to each other
    return torch.searchsorted(middles, values.contiguous())


def _solve_tables(rows: Tensor, weights: Tensor, k: int, seed: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Solve them side by side, and then by itself each that is too large, or whose clusters are too tight, for that."""
    centers, labels = rows.new_empty(len(rows), k, rows.shape[2]), weights.new_empty(weights.shape, dtype=torch.long)
    solved = torch.zeros(len(rows), dtype=torch.bool)
    if rows.shape[1] <= max(k, MOST_CELLS // k):
        centers, trusted = side_by_side(rows, weights, k, seed)
        labels = _nearest(rows, centers.to(dtype))
        sizes = labels.new_zeros(len(rows), k).scatter_add_(1, labels, (weights > 0).long())
        solved = (trusted & sizes.all(1)).cpu()
        for problem in (~solved).nonzero()[:, 0].tolist():  # most often, it has no more than K distinct rows
            counted = weights[problem] > 0
            some = random_rows(rows[problem, counted], weights[problem, counted], k + 1, np.random.default_rng(seed))
            centers[problem], labels[problem] = some[:k], _nearest(rows[problem], some[:k])
            solved[problem] = len(without_copies(some)) <= k
    for problem in (~solved).nonzero()[:, 0].tolist():
        alone = Problem(native(rows[problem].to(dtype)), weights[problem].cpu().numpy(), [rows.device], MOST_PASSES)
        fit = alone.fit(Hyperparameters(k=k, seed=seed))
        centers[problem], labels[problem] = torch.from_numpy(fit.centers), torch.from_numpy(fit.found.labels)
    return centers, labels


def _nearest(rows: Tensor, centers: Tensor) -> Tensor:
    return torch.cdist(rows, centers.double(), compute_mode="donot_use_mm_for_euclid_dist").argmin(-1)

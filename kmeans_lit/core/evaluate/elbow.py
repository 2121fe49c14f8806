"""Whether K clusters suit the rows, told from a sample. Each fit has its own answer, so any list of K can be compared.

With W(K) the inertia, the Kth cluster gains log W(K - 1) - log W(K). At the right K it gains much, and further ones
little. The fits of the neighboring K are made from this one, by merging and splitting its clusters.
"""

from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.totals import lloyd_iterations
from kmeans_lit.kernels.base import ERROR, WEIGHT
from kmeans_lit.kernels.torch import TiledAssigner

MOST_CLUSTERS = 256  # a sample has too few rows for more
AXES = 32  # principal ones. The rest of a wide row is mostly noise.
FURTHER = 3  # clusters are added, since the next one may be only a step toward a finer grouping
TOL, MOST_ITERATIONS = 1e-3, 50  # Lloyd's algorithm ends when an iteration gains less than this of one cluster's error
TINY = 1e-9  # of the variance: an inertia that is only rounding


class _Fit(NamedTuple):
    centers: Tensor
    totals: Tensor


def elbow_scores(points: Any, labels: Tensor, weights: Tensor) -> dict[str, float | None]:
    """Return the `elbow` and the `tightness` of M x D float64 `points`, which may be SciPy's sparse ones."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    labels = labels.unique(return_inverse=True)[1]
    k, most = int(labels.max()) + 1, len(labels) // 2  # with a row or two in each, any clusters seem perfect
    if not 1 < k <= min(most, MOST_CLUSTERS):
        return {"elbow": None, "tightness": None}
    used = points if isinstance(points, np.ndarray) else points[:, np.unique(points.indices)]
    left, lengths, _ = randomized_svd(used, AXES, n_iter=2, random_state=0)
    rows, weights = torch.from_numpy(left * lengths).contiguous(), weights / weights.sum()
    rows -= weights @ rows
    variances = torch.linalg.eigvalsh((rows.T * weights) @ rows).flip(0)

    sums = rows.new_zeros(k, rows.shape[1]).index_add_(0, labels, rows * weights[:, None])
    own = _settled(rows, weights, sums / labels.bincount(weights)[:, None])
    fits = [_settled(rows, weights, _merged(own)), own]
    for _ in range(np.clip(most - k, 1, FURTHER)):
        fits.append(_settled(rows, weights, _split(rows, weights, fits[-1])))
    inertias = torch.stack([fit.totals[:, ERROR].sum() for fit in fits]) + TINY * variances.sum()
    gain, *further = -inertias.log().diff()
    scores = {"elbow": gain / max(*further, TOL / k), "tightness": _even_inertia(variances, k) / inertias[1]}
    return {name: round(float(score), 3) if score.isfinite() else None for name, score in scores.items()}


def _settled(rows: Tensor, weights: Tensor, centers: Tensor) -> _Fit:
    iterations = islice(lloyd_iterations(rows, weights, centers, TiledAssigner, cosine=False), MOST_ITERATIONS)
    for (before, _), (totals, means) in pairwise(iterations):
        fit = _Fit(means, totals)
        if (before - totals)[:, ERROR].sum() <= TOL * totals[:, ERROR].mean():
            break
    return fit


def _merged(fit: _Fit) -> Tensor:
    """Join the two clusters whose union adds the least error, as in Ward's method."""
    centers, sizes = fit.centers.clone(), fit.totals[:, WEIGHT] + TINY
    costs = torch.cdist(centers, centers).square() / (1 / sizes + 1 / sizes[:, None])
    kept, gone = pair = list(divmod(int(costs.fill_diagonal_(torch.inf).argmin()), len(centers)))
    centers[kept] = sizes[pair] @ centers[pair] / sizes[pair].sum()
    return centers[torch.arange(len(centers)) != gone]


def _split(rows: Tensor, weights: Tensor, fit: _Fit) -> Tensor:
    """Halve the cluster that has the most error along one axis."""
    labels = TiledAssigner(fit.centers).assign(rows, tally=False).labels
    residuals = (rows - fit.centers[labels]) * weights[:, None].sqrt()
    members = (residuals[labels == cluster] for cluster in range(len(fit.centers)))
    errors, axes = torch.linalg.eigh(torch.stack([own.T @ own for own in members]))
    widest = errors[:, -1].argmax()
    step = axes[widest, :, -1] * (errors[widest, -1] / (fit.totals[widest, WEIGHT] + TINY)).sqrt()
    centers = torch.cat([fit.centers, fit.centers[widest, None] + step])
    centers[widest] -= step
    return centers


def _even_inertia(variances: Tensor, k: int) -> Tensor:
    """Return the inertia of rows that fill a box evenly, given its descending `variances`. A normal cloud has more.

    Cutting an axis in n parts divides its variance by n squared, and K clusters cut the widest axes down to one level.
    """
    counts = torch.arange(1, len(variances) + 1)
    levels = (variances.clamp(min=0).log().cumsum(0) - 2 * np.log(k)) / counts
    return variances.clamp(max=levels.max().exp()).sum()

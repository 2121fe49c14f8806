"""Levels above the K clusters, in which a crowded region counts for no more than a rare one.

The aim is that of Vo et al. (arXiv 2405.15613), who thin out crowded centers by resampling. Here they get less weight.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.seeding import greedy_kmeans_plus_plus
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.kernels.torch import TiledAssigner

BANDWIDTHS = (0.025, 0.05, 0.1, 0.2)  # of a Gaussian kernel, as shares of the squared radius of all points
INLIERS = 0.98  # the share of the points within that radius, so that a stray one does not stretch it
BLOCK = 256  # points that are measured at once
MOST_SWEEPS = 30
ROUNDING = 1e-9
MOST_CENTERS = 2**17  # every pair of them is measured


def tree_counts(option: Any, k: int) -> list[int]:
    """Return the numbers of clusters that `model.tree` asks for."""
    given = option if isinstance(option, list | tuple) else [option]
    counts = [] if option is None else [require_whole("Each level of model.tree", count, 1) for count in given]
    if counts and k > MOST_CENTERS:
        raise UserError(f"model.tree compares every pair of centers, so k can be at most {MOST_CENTERS:,}, not {k:,}.")
    if any(above >= below for below, above in pairwise([k, *counts])):
        raise UserError(f"Each level of model.tree={counts} needs fewer clusters than the one before, from k={k}.")
    return counts


def build_tree(centers: Tensor, counts: Sequence[int], seed: int) -> dict[int, Tensor]:
    """Return, for each level's number of clusters, which of them each of the K `centers` belongs to."""
    points, ancestors, tree = centers, torch.arange(len(centers)), {}
    for count in counts:
        points = points.cpu().double()
        points = points - points.median(0).values
        weights = _weights(points, count)
        seeds = greedy_kmeans_plus_plus(points, weights, count, np.random.default_rng([seed, count]))
        labels = TiledAssigner(seeds).assign(points, tally=False).labels.long()
        _settle(points, weights, labels, count)
        ancestors = tree[count] = labels[ancestors]
        sums = torch.zeros_like(seeds).index_add_(0, labels, weights[:, None] * points)
        points = (sums / labels.bincount(weights, count)[:, None]).nan_to_num()
    return tree


def _weights(points: Tensor, count: int) -> Tensor:
    """Weigh each point by 1 over its kernel density, so that a crowd weighs about 1 in all, as a lone point does.

    The weights' sum thus counts the regions. Take the narrowest kernel that finds at most `count` / 2 of them.
    """
    radius, crowds = points.norm(dim=1).quantile(INLIERS, interpolation="lower").clamp(min=torch.finfo().tiny), []
    for block in points.split(BLOCK):
        squares = (torch.cdist(block, points) / radius).square()
        crowds.append(torch.stack([(-squares / bandwidth).exp().sum(1) for bandwidth in BANDWIDTHS]))
    choices = 1 / torch.hstack(crowds).clamp(min=1)
    return next((weights for weights in choices if 2 * weights.sum() <= count), choices[-1])


def _settle(points: Tensor, weights: Tensor, labels: Tensor, count: int) -> None:
    """Move one point after another to the cluster whose points have the least sum of squared distances to it.

    The nearest mean would not do. In many columns a large cluster's mean is nearest to all, and it swallows the rest.
    """
    # |x - y|^2 is the query (x, |x|^2, 1) times the term (-2y, 1, |y|^2), so a cluster needs only its terms' total.
    norms, ones = points.square().sum(1, keepdim=True), torch.ones_like(points[:, :1])
    queries, terms = torch.hstack([points, norms, ones]), torch.hstack([-2 * points, ones, norms]) * weights[:, None]
    totals, homes = terms.new_zeros(count, terms.shape[1]).index_add_(0, labels, terms), labels.numpy()
    for _ in range(MOST_SWEEPS):
        before = labels.clone()
        for block in torch.arange(len(points)).split(BLOCK):
            costs, within = (queries[block] @ totals.T).numpy(), (terms[block] @ queries[block].T).numpy()
            for place, point in enumerate(block.tolist()):
                old, new = homes[point], costs[place].argmin()
                if costs[place, new] < costs[place, old] - ROUNDING * float(norms[point]):
                    homes[point] = new
                    for cluster, sign in ((old, -1), (new, 1)):
                        totals[cluster] += sign * terms[point]
                        costs[:, cluster] += sign * within[place]
        if labels.equal(before):
            break

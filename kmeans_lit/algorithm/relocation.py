"""Take centers from where they help least to where they help most."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kmeans_lit.algorithm.totals import squared_shifts
from kmeans_lit.kernels.base import ERROR, UTILITY, WEIGHT

NEIGHBOR_BLOCK = 256
MOST_MOVED = 0.25  # of the centers, at once


def expendable(centers: Tensor, utility: Tensor) -> Iterator[int]:
    """Yield centers from the least useful up, but no neighbor of one yielded: each looks useless beside the other."""
    centered = centers - centers.mean(0)
    norms = centered.square().sum(1)
    spared: set[int] = set()
    for block in utility.argsort(stable=True).to(centers.device).split(NEIGHBOR_BLOCK):
        scores = (norms - 2 * centered[block] @ centered.T).scatter_(1, block[:, None], torch.inf)
        for center, neighbor in zip(block.tolist(), scores.argmin(1).tolist(), strict=True):
            if center not in spared:
                spared.add(neighbor)
                yield center


def plan_moves(centers: Tensor, halves: Tensor, totals: Tensor, boldness: float) -> tuple[list[int], list[int], float]:
    """Pair centers to give up with clusters to split. Return both lists, and the inertia that this saves at once.

    `halves` are the K x 2 means of `totals`. The gain of a split and the cost of a loss are both measured before
    the neighbors adapt, which understates the one and overstates the other. So a `boldness` of 1 makes only sure
    moves, and a higher one also those that cost up to that many times their gain.
    """
    weights = totals[..., WEIGHT]
    harmonic = (weights.prod(1) / weights.sum(1)).nan_to_num()
    gains = torch.minimum(harmonic * squared_shifts(halves[:, 0], halves[:, 1], totals), totals[..., ERROR].sum(1))
    costs = totals[..., UTILITY].sum(1)
    gain_of, cost_of = gains.tolist(), costs.tolist()
    best_first = iter(gains.argsort(descending=True, stable=True).tolist())
    given_up: list[int] = []
    split: list[int] = []
    taken: set[int] = set()
    for center in expendable(centers, costs):
        if center in taken:
            continue
        taken.add(center)
        target = next((cluster for cluster in best_first if cluster not in taken), None)
        if target is None or boldness * gain_of[target] <= cost_of[center] or len(split) > MOST_MOVED * len(centers):
            break
        taken.add(target)
        given_up.append(center)
        split.append(target)
    return given_up, split, float(gains[split].sum() - costs[given_up].sum())

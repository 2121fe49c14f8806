"""Take centers from where they help least to where they help most."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kmeans_lit.core.farthest import DISTANCE, LABEL, as_totals
from kmeans_lit.core.totals import means, squared_shifts
from kmeans_lit.kernels.base import ERROR, WEIGHT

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


def best_splits(centers: Tensor, halves: Tensor, farthest: Tensor, cosine: bool) -> tuple[Tensor, Tensor]:
    """Return the K x 2 centers that each cluster would split into, and the inertia that this gains at once.

    A cluster splits into its halves, or else sheds its farthest row: one outlier barely tells in a half's mean.
    """
    totals = halves.sum(1)
    shed = torch.stack([totals, torch.zeros_like(totals)], 1)
    for row in farthest[farthest[:, DISTANCE] > 0].flip(0):  # the farthest comes last, and stays
        shed[int(row[LABEL]), 1] = as_totals(row)
    shed[:, 0] -= shed[:, 1]

    def weigh(parts: Tensor) -> tuple[Tensor, Tensor]:
        pairs, weights = means(parts, centers[:, None], cosine), parts[..., WEIGHT]
        gains = (weights.prod(1) / weights.sum(1)).nan_to_num() * squared_shifts(pairs[:, 0], pairs[:, 1], parts)
        return pairs, gains.clamp(max=totals[:, ERROR])

    (half_pairs, half_gains), (shed_pairs, shed_gains) = weigh(halves), weigh(shed)
    sheds = (shed_gains > half_gains).to(centers.device)
    return torch.where(sheds[:, None, None], shed_pairs, half_pairs), torch.maximum(half_gains, shed_gains)


def plan_moves(centers: Tensor, gains: Tensor, costs: Tensor, cost_ratio: float) -> tuple[list[int], list[int]]:
    """Pair centers to give up with clusters to split, and return both lists.

    The gain of a split and the cost of a loss are both measured before the neighbors adapt, which understates the
    one and overstates the other. So a `cost_ratio` of 1 makes only sure moves, and a higher one also those that cost
    up to that many times their gain.
    """
    gain_of, cost_of, cheapest_first = gains.tolist(), costs.tolist(), expendable(centers, costs)
    given_up: list[int] = []
    split: list[int] = []
    taken: set[int] = set()
    for target in gains.argsort(descending=True, stable=True).tolist():
        if target in taken:
            continue
        taken.add(target)
        center = next((center for center in cheapest_first if center not in taken), None)
        if center is None or cost_ratio * gain_of[target] <= cost_of[center] or len(split) > MOST_MOVED * len(centers):
            break
        taken.add(center)
        given_up.append(center)
        split.append(target)
    return given_up, split

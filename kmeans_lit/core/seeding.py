"""Starting centers, drawn from a sample."""

import math

import numpy as np
import torch
from torch import Tensor

BLOCK_CELLS = 2**23  # the most candidate-to-row distances held at once


def draw(masses: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Draw `count` positions, each with a chance in proportion to its mass. Unlike torch's, it works past 2^24."""
    edges = masses.cpu().double().cumsum(0)
    drawn = torch.searchsorted(edges, torch.from_numpy(rng.random(count)) * edges[-1], right=True)
    return drawn.clamp(max=len(masses) - 1).to(masses.device)


def random_rows(rows: Tensor, weights: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Return `k` rows drawn by weight, all different as far as the sample has that many."""
    order = np.argsort(rng.exponential(size=len(rows)) / weights.cpu().numpy())
    values = rows.cpu().numpy() + 0.0  # -0.0 and 0.0 are one value
    chosen: dict[bytes, int] = {}
    for row in order:
        chosen.setdefault(values[row].tobytes(), row)
        if len(chosen) == k:
            break
    return rows[np.resize(list(chosen.values()), k)]


def greedy_kmeans_plus_plus(rows: Tensor, weights: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Return `k` of the M x D `rows` (Arthur and Vassilvitskii, 2007), each the best of a few candidates.

    Candidates for many centers are drawn at once, so that one matrix product measures them all. They are drawn
    by slightly old distances, but judged by current ones.
    """
    trials = 2 + int(math.log(k))
    weights = (weights / weights.mean()).to(rows.device, torch.float32)
    centered = rows - rows.mean(0)
    norms, ones = centered.square().sum(1, keepdim=True), torch.ones_like(rows[:, :1])
    # [-2c, 1, |c|^2] . [x, |x|^2, 1] is the squared distance from c to x.
    targets = torch.cat([centered, norms, ones], 1).T.contiguous()
    # Made once: small results kept between large temporaries would splinter the heap until memory ran out.
    chosen, count = draw(weights, 1, rng).repeat(k), 1
    most_picks = max(1, min(k // 8, BLOCK_CELLS // (trials * len(rows))))
    scratch = rows.new_empty(most_picks * trials, len(rows))
    nearest = (rows - rows[chosen[:1]]).square().sum(1, keepdim=True).T.contiguous()
    while count < k:
        picks = max(1, min(k - count, count // 8, most_picks))
        candidates = draw(nearest[0].clamp(min=0) * weights, picks * trials, rng)
        probes = torch.cat([-2 * centered[candidates], ones[candidates], norms[candidates]], 1)
        block = torch.mm(probes, targets, out=scratch[: len(probes)])
        for rivals, distances in zip(candidates.split(trials), block.split(trials), strict=True):
            best = (distances.clamp_(max=nearest) @ weights).argmin(0, keepdim=True)
            chosen[count : count + 1] = rivals[best]
            torch.index_select(distances, 0, best, out=nearest)
            count += 1
    return rows[chosen]

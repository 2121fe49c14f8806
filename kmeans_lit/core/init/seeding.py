"""Starting centers, drawn from a sample."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.totals import centers_after, lloyd_iterations
from kmeans_lit.core.transfers import read, send
from kmeans_lit.kernels.base import ERROR, Assigner
from kmeans_lit.kernels.sparse import SparseRows, dense, row_keys
from kmeans_lit.parallel.distributed import World

BLOCK_CELLS = 2**23  # the most candidate-to-row distances held at once
SEEDING_ROWS = 32  # per cluster. 4: 1.8% more inertia after one epoch
ROUNDS = 3  # of Lloyd's algorithm at either level. After one epoch, 0: +1.5%; 10: -0.06%


def draw(masses: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Draw `count` positions, each with a chance in proportion to its mass. Unlike torch's, it works past 2^24."""
    shares = masses.double()
    # In whole numbers, since CUDA rounds a running sum of floats differently from run to run.
    edges = (shares / shares.sum()).nan_to_num_().mul_(2**52).long().cumsum(0)
    marks = send(torch.from_numpy(rng.random(count)), edges.device) * edges[-1]
    drawn = torch.searchsorted(edges, marks.long(), right=True)
    return drawn.clamp(max=len(masses) - 1).to(masses.device)


def random_rows(rows: Tensor, weights: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Return `k` rows drawn by weight, all different as far as the sample has that many."""
    order = np.argsort(rng.exponential(size=len(rows)) / weights.cpu().numpy())
    chosen: dict[bytes, int] = {}
    for row, key in zip(order, row_keys(rows, order), strict=True):
        chosen.setdefault(key, row)
        if len(chosen) == k:
            break
    return dense(rows[np.resize(list(chosen.values()), k)])


def greedy_kmeans_plus_plus(rows: Tensor, weights: Tensor, k: int, rng: np.random.Generator) -> Tensor:
    """Return `k` of the M x D `rows` (Arthur and Vassilvitskii, 2007), each the best of a few candidates.

    Candidates for many centers are drawn at once, so that one matrix product measures them all. They are drawn
    by slightly old distances, but judged by current ones.
    """
    trials = 2 + int(math.log(k))
    weights = (weights / weights.mean()).to(rows)
    # Made once: small results kept between large temporaries would splinter the heap until memory ran out.
    chosen, count = draw(weights, 1, rng).repeat(k), 1
    most_picks = max(1, min(k // 8, BLOCK_CELLS // (trials * len(rows))))
    if isinstance(rows, SparseRows):
        measure = _sparse_measure(rows)
        nearest = measure(chosen[:1])
    else:
        measure = _dense_measure(rows, most_picks * trials)
        nearest = (rows - rows[chosen[:1]]).square().sum(1, keepdim=True).T.contiguous()
    while count < k:
        picks = max(1, min(k - count, min(count, len(rows) - count) // 8, most_picks))
        candidates = draw(nearest[0].clamp(min=0) * weights, picks * trials, rng)
        for rivals, distances in zip(candidates.split(trials), measure(candidates).split(trials), strict=True):
            best = (distances.clamp_(max=nearest) @ weights).argmin(0, keepdim=True)
            chosen[count : count + 1] = rivals[best]
            torch.index_select(distances, 0, best, out=nearest)
            count += 1
    return dense(rows[chosen])


def _dense_measure(rows: Tensor, most: int) -> Callable[[Tensor], Tensor]:
    """Return a function from up to `most` positions to those rows' squared distances from all, in one buffer."""
    # One outlier would drag a mean to where no digits are left. In deterministic mode CUDA refuses `median`.
    centered = rows - rows[:63].sort(0).values[(min(63, len(rows)) - 1) // 2]
    norms, ones = centered.square().sum(1, keepdim=True), torch.ones_like(rows[:, :1])
    # [-2c, 1, |c|^2] . [x, |x|^2, 1] is the squared distance from c to x.
    targets, scratch = torch.cat([centered, norms, ones], 1).T.contiguous(), rows.new_empty(most, len(rows))

    def measure(some: Tensor) -> Tensor:
        probes = torch.cat([-2 * centered[some], ones[some], norms[some]], 1)
        return torch.mm(probes, targets, out=scratch[: len(probes)])

    return measure


def _sparse_measure(rows: SparseRows) -> Callable[[Tensor], Tensor]:
    exact = rows.cpu().double()
    norms, by_column = exact.squared_lengths(), exact.csr.T.tocsr()

    def measure(some: Tensor) -> Tensor:
        squares = norms - 2 * (exact[some].csr @ by_column).toarray() + norms[some.cpu().numpy(), None]
        return torch.from_numpy(squares).to(rows.device, rows.dtype)

    return measure


def two_level_seeds(
    rows: Tensor, weights: Tensor, k: int, kernel: type[Assigner], cosine: bool, seed: int, world: World
) -> Tensor:
    """Cut the rows into about sqrt(K) coarse clusters and seed inside each, which takes K^1.5 work and not K^2.

    The processes share the coarse clusters. Each has its own generator, so their number changes nothing.
    """

    def fitted(rows: Tensor, weights: Tensor, k: int, number: int) -> Tensor:
        most, rng = max(1024, SEEDING_ROWS * k), np.random.default_rng([seed, 5, number])
        centers = greedy_kmeans_plus_plus(rows[:most], weights[:most], k, rng)
        return centers_after(lloyd_iterations(rows, weights, centers, kernel, cosine), ROUNDS)

    plan = None
    if world.is_leader:
        count = math.isqrt(k)
        coarse = fitted(rows[: 256 * count], weights[: 256 * count], count, k)
        labels, _, totals = kernel(coarse).assign(rows, weights)
        errors, labels = read(totals[:, ERROR], labels)
        sizes = labels.bincount(minlength=count)
        plan = labels.argsort(stable=True), sizes, _quotas(errors, sizes, k, rows.shape[1])
    order, sizes, quotas = world.broadcast(plan)  # type: ignore[misc]
    members, seeds = send(order, rows.device).split(sizes.tolist()), {}
    for number in quotas.argsort(descending=True, stable=True).tolist()[world.rank :: world.size]:
        if quota := int(quotas[number]):
            own = members[number]
            seeds[number] = fitted(rows[own], weights[own.to(weights.device)], quota, number)
    if world.size > 1:
        mine = dict(zip(seeds, read(*seeds.values()), strict=True)) if seeds else {}
        seeds = {number: centers for share in world.all_gather(mine) for number, centers in share.items()}
    return send(torch.cat([seeds[number] for number in sorted(seeds)]), rows.device)


def _quotas(errors: Tensor, sizes: Tensor, k: int, width: int) -> Tensor:
    """Share out K centers, each to where it gains most. With j centers in D dimensions, error falls as j^(-2/D)."""
    owners = torch.repeat_interleave(sizes)  # a seat for each row, so that no cluster gets more centers than rows
    seats = torch.arange(len(owners)) - (sizes.cumsum(0) - sizes)[owners]
    gains = torch.where(seats > 0, errors[owners] / (seats + 0.5) ** (1 + 2 / width), torch.inf)
    return owners[gains.argsort(descending=True, stable=True)[:k]].bincount(minlength=len(sizes))


SEEDINGS = {"k-means++": greedy_kmeans_plus_plus, "random": random_rows}

"""Starting centers, drawn from a sample."""

import math
from collections.abc import Callable, Iterator
from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import read, send
from kmeans_lit.core.routing import halve, routes_to_groups
from kmeans_lit.core.totals import centers_after, lloyd_iterations
from kmeans_lit.kernels.base import ERROR, Assigner
from kmeans_lit.kernels.sparse import dense, is_sparse, row_keys

BLOCK_CELLS = 2**23  # the most candidate-to-row distances held at once
GROUPED_CELLS = 2**25  # the most values of the rows of groups that are seeded side by side
SEEDING_ROWS, LEAST_SEEDING_ROWS = 32, 1024  # per cluster, and in all
SKETCH_WIDTH = 64
LEAST_CUT_QUOTA = 256  # a group gets its seeds one by one, so one that needs more is cut
WHOLE = 2**52  # the parts into which a draw cuts all the mass
ITERATIONS = 3  # of Lloyd's algorithm at either level

Measure = Callable[[Tensor], Tensor]  # from G x C places in the first G groups to their G x C x M squared distances


def draw(masses: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Draw `count` places in each line of `masses`, with chances in proportion. Unlike torch's, it works past 2^24."""
    shares, size = masses / masses.sum(-1, keepdim=True, dtype=torch.float64), masses.shape[-1]
    # In whole numbers, since CUDA rounds a running sum of floats differently from run to run.
    edges = shares.nan_to_num_().mul_(WHOLE).long().cumsum(-1)
    drawn = rng.random((*masses.shape[:-1], count)) * (WHOLE - 4 * size)  # the last edge, less what rounding may take
    marks = send(torch.from_numpy(drawn.astype(np.int64)), edges.device)
    return torch.searchsorted(edges, marks, right=True).clamp_(max=size - 1)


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
    """Return `k` of the M x D `rows` (Arthur and Vassilvitskii, 2007), each the best of a few candidates."""
    everyone = torch.arange(len(rows), device=weights.device)[None]
    return dense(rows[_seed_groups(rows, everyone, weights[None], [k], [len(rows) - k], math.inf, rng)[0]])


def two_level_seeds(
    rows: Tensor, weights: Tensor, k: int, kernel: type[Assigner], cosine: bool, rng: np.random.Generator,
    most_trials: float = math.inf,
) -> Tensor:  # fmt: skip
    """Cut the rows into about sqrt(K) coarse clusters and seed inside each, which takes K^1.5 work and not K^2."""
    count = math.isqrt(k)
    most = max(LEAST_SEEDING_ROWS, SEEDING_ROWS * count)
    coarse = greedy_kmeans_plus_plus(rows[:most], weights[:most], count, rng)
    coarse = centers_after(lloyd_iterations(rows[: 8 * most], weights[: 8 * most], coarse, kernel, cosine), ITERATIONS)
    labels, distances, totals = kernel(coarse).assign(rows, weights)
    errors, labels, row_errors = read(totals[:, ERROR], labels, distances * weights)
    sketch, quotas = sketch_of(rows, rng), _quotas(errors, labels.bincount(minlength=count), k, rows.shape[1])
    labels, quotas, parents = _cut_large_groups(sketch, labels.long(), quotas)
    sizes = labels.bincount(minlength=len(quotas))
    # A large group is seeded from only its first rows. So those come first that have a whole cluster's error alone.
    by_group = (2 * labels + (row_errors < errors.sum() / k)).argsort(stable=True)
    starts, chosen, homes = sizes.cumsum(0) - sizes, [], []
    for groups, length in _batches_of_groups(quotas, sizes, sketch.shape[1]):
        # A group with fewer rows repeats some, with no weight.
        places, size, quota = torch.arange(length), sizes[groups, None], quotas[groups]
        members = send(by_group[starts[groups, None] + places % size], weights.device)
        masses = weights[members] * send(places < size, weights.device)
        spare_rows = size[:, 0].clamp(max=length) - quota
        seeds = _seed_groups(sketch, members, masses, quota.tolist(), spare_rows.tolist(), most_trials, rng)
        wanted = (torch.arange(seeds.shape[1]) < quota[:, None]).flatten().nonzero()[:, 0]
        chosen.append(seeds.flatten()[send(wanted, seeds.device)])
        homes.append(parents[groups].repeat_interleave(quota))
    probes = 2 if len(quotas) > count else 1  # which makes up for what cutting groups has lost
    routes, centers = routes_to_groups(coarse, torch.cat(homes), probes), dense(rows[torch.cat(chosen)])
    iterations = lloyd_iterations(rows, weights, centers, lambda centers: kernel(centers, routes=routes), cosine)
    return centers_after(iterations, ITERATIONS)


@singledispatch
def sketch_of(rows: Any, rng: np.random.Generator) -> Any:
    """Project wide rows at random into fewer columns, which keeps their distances well enough to choose seeds by."""
    if rows.shape[1] <= SKETCH_WIDTH:
        return rows
    projection = rng.standard_normal((rows.shape[1], SKETCH_WIDTH), np.float32)
    return rows @ send(torch.from_numpy(projection), rows.device).to(rows)


def _quotas(errors: Tensor, sizes: Tensor, k: int, width: int) -> Tensor:
    """Share out K centers, each to where it gains most. With j centers in D dimensions, error falls as j^(-2/D)."""
    owners = torch.repeat_interleave(sizes)  # an entry for each row, so that no cluster gets more centers than rows
    had = torch.arange(len(owners)) - (sizes.cumsum(0) - sizes)[owners]
    gains = torch.where(had > 0, errors[owners] / (had + 0.5) ** (1 + 2 / width), torch.inf)
    return owners[gains.argsort(descending=True, stable=True)[:k]].bincount(minlength=len(sizes))


def _cut_large_groups(rows: Tensor, labels: Tensor, quotas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Halve the groups that would take the most turns. Return the new labels and quotas, and each group's parent."""
    parents, most = torch.arange(len(quotas)), max(LEAST_CUT_QUOTA, 2 * len(quotas))
    while not is_sparse(rows):
        # The fewer rows a group has to spare, the fewer seeds `greedy_seeds` draws at once.
        spare_rows = labels.bincount(minlength=len(quotas)) - quotas
        if not (large := quotas > (32 + 8 * spare_rows).clamp(max=most)).any():
            break
        labels, halves = halve(rows, labels, large), quotas * large // 2
        quotas, parents = torch.cat([quotas - halves, halves[large]]), torch.cat([parents, parents[large]])
    return labels, quotas, parents


def _batches_of_groups(quotas: Tensor, sizes: Tensor, width: int) -> Iterator[tuple[Tensor, int]]:
    """Yield as many groups as fit in memory, the largest quotas first, and the rows to take of each."""
    left = quotas.argsort(descending=True, stable=True)[: quotas.count_nonzero()]
    while len(left):
        # All are padded to one length, so it goes by the mean quota. The largest still gets a quarter of its rows.
        wanted = SEEDING_ROWS * max(int(quotas[left].sum()) / len(left), int(quotas[left[0]]) / 4)
        length = min(int(sizes[left].max()), max(LEAST_SEEDING_ROWS, int(wanted)))
        count = max(1, GROUPED_CELLS // (length * width))
        yield left[:count], length
        left = left[count:]


def greedy_seeds(
    measure: Measure, weights: Tensor, quotas: list[int], spare_rows: list[int], most_trials: float, rng: Any
) -> Tensor:
    """Run greedy k-means++ in G groups of M rows at once, given their G x M `weights`. Return G x quotas[0] places.

    The `quotas` descend, so that the groups which still need seeds are always the first.
    Candidates for many centers are drawn at once, so that one matrix product measures them all. They are drawn
    by slightly old distances, but judged by current ones.
    """
    k, each = quotas[0], torch.arange(len(weights), device=weights.device)
    trials = int(min(2 + math.log(k), most_trials))
    # Made once: small results kept between large temporaries would splinter the heap until memory ran out.
    chosen, count = draw(weights, 1, rng).repeat(1, k), 1
    nearest = measure(chosen[:, :1])[:, 0]
    while count < k:
        going = sum(quota > count for quota in quotas)
        weights, nearest, each = weights[:going], nearest[:going], each[:going]
        # With few rows to spare, old distances would too often draw only rows that are seeds by now.
        most_picks = min(min(spare_rows[:going]) // 2, BLOCK_CELLS // (trials * weights.numel()))
        picks = max(1, min(k - count, count // 8, most_picks))
        candidates = draw(nearest.clamp(min=0) * weights, picks * trials, rng)
        winners = each.new_empty(picks, going)
        for best, distances in zip(winners, measure(candidates).split(trials, 1), strict=True):
            torch.argmin(torch.bmm(distances.clamp_(max=nearest[:, None]), weights[..., None])[..., 0], 1, out=best)
            nearest = distances[each, best]
        rivals = candidates.view(going, picks, trials)
        chosen[:going, count : count + picks] = rivals.gather(2, winners.T[..., None])[..., 0]
        count += picks
    return chosen


def _seed_groups(rows: Tensor, members: Tensor, weights: Tensor, *options: Any) -> Tensor:
    """Return the positions in `rows` of the seeds of G groups of M `members`."""
    weights = (weights / weights.mean(1, keepdim=True)).to(rows.dtype)
    return members.gather(1, greedy_seeds(measure_within(rows, members), weights, *options))


@singledispatch
def measure_within(rows: Any, members: Tensor) -> Measure:
    """Prepare to measure distances within each of G groups of M `members`."""
    groups = rows[members]
    # One outlier would drag a mean to where no digits are left. In deterministic mode CUDA refuses `median`.
    some = groups[:, :63].sort(1).values
    groups -= some[:, (some.shape[1] - 1) // 2, None]
    norms, each = groups.square().sum(2), torch.arange(len(groups), device=groups.device)[:, None]

    def measure(places: Tensor) -> Tensor:
        going = len(places)
        distances = torch.baddbmm(norms[:going, None], groups[each[:going], places], groups[:going].mT, alpha=-2)
        return distances.add_(norms[each[:going], places, None])

    return measure


SEEDINGS = {"k-means++": greedy_kmeans_plus_plus, "random": random_rows}

"""Take centers from where they help least to where they help most: to split a cluster, or onto a far row.

A center's *utility* is the inertia that its rows would gain without it, and so the cost of taking it away.
"""

import math

import torch
from torch import Tensor

from kmeans_lit.core.farthest import DISTANCE, LABEL
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.totals import on_sphere
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT

HALVES = 2 / math.pi  # of a Gaussian's variance along an axis, the share that lies between the means of its two halves
NEIGHBOR_CELLS = 2**22  # the most distances between centers that a relocation measures


def split_clusters(state: TrainingState, running: RunningStats, cost_ratio: float = 1) -> bool:
    """Pair the least useful centers with the clusters that gain most by a split, and move those for which that pays.

    A move pays if it costs less than `cost_ratio` times its gain. Tell whether there was any.
    """
    variances = running.variances()
    between = HALVES * variances  # the squared distance from a center to the mean of either half
    gains = between * running.averages[:, WEIGHT]
    if state.cosine:  # the halves' means lie inside the sphere, and are drawn apart on their way out to it
        lengths = (1 - running.mean_squares() / 2).clamp(min=0.1)
        between, gains = between / lengths**2, gains / lengths
    costs = running.averages[:, UTILITY] / cost_ratio
    hosts = _best(gains, costs, state.max_relocations)
    # A cluster that is worth splitting keeps its own center.
    moved = _cheapest(state.centers, costs.index_fill(0, hosts, torch.inf), gains[hosts])
    if len(hosts := hosts[: len(moved)]):
        shifts = running.directions(hosts) * between[hosts, None].sqrt().to(state.centers)
        both, halves = torch.cat([moved, hosts]), hosts.repeat(2)
        _move(state, both, state.centers[halves] + torch.cat([shifts, -shifts]), halves)
        running.counts[both], running.averages[both] = running.counts[halves] / 2, running.averages[halves] / 2
        running.averages[both, ERROR] = 0
        running.averages[both, UTILITY] += gains[halves]
        variances[both] = 0
    running.renew_axes((variances == 0).nonzero()[:, 0], state.inertia, state.rng(2))
    return len(moved) > 0


def adopt_far_rows(state: TrainingState, farthest: Tensor, costs: Tensor, shares: Tensor | float = 1) -> list[Tensor]:
    """Move the cheapest centers onto those of the `farthest` rows whose own error is above such a center's cost.

    Only these `shares` of the errors count. Return the centers that moved, the places of their rows, and their gains.
    """
    rows = farthest[:, :-EXTRAS]
    # Of rows that lie together, only the first gains much by a center.
    gaps = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
    gaps.masked_fill_(torch.ones_like(gaps, dtype=torch.bool).triu(), torch.inf)
    gains = shares * farthest[:, WEIGHT] * gaps.amin(1).minimum(farthest[:, DISTANCE])
    places = _best(gains, costs, state.max_relocations)
    moved = _cheapest(state.centers, costs, gains[places])
    places = places[: len(moved)]
    _move(state, moved, rows[places].to(state.centers), farthest[places, LABEL].long())
    return [moved, places, gains[places]]


def expendable(centers: Tensor, candidates: Tensor) -> Tensor:
    """Return the `candidates` in their order, less the nearest neighbor of any that is returned before it.

    Two centers that share a group of rows each look useless beside the other, and only one of them is.
    """
    some = candidates[: NEIGHBOR_CELLS // len(centers)]
    scores = torch.addmm(centers.square().sum(1), centers[some], centers.T, alpha=-2)
    neighbors = scores.scatter_(1, some[:, None], torch.inf).argmin(1)
    spared, kept = set[int](), list[int]()
    for place, (center, neighbor) in enumerate(torch.stack([some, neighbors], 1).tolist()):
        if center not in spared:
            spared.add(neighbor)
            kept.append(place)
    return torch.cat([some[kept], candidates[len(some) :]])


def _best(gains: Tensor, costs: Tensor, most: int) -> Tensor:
    """Return the places of the largest `gains`, from the top, for as long as each is above the next lowest cost."""
    best = gains.argsort(descending=True, stable=True)[: min(most, len(costs))]
    return best[gains[best] > costs.sort().values[: len(best)]]


def _cheapest(centers: Tensor, costs: Tensor, gains: Tensor) -> Tensor:
    """Return a center to give up for each of these descending `gains`, for as long as that pays."""
    cheapest = costs.argsort(stable=True)[: 2 * len(gains)]  # as many again may be spared
    cheapest = expendable(centers, cheapest)[: len(gains)] if len(gains) else cheapest
    return cheapest[costs[cheapest] < gains[: len(cheapest)]]


def _move(state: TrainingState, moved: Tensor, places: Tensor, hosts: Tensor) -> None:
    """Put the `moved` centers in their new places, which lie in the clusters of their `hosts`."""
    places = on_sphere(places, state.centers[hosts]) if state.cosine else places
    state.centers = state.centers.index_put((moved,), places)
    if state.router is not None:
        state.router = state.router.after_moving(moved, hosts)

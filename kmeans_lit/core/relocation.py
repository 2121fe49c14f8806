"""Take centers from where they help least to where they help most: to split a cluster, or onto a far row.

A center's *utility* is the inertia that its rows would gain without it, if no other center moved.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from kmeans_lit.core.devices import read, send
from kmeans_lit.core.farthest import DISTANCE, LABEL
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.state import Balance, Purpose, TrainingState
from kmeans_lit.core.totals import on_sphere
from kmeans_lit.kernels.base import EXTRAS, TINY, WEIGHT

HALVES = 2 / math.pi  # of a Gaussian's variance along an axis, the share that lies between the means of its two halves
COPIES = 1e-6  # of the rows' mean squared distance: a cluster with less of it holds copies of one row
NEIGHBOR_CELLS = 2**22  # the most distances between centers that a relocation measures


def split_clusters(state: TrainingState, running: RunningStats) -> bool:
    """Pair the least useful centers with the clusters that gain most by a split, and move those for which that pays.

    Tell whether there was any.
    """
    variances = running.variances()
    between = HALVES * variances  # the squared distance from a center to the mean of either half
    gains = between * running.averages[:, WEIGHT]
    if state.cosine:  # the halves' means lie inside the sphere, and are drawn apart on their way out to it
        lengths = (1 - running.mean_squares() / 2).clamp(min=0.1)
        between, gains = between / lengths**2, gains / lengths
    costs = _removal_costs(running.averages)
    worth = gains
    if state.balance is not None:
        merging, splitting = _imbalance_effects(running, state.balance)
        costs, worth = costs + merging, gains + splitting
    moved, hosts = _moves_that_pay(state.centers, costs, worth, state.max_relocations, splits=True)
    if len(moved):
        both, halves = torch.cat([moved, hosts]), hosts.repeat(2)
        shifts = running.directions(hosts) * between[hosts, None].sqrt().to(state.centers)
        _move(state, both, state.centers[halves] + torch.cat([shifts, -shifts]), halves)
        # Each center takes half of the host's rows. Its error and its axis are yet to be seen.
        weights, _, utilities = running.averages[halves].T / 2
        running.restart(both, running.counts[halves] / 2, weights, utilities + gains[halves])
        variances.index_fill_(0, both, 0)
    running.renew_axes(variances == 0, state.inertia, state.rng(Purpose.AXES))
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
    moved, places = _moves_that_pay(state.centers, costs, gains, len(gains), splits=False)
    _move(state, moved, rows[places].to(state.centers), farthest[places, LABEL].long())
    return [moved, places, gains[places]]


def expendable(centers: Tensor, candidates: Tensor, spared: Iterable[int] = ()) -> list[int]:
    """Return the `candidates` in their order, less the `spared` and the nearest neighbor of each that is returned.

    Two centers that share a group of rows each look useless beside the other, and only one of them is.
    """
    some, neighbors = candidates[: NEIGHBOR_CELLS // len(centers)], torch.full_like(candidates, -1)
    scores = torch.addmm(centers.square().sum(1), centers[some], centers.T, alpha=-2)
    neighbors[: len(some)] = scores.scatter_(1, some[:, None], torch.inf).argmin(1)
    spared, kept = set(spared), []
    for center, neighbor in zip(*torch.stack([candidates, neighbors]).tolist(), strict=True):
        if center not in spared:
            spared.add(neighbor)
            kept.append(center)
    return kept


def _removal_costs(averages: Tensor) -> Tensor:
    """Return what losing each center would cost, once its neighbors have adapted.

    The rows of a tight cluster all go to one neighbor, which then comes up to half of the way to meet them.
    """
    weights, errors, utilities = averages.T
    tightness = utilities / (utilities + errors).clamp(min=TINY)
    way = (weights / (weights + weights.mean()).clamp(min=TINY)).clamp(max=0.5)
    return utilities * (1 - tightness * way)


def _imbalance_effects(running: RunningStats, balance: Balance) -> tuple[Tensor, Tensor]:
    """Return, as inertia, what the clusters' sizes lose by each center's removal, and gain by each cluster's split."""
    weights, errors, _ = running.averages.T
    shares, unit = weights / weights.mean().clamp(min=TINY), balance.weight * errors.mean()

    def penalty(shares: Tensor) -> Tensor:
        return unit * (shares - shares.clamp(balance.least, balance.most)).square()

    merging = penalty(shares + 1) - penalty(shares)  # with a neighbor of a fair share
    splitting = penalty(shares) - 2 * penalty(shares / 2)
    # No center can part the copies of a row.
    return merging, splitting.where(errors > COPIES * shares * errors.mean(), -unit)


def _moves_that_pay(centers: Tensor, costs: Tensor, gains: Tensor, most: int, splits: bool) -> tuple[Tensor, Tensor]:
    """Pair the cheapest centers with the largest gains, for as long as a gain is above its cost. Return both places.

    If the gains are those of `splits` of the clusters, one that is worth splitting keeps its own center.
    """
    (lowest, cheapest), (highest, best) = costs.sort(stable=True), gains.sort(descending=True, stable=True)
    most = min(most, len(costs), len(gains))
    host_costs, lowest, highest, targets = read(costs, lowest[:most], highest[:most], best[:most])
    if not (count := int((lowest < highest).sum())):
        return cheapest[:0], best[:0]
    spared = targets[:count].tolist() if splits else []
    moved = torch.tensor(expendable(centers, cheapest[: 2 * count], spared)[:count], dtype=torch.long)
    count = int((host_costs[moved] < highest[: len(moved)]).sum())
    return send(moved[:count], centers.device), best[:count]


def _move(state: TrainingState, moved: Tensor, places: Tensor, hosts: Tensor) -> None:
    """Put the `moved` centers in their new places, which lie in the clusters of their `hosts`."""
    places = on_sphere(places, state.centers[hosts]) if state.cosine else places
    state.centers = state.centers.index_put((moved,), places)
    if state.router is not None:
        state.router = state.router.after_moving(moved, hosts)

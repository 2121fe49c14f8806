"""Take centers from where they help least to where they help most: to split a cluster, or onto a far row.

A center's *utility* is the inertia that its rows would gain without it, if no other center moved.
The host chooses the moves from a few numbers per cluster, since on a card each small operation is a launch.
"""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import picked, read, send
from kmeans_lit.core.farthest import DISTANCE, LABEL
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.state import Balance, Purpose, TrainingState
from kmeans_lit.kernels.base import EXTRAS, TINY, WEIGHT, on_sphere

HALVES = 2 / math.pi  # of a Gaussian's variance along an axis, the share that lies between the means of its two halves
COPIES = 1e-6  # of the rows' mean squared distance: a cluster with less of it holds copies of one row
NEIGHBORS = 4  # of a center that moves, among which two are likely to stay
NEIGHBOR_CELLS = 2**22  # the most distances between centers that a relocation measures


class Moves(NamedTuple):
    centers: Tensor  # that move
    targets: Tensor  # the place of each one's gain
    gains: Tensor
    heirs: Tensor  # each one's nearest neighbor, which takes over its rows. Only the first have one: see `_neighbors`.
    margins: Tensor  # the least squared distance that there can be from each heir to a center that stays


def split_clusters(state: TrainingState, running: RunningStats, on_host: RunningStats) -> bool:
    """Pair the least useful centers with the clusters that gain most by a split, and move those for which that pays.

    Tell whether there was any. All is decided on `running.on_host()`, which is then written back.
    """
    between = HALVES * on_host.variances()  # the squared distance from a center to the mean of either half
    gains = between * on_host.averages[:, WEIGHT]
    if state.cosine:  # the halves' means lie inside the sphere, and are drawn apart on their way out to it
        lengths = (1 - on_host.mean_squares() / 2).clamp(min=0.1)
        between, gains = between / lengths**2, gains / lengths
    costs = _removal_costs(on_host.averages)
    worth = gains
    if state.balance is not None:
        merging, splitting = _imbalance_effects(on_host, state.balance)
        costs, worth = costs + merging, gains + splitting
    moved, hosts, _, heirs, margins = _moves_that_pay(state.centers, costs, worth, state.max_relocations, splits=True)
    both, halves = torch.cat([moved, hosts]), hosts.repeat(2)
    if len(moved):
        steps = (between.sqrt() / on_host.lengths().clamp(min=TINY))[hosts, None]  # in lengths of the axis
        sources, steps = (send(part, state.centers.device) for part in (halves, torch.cat([steps, -steps])))
        places = state.centers[sources]
        _move(state, both, places.addcmul_(running.axes[sources], steps), halves)
        on_host.inherit(moved, heirs, margins)
        # Each center takes half of the host's rows. Its error and its axis are yet to be seen.
        weights, _, utilities = on_host.averages[halves].T / 2
        on_host.restart(both, on_host.counts[halves] / 2, weights, utilities + gains[halves])
        running.take_from_host(on_host)
    running.renew_axes((between == 0).index_fill_(0, both, True), state.inertia, state.rng(Purpose.AXES))
    return len(moved) > 0


def adopt_far_rows(state: TrainingState, farthest: Tensor, costs: Tensor, shares: Tensor | float = 1) -> Moves:
    """Move the cheapest centers onto those of the `farthest` rows whose own error is above such a center's cost.

    Only these `shares` of the errors count.
    """
    rows = farthest[:, :-EXTRAS]
    # Of rows that lie together, only the first gains much by a center.
    gaps = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
    gaps.masked_fill_(torch.ones_like(gaps, dtype=torch.bool).triu(), torch.inf)
    gains = shares * farthest[:, WEIGHT] * gaps.amin(1).minimum(farthest[:, DISTANCE])
    costs, gains, labels = read(costs, gains, farthest[:, LABEL])
    moves = _moves_that_pay(state.centers, costs, gains, len(gains), splits=False)
    state.centers = state.centers.clone()  # the caller's totals are about the old ones
    _move(state, moves.centers, picked(rows, moves.targets).to(state.centers), labels[moves.targets].long())
    return Moves(*(send(part, rows.device) for part in moves))


def expendable(centers: Tensor, candidates: Tensor) -> list[int]:
    """Return the `candidates` in their order, less the nearest neighbor of each that is returned."""
    candidates, neighbors = read(candidates, _neighbors(centers, candidates, 1)[0][:, 0])
    return candidates[_sparing(candidates, neighbors)].tolist()


def _sparing(candidates: Tensor, neighbors: Tensor, spared: Iterable[int] = ()) -> list[int]:
    """Return the places of the `candidates`, less the `spared` and the `neighbors` of each that is returned.

    Two centers that share a group of rows each look useless beside the other, and only one of them is.
    """
    staying, kept = set[int | None](spared), []
    for place, (center, neighbor) in enumerate(zip_longest(candidates.tolist(), neighbors.tolist())):
        if center not in staying:
            staying.add(neighbor)
            kept.append(place)
    return kept


def _neighbors(centers: Tensor, candidates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the nearest other centers and their distances, for as many first candidates as NEIGHBOR_CELLS allows."""
    some = candidates[: NEIGHBOR_CELLS // len(centers), None]
    points = centers[some]
    scores = torch.addmm(centers.square().sum(1), points[:, 0], centers.T, alpha=-2)
    neighbors = scores.scatter_(1, some, torch.inf).topk(count, largest=False).indices
    return neighbors, (centers[neighbors] - points).norm(dim=2)  # products may round otherwise in another process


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


def _moves_that_pay(centers: Tensor, costs: Tensor, gains: Tensor, most: int, splits: bool) -> Moves:
    """Pair the cheapest centers with the largest gains, for as long as a gain is above its cost.

    If the gains are those of `splits` of the clusters, one that is worth splitting keeps its own center.
    """
    most = min(most, len(costs), len(gains))
    count = int((np.sort(costs.numpy())[:most] < -np.sort(-gains.numpy())[:most]).sum())
    cheapest, (gains, targets) = costs.topk(min(3 * count, len(costs)), largest=False).indices, gains.topk(count)
    if not count:
        return Moves(centers=targets, targets=targets, gains=gains, heirs=targets, margins=gains)  # all empty
    found = _neighbors(centers, send(cheapest, centers.device), min(NEIGHBORS, len(centers) - 1))
    neighbors, distances = (part.cpu() for part in found)
    spared = targets.tolist() if splits else []
    places = torch.tensor(_sparing(cheapest, neighbors[:, 0], spared)[:count], dtype=torch.long)
    count = int((costs[cheapest[places]] < gains[: len(places)]).sum())
    moved, measured = cheapest[places[:count]], places[:count][places[:count] < len(neighbors)]
    heirs, margins = _heirs(moved, neighbors[measured], distances[measured].double())
    return Moves(moved, targets[:count], gains[:count], heirs, margins)


def _heirs(moved: Tensor, neighbors: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """Return each mover's nearest neighbor that stays, and by the triangle inequality the margin to the next one."""
    distances = distances.where(~torch.isin(neighbors, moved), distances[:, -1:])  # any other is at least that far
    nearest, order = (part[:, :2] for part in distances.sort(stable=True))
    return neighbors.gather(1, order)[:, 0], (nearest[:, -1] - nearest[:, 0]).square()


def _move(state: TrainingState, moved: Tensor, places: Tensor, hosts: Tensor) -> None:
    """Put the `moved` centers in their new places, which lie in the clusters of their `hosts`."""
    places = on_sphere(places, picked(state.centers, hosts)) if state.cosine else places
    state.centers[send(moved, places.device)] = places
    if state.router is not None:
        state.router = state.router.after_moving(moved, hosts)

"""Take centers from where they help least to where they help most."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kmeans_lit.core.farthest import LABEL, as_totals, refill
from kmeans_lit.core.routing import routes_of
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.totals import joined, means, squared_shifts
from kmeans_lit.kernels.base import ERROR, UTILITY, WEIGHT, Routes

BLOCK_CELLS = 2**20  # distances between centers held at once


class Moves(NamedTuple):
    moved: Tensor  # the centers that get new places
    places: Tensor
    hosts: Tensor  # for each, the cluster in which its place lies
    gain: float  # in inertia, before any neighbor adapts


def plan_moves(state: TrainingState, halves: Tensor, farthest: Tensor, cost_ratio: float) -> Moves:
    """Pair centers to give up with clusters to split, and put any other empty one on a far row.

    The gain of a split and the cost of a loss are both measured before the neighbors adapt, which understates the
    one and overstates the other. So a `cost_ratio` of 1 makes only sure moves, and a higher one also those that cost
    up to that many times their gain.
    """
    centers, totals = state.measured, joined(halves)
    empty = totals[:, WEIGHT] == 0
    given_up: list[int] = []
    split: list[int] = []
    gain, pairs = 0.0, centers.new_empty(0, 2, centers.shape[1])
    if state.most_moves:
        pairs, gains = best_splits(centers, halves, farthest, state.cosine)
        costs = totals[:, UTILITY].masked_fill(empty, -1)
        if (
            state.phase != Phase.EXPLORE and empty.any()
        ):  # the others' rows may have counted on those that are about to move
            costs.masked_fill_(~empty, torch.inf)
        gain_of, cost_of, taken = gains.tolist(), costs.clamp(min=0).tolist(), set[int]()
        cheapest_first = expendable(centers, costs, routes_of(state))
        for target in gains.argsort(descending=True, stable=True).tolist():
            if target in taken:
                continue
            taken.add(target)
            center = next((center for center in cheapest_first if center not in taken), None)
            if center is None or cost_ratio * gain_of[target] <= cost_of[center] or len(split) == state.most_moves:
                break
            taken.add(center)
            given_up.append(center)
            split.append(target)
            gain += gain_of[target] - cost_of[center]
    given, hosts = (torch.tensor(part, dtype=torch.long, device=totals.device) for part in (given_up, split))
    farthest = farthest[~torch.isin(farthest[:, LABEL].long(), hosts)]
    filled, donors = refill(totals, empty.index_fill(0, given, False).nonzero()[:, 0], farthest)
    places = [pairs[split, 0], pairs[split, 1], means(totals[filled], centers[filled], state.cosine)]
    return Moves(torch.cat([given, hosts, filled]), torch.cat(places), torch.cat([hosts, hosts, donors]), gain)


def make_moves(state: TrainingState, centers: Tensor, moves: Moves) -> Tensor:
    """Return `centers` with some in new places, where they start with no past and join their hosts' groups."""
    assert state.axes is not None and state.recent is not None
    centers, moved = centers.clone(), moves.moved
    centers[moved], state.axes[moved], state.recent[moved] = moves.places, state.random_axes(len(moved)), 0
    if state.groups is not None:
        state.groups[moved] = state.groups[moves.hosts]
    return centers


def best_splits(centers: Tensor, halves: Tensor, farthest: Tensor, cosine: bool) -> tuple[Tensor, Tensor]:
    """Return the K x 2 centers that each cluster would split into, and the inertia that this gains at once.

    A cluster splits into its halves, or else sheds a far row: one outlier barely tells in a half's mean.
    """

    def weigh(parts: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        pairs, (first, second) = means(parts, before[:, None], cosine), parts[..., WEIGHT].T
        gains = (first / (first + second) * second).nan_to_num() * squared_shifts(pairs[:, 0], pairs[:, 1], parts)
        return pairs, gains.clamp(max=parts[..., ERROR].sum(1))

    (pairs, gains), hosts, alone = weigh(halves, centers), farthest[:, LABEL].long(), as_totals(farthest)
    shed = weigh(torch.stack([joined(halves[hosts]) - alone, alone], 1), centers[hosts])
    for host, pair, gain in zip(hosts.tolist(), *shed, strict=True):
        if gain > gains[host]:
            pairs[host], gains[host] = pair, gain
    return pairs, gains


def expendable(centers: Tensor, utility: Tensor, routes: Routes | None = None) -> Iterator[int]:
    """Yield centers from the least useful up, but no neighbor of one yielded: each looks useless beside the other."""
    spared: set[int] = set()
    within_groups = None if routes is None else _neighbors_within_groups(centers, routes)
    norms = centers.square().sum(1)
    for block in utility.argsort(stable=True).to(centers.device).split(max(64, BLOCK_CELLS // 16 // len(centers))):
        if within_groups is None:
            neighbors = (norms - 2 * centers[block] @ centers.T).scatter_(1, block[:, None], torch.inf).argmin(1)
        else:
            neighbors = within_groups[block]
        for center, neighbor in zip(block.tolist(), neighbors.tolist(), strict=True):
            if center not in spared:
                spared.add(neighbor)
                yield center


def _neighbors_within_groups(centers: Tensor, routes: Routes) -> Tensor:
    """Return each center's nearest in its own group, which takes no K x K work."""
    neighbors, size = torch.empty_like(centers[:, 0], dtype=torch.long), routes.members.shape[1]
    for members in routes.members.long().split(max(1, BLOCK_CELLS // (size * max(size, centers.shape[1])))):
        points = centers[members] - centers[members[:, :1]]
        scores = (
            points.square().sum(2).masked_fill(members < 0, torch.inf)[:, None].baddbmm(points, points.mT, alpha=-2)
        )
        scores.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        neighbors[members[members >= 0]] = members.gather(1, scores.argmin(2))[members >= 0]
    return neighbors

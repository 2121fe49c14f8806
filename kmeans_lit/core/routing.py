"""Spare a row the centers that are far from it: group the centers, and find how many groups a row must probe."""

import math
from bisect import bisect_left

import torch
from torch import Tensor

from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.totals import means
from kmeans_lit.core.transfers import picked, send
from kmeans_lit.kernels.base import Assigner, Routes, totals_device
from kmeans_lit.kernels.torch import add_by_slot
from kmeans_lit.parallel.distributed import World

# Below either of these, sorting rows into groups takes the CPU kernel longer than scoring every center.
LEAST_ROUTED_K, LEAST_ROUTED_WORK = 1024, 20_000  # K, and K x (D + 4)
GROUPS_PER_ROOT = 3  # G over the square root of K. G + P K / G is least at sqrt(P), and embeddings need 5 to 10 probes.
TOLERATED_MISSES = 0.02  # the share by which routing may overstate the inertia. The result is 0.25% above exact passes.
GIVEN_MISSES = 1e-4  # likewise for given centers, which may be near their best. 0.002 left those up to 0.04% worse.
MOST_SCORED = 0.15  # of the centers. Token embeddings at 0.2 were routed, and ended 0.5% higher.
PROBES = (2, 3, 5, 7, 10, 14, 20, 28, 40)  # the last keeps rows without neighborhoods from N x K work
CHECKED_ROWS = 2048  # of which a miss of 2% is dozens


def pays_to_route(k: int, width: int) -> bool:
    return k >= LEAST_ROUTED_K and k * (width + 4) >= LEAST_ROUTED_WORK


def routes_of(state: TrainingState) -> Routes | None:
    if state.groups is None or state.anchors is None:
        return None
    order, sizes, places = _sort_into_groups(state.groups, len(state.anchors))
    members = torch.full((len(sizes), int(sizes.max())), -1, dtype=torch.int32)
    members[state.groups[order], places] = order.int()
    return Routes(picked(state.anchors, sizes > 0), send(members[sizes > 0], state.anchors.device), state.probes)


def needs_regrouping(state: TrainingState) -> bool:
    """Centers move most in the first steps, between passes, and after drifting rows."""
    if not state.probes or state.groups is None:
        return state.probes > 0
    if state.phase == Phase.FINISH:  # which keeps its routes, so that its passes can be compared
        return False
    if state.phase == Phase.STREAM and state.most_moves:
        return state.steps % 8 == 0
    return state.steps == 0 if state.passes else state.steps > 2 and state.steps.bit_count() == 1


def regroup(state: TrainingState, points: Tensor, weights: Tensor | None, kernel: type[Assigner], world: World) -> None:
    """Group the centers anew. Probe more groups until some of `points` lose little by it, or give routing up."""
    centers = state.measured
    if state.steps and state.shuffled and not centers.is_cpu and state.groups is not None:
        # Inside a pass of fair draws, the anchors only follow their groups, which the host need not wait for.
        # That changes the inertia by under 0.1%.
        groups = state.groups.unique(return_inverse=True)[1]
        state.anchors, state.groups = _group_means(centers, groups), groups
        return
    state.anchors, state.groups = _group(state, kernel)
    if world.size > 1:  # another thread count rounds otherwise
        anchors, state.groups = world.broadcast((state.anchors.cpu(), state.groups))
        state.anchors = send(anchors, centers.device)
    some = slice(None, None, max(1, len(points) * world.size // CHECKED_ROWS))

    def inertia(routes: Routes | None) -> float:
        distances = kernel(centers, None, routes).assign(points[some].contiguous(), tally=False).distances
        errors = distances.to(totals_device(points.device)).double() * (1 if weights is None else weights[some])
        return float(world.all_reduce(errors.sum())[0])

    routes, exact = routes_of(state), inertia(None)
    assert routes is not None
    size = float(state.groups.bincount().square().sum()) / len(centers)  # large groups are probed more often
    # Later on, fewer probes would raise the inertia that a pass meets, and so hide its progress.
    for probes in PROBES[0 if state.passes < 2 else bisect_left(PROBES, state.probes) :]:
        state.probes = probes
        if len(routes.anchors) + state.probes * size > MOST_SCORED * len(centers):
            break
        cheap = 2 * state.probes * size < len(routes.anchors)  # so strictness costs little
        allowed = (1 + (GIVEN_MISSES if state.starts_refining else TOLERATED_MISSES / (10 if cheap else 1))) * exact
        if state.probes == PROBES[-1] or inertia(routes._replace(probes=state.probes)) <= allowed:
            return
    state.anchors, state.groups, state.probes = None, None, 0


def _group(state: TrainingState, kernel: type[Assigner]) -> tuple[Tensor, Tensor]:
    """Cluster the centers, from the anchors that there are, and cut groups that come out too large."""
    centers = state.measured
    count = round(GROUPS_PER_ROOT * len(centers) ** 0.5)
    if state.anchors is None or state.groups is None:
        anchors, rounds = picked(centers, torch.from_numpy(state.rng(4).choice(len(centers), count, False))), 4
    else:  # the largest groups, so that cutting does not make ever more
        largest = state.groups.bincount(minlength=len(state.anchors)).argsort(descending=True, stable=True)
        anchors, rounds = picked(state.anchors, largest[:count].sort().values), 2
    for _ in range(rounds):
        groups, _, totals = kernel(anchors).assign(centers)
        anchors = means(totals[:, 0], anchors, cosine=False)
    groups, most = groups.cpu().long(), math.ceil(2 * len(centers) / count)
    while (sizes := groups.bincount()).max() > most:
        groups = _halve(centers, groups, sizes > most)
    groups = groups.unique(return_inverse=True)[1]
    return _group_means(centers, groups), groups


def _halve(centers: Tensor, groups: Tensor, chosen: Tensor) -> Tensor:
    """Cut each `chosen` group at its median along its principal axis."""
    inside = chosen[groups].nonzero()[:, 0]
    points, local = picked(centers, inside), groups[inside].unique(return_inverse=True)[1]
    points = points - picked(_group_means(points, local), local)
    along = points[:, 0] + points.sum(1)
    for _ in range(3):  # power iteration
        axes = torch.nn.functional.normalize(_group_means(points * along[:, None], local), dim=1)
        along = (points * picked(axes, local)).sum(1)
    by_axis = along.cpu().argsort(stable=True)
    order, sizes, places = _sort_into_groups(local[by_axis], 0)
    upper = by_axis[order][2 * places >= sizes[local[by_axis][order]]]
    return groups.index_put((inside[upper],), len(chosen) + local[upper])


def _group_means(points: Tensor, groups: Tensor) -> Tensor:
    sizes = groups.bincount()
    sums = points.new_zeros(len(sizes), points.shape[1])
    add_by_slot(sums, send(groups, points.device), points)
    return sums / send(sizes, points.device)[:, None]


def _sort_into_groups(groups: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the order that sorts by group, the groups' sizes, and in that order each one's place in its group."""
    (ranked, order), sizes = groups.sort(stable=True), groups.bincount(minlength=count)
    return order, sizes, torch.arange(len(groups)) - (sizes.cumsum(0) - sizes)[ranked]

"""Spare a row the centers that are far from it, as an IVF search does: it probes only the nearest groups of them."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import picked, read, send
from kmeans_lit.core.step import PointBatch
from kmeans_lit.core.totals import centers_after, lloyd_iterations
from kmeans_lit.kernels.base import Routes
from kmeans_lit.kernels.torch import add_by_slot

# Below either of these, sorting rows into groups takes the CPU kernel longer than scoring every center.
LEAST_ROUTED_K, LEAST_ROUTED_WORK = 1024, 20_000  # K, and K x (D + 4)
GROUPS_PER_ROOT = 3  # G over the square root of K. G + P K / G is least at sqrt(P), and embeddings need 5 to 10 probes.
TOLERATED_MISSES = 0.02  # the share by which routing may overstate the inertia
GIVEN_MISSES = 1e-4  # likewise for given centers, which may be near their best. 0.002 left those up to 0.04% worse.
MOST_SCORED = 0.15  # of the centers. Token embeddings at 0.2 were routed, and ended 0.5% higher.
PROBES = (2, 3, 5, 7, 10, 14, 20, 28, 40)  # the last keeps rows without neighborhoods from N x K work
CHECKED_ROWS, LEAST_CHECKED_ROWS = 2048, 512  # with fewer, misses of 2% may not show


@dataclass(frozen=True)
class Router:
    coarse_centers: Tensor  # G x D
    groups: Tensor  # K, on the host: each center's coarse center
    probes: int  # the groups that a row is scored against
    tolerated_misses: float

    @cached_property
    def routes(self) -> Routes:
        return routes_to_groups(self.coarse_centers, self.groups, self.probes)

    def after_moving(self, moved: Tensor, hosts: Tensor) -> "Router":
        """Return the router in which the `moved` centers have joined the groups of their `hosts`."""
        moved, hosts = read(moved, hosts)
        return replace(self, groups=self.groups.index_put((moved,), self.groups[hosts])) if len(moved) else self


def routes_to_groups(coarse_centers: Tensor, groups: Tensor, probes: int) -> Routes:
    numbers = groups.numpy()  # for arrays of this size, torch's threads cost more than they save
    sizes = np.bincount(numbers, minlength=len(coarse_centers))
    members = np.full((len(sizes), sizes.max()), -1, np.int32)
    members[numbers, places_in_clusters(numbers)] = np.arange(len(numbers))
    used = torch.from_numpy(sizes > 0)
    members_of_used = send(torch.from_numpy(members[used.numpy()]), coarse_centers.device)
    return Routes(coarse_centers if used.all() else picked(coarse_centers, used), members_of_used, probes)


def pays_to_route(k: int, width: int) -> bool:
    return k >= LEAST_ROUTED_K and k * (width + 4) >= LEAST_ROUTED_WORK


def first_router(centers: Tensor, sample: PointBatch, misses: float, rng: np.random.Generator) -> Router | None:
    seeds = picked(centers, torch.from_numpy(rng.choice(len(centers), _group_count(centers), replace=False)))
    return _tuned(_grouped(centers, seeds, sample, 3, misses), centers, sample)


def regroup(router: Router, centers: Tensor, batch: PointBatch, may_probe_fewer: bool = True) -> Router | None:
    """Return a router for centers that have moved, unless routing no longer pays."""
    # Cutting would make ever more groups, so beyond a margin only the largest are kept.
    largest = router.groups.bincount(minlength=len(router.coarse_centers)).argsort(descending=True, stable=True)
    seeds = picked(router.coarse_centers, largest[: _group_count(centers) * 6 // 5].sort().values)
    regrouped = _grouped(centers, seeds, batch, 1, router.tolerated_misses)
    may_probe_fewer = may_probe_fewer and batch.weighted_rows() >= LEAST_CHECKED_ROWS
    return _tuned(regrouped if may_probe_fewer else replace(regrouped, probes=router.probes), centers, batch)


def _group_count(centers: Tensor) -> int:
    return round(GROUPS_PER_ROOT * len(centers) ** 0.5)


def _grouped(centers: Tensor, seeds: Tensor, batch: PointBatch, iterations: int, misses: float) -> Router:
    """Cluster the centers, and cut groups that come out too large."""
    coarse = centers_after(lloyd_iterations(centers, None, seeds, batch.kernel, False), iterations)
    groups = batch.kernel(coarse).assign(centers, tally=False).labels.cpu().long()
    most = math.ceil(2 * len(centers) / _group_count(centers))
    while (sizes := groups.bincount()).max() > most:
        groups = halve(centers, groups, sizes > most)
    groups = groups.unique(return_inverse=True)[1]
    coarse = _group_means(centers, groups)
    if batch.world.size > 1:  # another thread count rounds otherwise
        coarse, groups = batch.world.broadcast((coarse.cpu(), groups))
    return Router(send(coarse, centers.device), groups, PROBES[0], misses)


def _tuned(router: Router, centers: Tensor, batch: PointBatch) -> Router | None:
    """Probe more groups until some rows of the batch lose little by it. Give up if that would score too many."""
    strict = router.tolerated_misses < TOLERATED_MISSES  # rarer misses take more rows to show
    some = batch.some(4 * CHECKED_ROWS if strict else CHECKED_ROWS)

    def inertia(routes: Routes | None) -> float:
        distances = batch.kernel(centers, routes=routes).assign(some.points, tally=False).distances
        return float(batch.world.all_reduce(some.errors(distances.double()).sum())[0])

    exact, groups = inertia(None), len(router.coarse_centers)
    size = float(router.groups.bincount().square().sum()) / len(centers)  # large groups are probed more often
    tuned = None
    for probes in PROBES[bisect_left(PROBES, router.probes) :]:
        if groups + probes * size > MOST_SCORED * len(centers):
            break
        routed = inertia(router.routes._replace(probes=probes))
        if probes == PROBES[-1] or routed <= (1 + router.tolerated_misses) * exact:
            tuned = replace(router, probes=probes)
            # While the probes cost less than scoring the groups does, a few more are worth their while.
            if probes * size >= groups or routed <= (1 + TOLERATED_MISSES / 10) * exact:
                break
    return tuned


def halve(points: Tensor, groups: Tensor, chosen: Tensor) -> Tensor:
    """Cut each `chosen` group at its median along its principal axis. The upper halves get the next numbers."""
    inside = chosen[groups].nonzero()[:, 0]
    points, local = picked(points, inside), groups[inside].unique(return_inverse=True)[1]
    points = points - picked(_group_means(points, local), local)
    along = points[:, 0] + points.sum(1)
    for _ in range(3):  # power iteration
        axes = torch.nn.functional.normalize(_group_means(points * along[:, None], local), dim=1)
        along = (points * picked(axes, local)).sum(1)
    by_axis = along.cpu().argsort(stable=True)
    places = torch.from_numpy(places_in_clusters(local[by_axis].numpy()))
    upper = by_axis[2 * places >= local.bincount()[local[by_axis]]]
    return groups.index_put((inside[upper],), len(chosen) + local[upper])


def _group_means(points: Tensor, groups: Tensor) -> Tensor:
    sizes = groups.bincount()
    sums = points.new_zeros(len(sizes), points.shape[1])
    add_by_slot(sums, send(groups, points.device), points)
    return sums / send(sizes, points.device)[:, None]


def places_in_clusters(labels: np.ndarray) -> np.ndarray:
    """Number the members of each cluster from 0, in their order."""
    sizes, places = np.bincount(labels), np.empty(len(labels), np.int64)
    order = labels.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable")  # short integers sort far quicker
    places[order] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places

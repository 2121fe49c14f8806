"""Spare a step most of the columns: it ranks the centers in their principal axes, and measures only the best few."""

from dataclasses import replace

import torch
from torch import Tensor

from kmeans_lit.core.devices import threads_for
from kmeans_lit.core.routing import LEAST_CHECKED_ROWS
from kmeans_lit.core.step import PointBatch
from kmeans_lit.kernels.base import Routes, Subspace
from kmeans_lit.kernels.torch.search import principal_subspace

TOLERATED_MISSES = 0.001  # the share by which a subspace may overstate the inertia


def choose_subspace(
    centers: Tensor, routes: Routes | None, batch: PointBatch, before: Subspace | None = None
) -> Subspace | None:
    """Return the narrowest subspace that saves the kernel time, and in which some rows of the batch lose little.

    It is no narrower than the one `before`, which stays if the batch is too small to judge by.
    """
    sizes = [size for size in _sizes_that_pay(centers, routes, batch) if before is None or size >= len(before.basis)]
    if not sizes and before is None:
        return None
    some = batch.some(2 * LEAST_CHECKED_ROWS)
    if some.weighted_rows() < LEAST_CHECKED_ROWS:
        return before
    if not sizes:
        return None
    with threads_for(0):  # another thread count rounds otherwise
        widest = principal_subspace(centers, sizes[-1])
    no_axes = torch.zeros_like(centers)
    best = some.step_totals(batch.kernel(centers, routes), no_axes)
    for size in sizes:
        subspace = replace(widest, basis=widest.basis[:size].clone())
        subspace = batch.world.broadcast(replace(subspace, alignment=_alignment(subspace, some, centers[best.labels])))
        found = some.step_totals(batch.kernel(centers, routes, subspace=subspace), no_axes)
        if found.inertia <= (1 + TOLERATED_MISSES) * best.inertia:
            return subspace
    return None


def _sizes_that_pay(centers: Tensor, routes: Routes | None, batch: PointBatch) -> list[int]:
    """All processes must try the same, though their CPUs may differ, and one with few rows has another kernel."""
    k, width = centers.shape
    scored = k if routes is None else len(routes.anchors) + routes.probes * k / len(routes.anchors)
    return max(batch.world.all_gather(batch.kernel.subspace_sizes(scored, width)), key=len)


def _alignment(subspace: Subspace, batch: PointBatch, nearest: Tensor) -> float:
    """Return the usual cosine between the rests of the points and of their `nearest` centers."""
    offsets = torch.cat(batch.world.all_gather(torch.stack([batch.points.float(), nearest])), 1) - subspace.origin
    with threads_for(0):
        rests = offsets - offsets @ subspace.basis.T @ subspace.basis
        return float(torch.cosine_similarity(*rests).nanmedian().nan_to_num().clamp(0, 1))

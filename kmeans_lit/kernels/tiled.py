"""The kernel in plain torch, for any device."""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assignment, rounding_slack, totals_device
from kmeans_lit.kernels.runs import add_by_slot

CPU_TILE_CELLS = 2**19  # a tile of scores stays in cache
GPU_TILE_CELLS = 2**25  # a tile's work outlasts its launches


def tiled_kernel(
    rows: Tensor, centers: Tensor, weights: Tensor | None = None, axes: Tensor | None = None, tally: bool = True
) -> Assignment:
    """See `Kernel`."""
    k, width = centers.shape
    sides = tally * (1 if axes is None else 2)
    labels = rows.new_empty(len(rows), dtype=torch.int32)
    distances = rows.new_empty(len(rows), dtype=torch.float32)
    totals = torch.zeros(k * sides, width + EXTRAS, dtype=torch.float64, device=totals_device(rows.device))
    tile_rows = max(256, (CPU_TILE_CELLS if rows.is_cpu else GPU_TILE_CELLS) // max(k, width + EXTRAS))
    with torch.autocast(rows.device.type, enabled=False):
        ranked = centers.double() if _ranks_in_float64(rows) else centers
        norms = ranked.square().sum(1)
        for start in range(0, len(rows), tile_rows):
            span = slice(start, start + tile_rows)
            tile = rows[span].float()
            nearest, margins = _nearest(tile.to(ranked.dtype), ranked, norms)
            residuals = tile - centers.index_select(0, nearest)
            errors = residuals.square().sum(1)
            labels[span], distances[span] = nearest, errors
            if tally:
                slots = nearest
                if axes is not None:
                    slots = 2 * nearest + ((residuals * axes.index_select(0, nearest)).sum(1) > 0)
                terms = torch.column_stack([tile, torch.ones_like(errors), errors, margins]).to(totals.device).double()
                add_by_slot(totals, slots.to(totals.device), terms if weights is None else terms * weights[span, None])
    return Assignment(labels, distances, totals.view(k, sides, width + EXTRAS))


def _ranks_in_float64(rows: Tensor) -> bool:
    """No global setting rounds a float64 product, and it leaves no unsure rows, which CUDA would wait to count."""
    cpu_precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return rows.is_cuda or (rows.is_cpu and cpu_precision not in ("none", "ieee"))


def _nearest(tile: Tensor, centers: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's nearest center, and how much farther (squared) the second-nearest is."""
    nearest, margins = _best_two(torch.addmm(norms, tile, centers.T, alpha=-2))
    if len(centers) == 1:
        margins.zero_()
    elif tile.dtype == torch.float32:
        unsure = (margins <= rounding_slack(tile.shape[1]) * (tile.square().sum(1) + norms[nearest])).nonzero()[:, 0]
        if len(unsure):
            left, right = (points.to(totals_device(tile.device)).double() for points in (tile[unsure], centers))
            closest, gaps = _best_two(torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist").square())
            nearest[unsure], margins[unsure] = closest.to(tile.device), gaps.float().to(tile.device)
    return nearest, margins.float()


def _best_two(scores: Tensor) -> tuple[Tensor, Tensor]:
    best, nearest = scores.min(1)
    return nearest, scores.scatter_(1, nearest[:, None], torch.inf).amin(1) - best

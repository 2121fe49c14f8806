"""The kernel in plain torch, for any device."""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assignment, rounding_slack, totals_device

TILE_CELLS = 2**19  # a tile of scores stays in a CPU's cache


def tiled_kernel(
    rows: Tensor, centers: Tensor, weights: Tensor | None = None, axes: Tensor | None = None, tally: bool = True
) -> Assignment:
    """See `Kernel`."""
    k, width = centers.shape
    sides = tally * (1 if axes is None else 2)
    labels = rows.new_empty(len(rows), dtype=torch.int32)
    distances = rows.new_empty(len(rows), dtype=torch.float32)
    totals = torch.zeros(k * sides, width + EXTRAS, dtype=torch.float64, device=totals_device(rows.device))
    tile_rows = max(256, TILE_CELLS // max(k, width))
    with torch.autocast(rows.device.type, enabled=False):
        norms = centers.square().sum(1)
        for start in range(0, len(rows), tile_rows):
            span = slice(start, start + tile_rows)
            tile = rows[span].float()
            nearest, margins = _nearest(tile, centers, norms)
            residuals = tile - centers[nearest]
            errors = residuals.square().sum(1)
            labels[span], distances[span] = nearest, errors
            if tally:
                slots = nearest if axes is None else 2 * nearest + ((residuals * axes[nearest]).sum(1) > 0)
                terms = torch.column_stack([tile, torch.ones_like(errors), errors, margins]).to(totals.device).double()
                totals.index_add_(0, slots.to(totals.device), terms if weights is None else terms * weights[span, None])
    return Assignment(labels, distances, totals.view(k, sides, width + EXTRAS))


def _nearest(tile: Tensor, centers: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's nearest center, and how much farther (squared) the second-nearest is."""
    nearest, margins = _best_two(torch.addmm(norms, tile, centers.T, alpha=-2))
    if len(centers) == 1:
        return nearest, torch.zeros_like(margins)
    unsure = (margins <= rounding_slack(tile.shape[1]) * (tile.square().sum(1) + norms[nearest])).nonzero()[:, 0]
    if len(unsure):
        exact = torch.cdist(tile[unsure].double(), centers.double(), compute_mode="donot_use_mm_for_euclid_dist")
        nearest[unsure], exact_margins = _best_two(exact.square())
        margins[unsure] = exact_margins.float()
    return nearest, margins


def _best_two(scores: Tensor) -> tuple[Tensor, Tensor]:
    best, nearest = scores.min(1)
    return nearest, scores.scatter_(1, nearest[:, None], torch.inf).amin(1) - best

"""Routed scoring in plain torch. No shape depends on the values, so the host never waits for a device."""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import Routes

PAIRS_PER_TILE = 64


def by_differences(rows: Tensor, centers: Tensor) -> Tensor:
    """Return all squared distances, slowly and with no cancellation."""
    return torch.cdist(rows, centers, compute_mode="donot_use_mm_for_euclid_dist").square()


def nearest_routed(rows: Tensor, centers: Tensor, routes: Routes, cells: int) -> tuple[Tensor, Tensor]:
    """Return the nearest center that each row is routed to, and its margin. Scores come about `cells` at a time."""
    (count, size), width = routes.members.shape, rows.shape[1]
    probes = min(routes.probes, count)
    parts = rows.split(max(1, cells // count))
    groups = torch.cat([_scores(part, routes.anchors).topk(probes, largest=False).indices for part in parts])
    pairs, owners, places = _sort_into_tiles(groups.flatten(), count)
    step = max(1, cells // (size * width + PAIRS_PER_TILE * (size + width)))
    found = [
        _two_nearest(rows[some_pairs // probes], centers, routes.members[some_owners].long())
        for some_pairs, some_owners in zip(pairs.split(step), owners.split(step), strict=True)
    ]
    labels, squares = (torch.cat(part).flatten(0, 1)[places].view(len(rows), -1) for part in zip(*found, strict=True))
    best, second = squares.topk(2, largest=False).values.unbind(1)
    nearest = labels.masked_fill(squares > best[:, None], len(centers)).amin(1)
    return nearest, (second - best).nan_to_num(0, 0)


def _sort_into_tiles(groups: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Deal (row, group) pairs into tiles of one group. Return each tile's pairs and group, and each pair's place."""
    ranked, order = groups.sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, device=groups.device))
    needed = (bounds.diff() + PAIRS_PER_TILE - 1) // PAIRS_PER_TILE
    shifts = (needed.cumsum(0) - needed) * PAIRS_PER_TILE - bounds[:-1]
    places = torch.arange(len(groups), device=groups.device) + shifts[ranked]
    most = min(len(groups), len(groups) // PAIRS_PER_TILE + count)
    pairs = order.new_zeros(most * PAIRS_PER_TILE).scatter_(0, places, order).view(most, PAIRS_PER_TILE)
    return pairs, groups[pairs[:, 0]], torch.empty_like(order).scatter_(0, order, places)


def _two_nearest(tiles: Tensor, centers: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two best members for each row of each tile, and their squared distances from differences."""
    scores = _scores(tiles, centers[members]).masked_fill_(members[:, None] < 0, torch.inf)
    first = scores.argmin(2)
    second = scores.scatter_(2, first[..., None], torch.inf).argmin(2)
    labels = torch.stack([members.gather(1, first), members.gather(1, second)], 2).clamp_min(0)
    squares = (tiles[:, :, None] - centers[labels]).square().sum(3)
    squares[..., 1].masked_fill_(first == second, torch.inf)  # a group of one
    return labels, squares


def _scores(rows: Tensor, centers: Tensor) -> Tensor:
    """Rank by a product only where a wider type absorbs its cancellation."""
    if rows.dtype == torch.float64 or rows.is_mps:
        return by_differences(rows, centers)
    origin = centers[..., :1, :].double()
    rows, centers = rows - origin, centers - origin
    return (rows @ centers.mT).mul_(-2).add_(centers.square().sum(-1).unsqueeze(-2))

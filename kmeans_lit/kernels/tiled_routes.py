"""Routed scoring in plain torch. No shape depends on the values, so the host never waits for a device."""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import Routes
from kmeans_lit.kernels.tiled_screen import Screen, by_differences, factors, least

PAIRS_PER_TILE = 64


def nearest_routed(
    rows: Tensor, centers: Tensor, prices: Tensor, routes: Routes, anchors: Screen | None, cells: int
) -> tuple[Tensor, Tensor]:
    """Return the nearest center that each row is routed to, and its margin. Scores come about `cells` at a time.

    Without a screen of the `anchors`, everything is scored by differences.
    """
    (count, size), width = routes.members.shape, rows.shape[1]
    probes = min(routes.probes, count)
    scores = (
        by_differences(part, routes.anchors) if anchors is None else anchors.scores(part)[0]
        for part in rows.split(max(1, cells // count))
    )
    groups = torch.cat([part.topk(probes, largest=False).indices for part in scores])
    pairs, owners, places = sort_into_tiles(groups.flatten(), count, PAIRS_PER_TILE)
    step = max(1, cells // (size * width + PAIRS_PER_TILE * (size + width)))
    found = [
        _two_nearest(rows[some_pairs // probes], centers, prices, routes.members[owner].long(), anchors is not None)
        for some_pairs, owner in zip(pairs.split(step), owners.split(step), strict=True)
    ]
    return best_of(*(torch.cat(part).flatten(0, 1)[places].view(len(rows), -1) for part in zip(*found, strict=True)))


def best_of(labels: Tensor, squares: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's first label with the least of `squares`, and its margin over the rest and the `others`."""
    best, place = squares.min(1, keepdim=True)
    second = torch.cat([squares.scatter(1, place, torch.inf), *others], 1).amin(1)
    return labels.where(squares == best, labels.gather(1, place)).amin(1), (second - best[:, 0]).nan_to_num(0, 0, 0)


def sort_into_tiles(groups: Tensor, count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Deal (row, group) pairs into tiles of one group.

    Return each tile's pairs, padded with -1, each tile's group, and each pair's place.
    """
    ranked, order = groups.int().sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, dtype=torch.int32, device=groups.device))
    needed = (bounds.diff() + size - 1) // size
    shifts = (needed.cumsum(0) - needed) * size - bounds[:-1]
    places = torch.arange(len(groups), device=groups.device) + shifts[ranked]
    most = min(len(groups), len(groups) // size + count)
    pairs = order.new_full([most * size], -1).scatter_(0, places, order).view(most, size)
    return pairs, groups[pairs[:, 0]], torch.empty_like(order).scatter_(0, order, places)


def _two_nearest(
    tiles: Tensor, centers: Tensor, prices: Tensor, members: Tensor, by_product: bool
) -> tuple[Tensor, Tensor]:
    """Return the two best members for each row of each tile, and their squared distances with prices."""
    points = centers[members]
    if by_product:  # a group is small beside its distance from the origin, so one of its members serves as that
        rows, points = tiles - points[:, :1], points - points[:, :1]
        scores = torch.baddbmm((points.square().sum(2) + prices[members])[:, None], *factors(rows, points), alpha=-2)
    else:
        scores = by_differences(tiles, points) + prices[members][:, None]
    places = least(scores.masked_fill_(members[:, None] < 0, torch.inf), 2)
    labels = members.gather(1, places.flatten(1)).view_as(places).clamp_min(0)
    squares = (tiles[:, :, None] - centers[labels]).square().sum(3) + prices[labels]
    squares[..., 1].masked_fill_(places[..., 0] == places[..., 1], torch.inf)  # a group of one
    return labels, squares

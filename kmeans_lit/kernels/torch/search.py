"""Screen, route and check in plain torch, by products that no global setting can coarsen.

A product's error grows with the lengths of its factors. So a row is taken relative to a center near it, its landmark,
whose distances to all centers are known from differences. That keeps tight clusters far from the origin apart.
Only for exact labels does a shape depend on the values, so that the host must wait for a device.
"""

from typing import Any

import torch
from torch import Tensor

from kmeans_lit.kernels.base import Routes, Subspace

LANDMARKS = 512
TABLE_CELLS = 2**25
LAUNCH_CELLS = 2**23  # of the table. From 2^24 distances on, ROCm's `cdist` fails or leaves some unwritten.
SHORTLIST = 4  # centers that a row measures by differences when the host must not wait
SCATTER = 2_654_435_761  # a prime above any K, whose multiples fall in no pattern that the centers' order could share
KEPT_BITS = {"tf32": 11, "bf16": 8}
PAIRS_PER_TILE = 64
CENTERS_PER_AXIS = 16  # the most that a subspace is fitted to


def by_differences(rows: Tensor, centers: Tensor) -> Tensor:
    """Return all squared distances, slowly and with no cancellation."""
    return torch.cdist(rows, centers, compute_mode="donot_use_mm_for_euclid_dist").square()


def middle(points: Tensor) -> Tensor:
    """Return about the median of each column. `median` is refused on CUDA when torch must be deterministic."""
    some = points[:: 1 + len(points) // 256]
    return some.sort(0).values[len(some) // 2].clone()


def principal_subspace(centers: Tensor, size: int) -> Subspace:
    """Return about the `size` leading axes of the centers, in their order, by two rounds of subspace iteration."""
    some, origin = centers[:: 1 + len(centers) // (CENTERS_PER_AXIS * size)], middle(centers[:: 1 + len(centers) // 64])
    offsets = some - origin
    # Far centers are drawn in, lest they drown the others, or overflow.
    peaks = offsets.abs().amax(1, keepdim=True)
    offsets /= peaks.clamp(min=max(4 * float(peaks.median()), 1e-30))
    basis = offsets[torch.arange(size) * SCATTER % len(offsets)].T
    for dtype in torch.float32, torch.float64:  # bounds need the last to be orthonormal
        basis = torch.linalg.qr((offsets.T @ (offsets @ basis)).to(dtype)).Q.float()
    return Subspace(origin, basis.T.contiguous())


def kept_bits(device: torch.device) -> int | None:
    """Return the bits to which torch's settings round the factors of a float32 product, or None if they do not."""
    backend: Any = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}.get(device.type)
    return None if backend is None else KEPT_BITS.get(backend.matmul.fp32_precision)


def factors(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return factors of `left @ right.mT`, cut into parts that are too short for torch to round, if it would."""
    if left.dtype == torch.float32 and (bits := kept_bits(left.device)):
        count = -(-22 // bits)
        lefts, rights = _parts(left, bits, count), _parts(right, bits, count)
        terms = [(i, order - i) for order in reversed(range(count)) for i in range(order + 1)]  # the smallest first
        left, right = torch.cat([lefts[i] for i, _ in terms], -1), torch.cat([rights[j] for _, j in terms], -1)
    return left, right.mT


def _parts(values: Tensor, bits: int, count: int) -> list[Tensor]:
    if count == 1:
        return [values]
    high = (values.view(torch.int32) & -(1 << 24 - bits)).view(torch.float32)
    return [high, *_parts(values - high, bits, count - 1)]


def least(scores: Tensor, count: int) -> Tensor:
    """Return the places of the `count` least scores, and overwrite those."""
    places = []
    for _ in range(count):
        places.append(scores.argmin(-1, keepdim=True))
        scores.scatter_(-1, places[-1], torch.inf)
    return torch.cat(places, -1)


class Screen:
    def __init__(self, centers: Tensor, prices: Tensor) -> None:
        self.centers, self.prices, self.origin, k = centers, prices, middle(centers), len(centers)
        chosen = torch.arange(min(k, LANDMARKS, 1 + TABLE_CELLS // k), device=centers.device) * SCATTER % k
        self.shifted, self.landmarks = centers - self.origin, centers.index_select(0, chosen)
        self.shifted_landmarks = self.landmarks - self.origin
        self.norms = self.shifted_landmarks.square().sum(1)
        parts = self.landmarks.split(max(1, LAUNCH_CELLS // k))
        self.table = torch.cat([by_differences(part, centers) for part in parts]).add_(prices)

    def scores(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the squared distances less a constant per row, and each row's gap to its landmark."""
        near = torch.addmm(self.norms, *factors(rows - self.origin, self.shifted_landmarks), alpha=-2).argmin(1)
        gaps = rows - self.landmarks.index_select(0, near)
        return self.table.index_select(0, near).addmm_(*factors(gaps, self.shifted), alpha=-2), gaps

    def shortlist(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the few best centers of each row, and their squared distances with prices."""
        labels = least(self.scores(rows)[0], min(SHORTLIST, len(self.centers)))
        return labels, (rows[:, None] - self.centers[labels]).square_().sum(2) + self.prices[labels]

    def exact(self, rows: Tensor, cells: int) -> Tensor:
        """Return the labels of float64 brute force. The host waits once, to count the centers in doubt."""
        (scores, gaps), width, limits = self.scores(rows), rows.shape[1], torch.finfo(rows.dtype)
        # The nearest center is within `far` of the row, and twice that of the landmark. Both scores may be off.
        gap, length = gaps.norm(dim=1), (rows - self.origin).norm(dim=1)
        far = gap.hypot((2 * self.prices.abs().amax()).sqrt())
        reach = scores.amin(1) + 4 * (width + 16) * limits.eps * (gap * length + 4 * far * far) + 100 * limits.tiny
        row, center = (scores > reach[:, None]).logical_not_().nonzero().unbind(1)
        step = 1 + cells // (4 * width)  # a few float64 copies take the room of one tile
        parts = zip(row.split(step), center.split(step), strict=True)
        squares = torch.cat([(rows[i].double() - self.centers[j]).square_().sum(1) + self.prices[j] for i, j in parts])
        best = squares.new_full([len(rows)], torch.inf).scatter_reduce_(0, row, squares, "amin")
        center = center.masked_fill(squares > best[row], len(self.centers) - 1)
        return row.new_full([len(rows)], len(self.centers) - 1).scatter_reduce_(0, row, center, "amin")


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
    pairs, owners, places = _sort_into_tiles(groups.flatten(), count, PAIRS_PER_TILE)
    step = max(1, cells // (size * width + PAIRS_PER_TILE * (size + width)))
    found = [
        _two_nearest(rows[some_pairs // probes], centers, prices, routes.members[owner].long(), anchors is not None)
        for some_pairs, owner in zip(pairs.split(step), owners.split(step), strict=True)
    ]
    return best_of(*(torch.cat(part).flatten(0, 1)[places].view(len(rows), -1) for part in zip(*found, strict=True)))


def best_of(labels: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's first label with the least of `squares`, and its margin over the rest."""
    best, place = squares.min(1, keepdim=True)
    second = squares.scatter(1, place, torch.inf).amin(1)
    return labels.where(squares == best, labels.gather(1, place)).amin(1), (second - best[:, 0]).nan_to_num(0, 0, 0)


def _sort_into_tiles(groups: Tensor, count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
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

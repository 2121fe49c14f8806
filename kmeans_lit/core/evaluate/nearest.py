"""Each point's n nearest centers: a product shortlists them, and differences in float64 rank the shortlist."""

from typing import Any

import torch
from torch import Tensor

from kmeans_lit.core.batch import without_autocast
from kmeans_lit.core.model import Model
from kmeans_lit.kernels.base import rounding_slack, totals_device
from kmeans_lit.kernels.sparse import SparseRows
from kmeans_lit.kernels.torch.search import kept_bits

CPU_TILE_CELLS = 2**21
GPU_TILE_CELLS = 2**25
LEAST_PRODUCT_ROWS = 128  # with fewer, reading the centers takes longer than multiplying them
SPARE = 1  # the center after the nth shows how near those left off the shortlist can be


@without_autocast()
def nearest_centers(
    model: Model, points: Tensor, n: int, first: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return each point's nearest centers, N x n in int32, and its squared distances to them. N x K is never held.

    The first column is `model.nearest(points)`, which a caller who has it passes as `first`. `points` may then be
    float64 even if the centers are not. Centers that tie come in order of their numbers. `n` is from 1 to K.
    """
    labels, squares = model.nearest(points) if first is None else first
    if n == 1 or not len(points):
        return labels[:, None].repeat(1, n), squares[:, None].repeat(1, n)
    if isinstance(points, SparseRows):
        return _nearest_to_sparse(model, points, n, labels, squares)
    device = totals_device(points.device)
    centers = model.state.centers.to(device)
    in_full = kept_bits(device) is None  # a global setting may let float32 products round
    nearest = torch.arange(n, device=device).repeat(len(points), 1)
    distances = torch.full(nearest.shape, 2.0, dtype=torch.float64, device=device)
    points, firsts = points.to(device), labels.to(device).long()
    # Under cosine a zero row is at right angles to every center, and keeps the answer above.
    left = points.any(1).nonzero()[:, 0] if model.scaler.cosine else torch.arange(len(points), device=device)
    dtype, length = centers.dtype if in_full else torch.float64, n + SPARE
    while len(left):
        search, unsure = _Search(centers, dtype, min(length, model.k)), []
        for rows in left.split(search.tile_rows):
            nearest[rows], distances[rows], sure = search.rank(points[rows], firsts[rows], n)
            unsure.append(rows[~sure])
        # What rounding left in doubt gets more digits, and then ever longer shortlists.
        left, dtype, length = torch.cat(unsure), torch.float64, length * (4 if dtype == torch.float64 else 1)
    distances = distances.to(squares.dtype).to(squares.device)
    distances[:, 0] = squares  # which the kernel rounded, perhaps to above the second
    return nearest.int().to(labels.device), distances.cummax(1).values


def sparse_squares(model: Model, points: Tensor) -> Tensor:
    """Return the N x K squared distances of sparse points, as float64 on the CPU."""
    kernel: Any = model.assigner_for(points)
    squares = torch.from_numpy(kernel.all_squares(points))
    if model.scaler.cosine:  # a zero row is at right angles to every center
        squares[~points.any(1).cpu()] = 2
    return squares


def _nearest_to_sparse(model: Model, points: Any, n: int, labels: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    """Its kernel measures in float64 anyway, and so needs no shortlist."""
    nearest, distances = torch.empty(len(points), n, dtype=torch.int32), squares.new_empty(len(points), n).cpu()
    for rows in torch.arange(len(points)).split(max(1, CPU_TILE_CELLS // model.k)):
        tile = sparse_squares(model, points[rows])
        tile, order = tile.scatter_(1, labels.cpu()[rows, None].long(), -1).sort(dim=1, stable=True)
        nearest[rows], distances[rows] = order[:, :n].int(), tile[:, :n].to(distances)
    distances[:, 0] = squares
    return nearest.to(labels.device), distances.cummax(1).values.to(squares.device)


class _Search:
    """Shortlists `length` centers by products in `dtype`."""

    def __init__(self, centers: Tensor, dtype: torch.dtype, length: int) -> None:
        self.centers, self.multiplied, self.length = centers, centers.to(dtype), length
        # Norms that are a little short make each score a lower bound, even if the point was rounded to `dtype`.
        self.shrink = 1 - 2 * rounding_slack(centers.shape[1], dtype)
        self.norms = self.shrink * self.multiplied.square().sum(1)
        cells = CPU_TILE_CELLS if centers.is_cpu else GPU_TILE_CELLS
        self.tile_rows = max(LEAST_PRODUCT_ROWS, cells // max(len(centers), length * centers.shape[1]))
        self.listed_rows = max(1, cells // 8 // (length * centers.shape[1]))  # on a CPU, these stay in cache

    def rank(self, points: Tensor, firsts: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the n nearest on the shortlist, their squared distances, and whether no other can be as near."""
        points = points.double()
        scores = torch.addmm(self.norms, points.to(self.norms.dtype), self.multiplied.T, alpha=-2)
        bounds, listed = scores.scatter_(1, firsts[:, None], -torch.inf).topk(self.length, largest=False, sorted=False)
        listed = listed.sort(1).values
        pieces = zip(points.split(self.listed_rows), listed.split(self.listed_rows), strict=True)
        squares = torch.cat([self._squares(*piece) for piece in pieces])
        squares, order = squares.masked_fill_(listed == firsts[:, None], -1).sort(dim=1, stable=True)
        beyond = bounds.amax(1) + self.shrink * points.square().sum(1)
        sure = ((squares[:, n - 1] < beyond) & beyond.isfinite()) | (self.length == len(self.centers))
        return listed.gather(1, order[:, :n]), squares[:, :n], sure

    def _squares(self, points: Tensor, listed: Tensor) -> Tensor:
        centers = self.centers.index_select(0, listed.flatten()).double().view(*listed.shape, -1)
        return centers.sub_(points[:, None]).square_().sum(2)

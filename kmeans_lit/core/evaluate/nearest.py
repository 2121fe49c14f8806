"""Distances beyond the label's: to the n nearest centers, and to all. Differences settle what products cannot."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import without_autocast
from kmeans_lit.core.model import Model
from kmeans_lit.core.stats import COMPILED_CELLS
from kmeans_lit.kernels.base import rounding_slack
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.kernels.torch import add_by_slot
from kmeans_lit.kernels.torch.search import kept_bits

CPU_TILE_CELLS = 2**21
GPU_TILE_CELLS = 2**25
LEAST_PRODUCT_ROWS = 128  # with fewer, reading the centers takes longer than multiplying them
SPARE = 1  # the center after the nth shows how near those left off the shortlist can be
CANCELLED = 1e-5  # a squared distance below this share of the point's squared length has lost five of its digits


@without_autocast()
def nearest_centers(
    model: Model, points: Tensor, n: int, first: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return each point's nearest centers, N x n in int32, and its squared distances to them. N x K is never held.

    The first column is `model.nearest(points)`, which a caller who has it passes as `first`. The distances then
    have its dtype, and not float64, and `points` may be float64 even if the centers are not. Centers that tie come in
    order of their numbers. `n` is from 1 to K.
    """
    kernel: Any = None if points.dtype == torch.float64 else model.assigner_for(points)
    if kernel is not None and 1 < n <= kernel.most_ranked:
        nearest, distances = kernel.nearest(points, n)
        if not distances[:, 0].sum().isfinite():
            model.nearest(points)  # which words the refusal
    else:
        labels, squares = model.nearest(points) if first is None else first
        if n == 1 or not len(points):
            return labels[:, None].repeat(1, n), (squares if first else squares.double())[:, None].repeat(1, n)
        rank = _rank_all if is_sparse(points) else _rank_shortlists
        nearest, distances = (part.to(labels.device) for part in rank(model, points, labels.long(), n))
    if first is not None:  # the kernel rounded it, perhaps to above the second
        distances[:, 0] = first[1]
        distances = distances.to(first[1]).cummax(1).values
    model.scaler.settle_zero_rows(points, distances, nearest := nearest.int())
    return nearest, distances


def exact_squares(
    points: Tensor, centers: Tensor, labels: Tensor, weights: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor:
    """Return the points' squared distances from their float64 centers. Add their weighted differences to `offsets`."""
    squares, labels = centers.new_empty(len(points)), labels.long()
    if weights is None or offsets is None:
        weights, offsets = squares[:0], centers[:0]
    if points.is_cpu and points.numel() >= COMPILED_CELLS:  # at a small K, torch would take longer than labelling did
        from kmeans_lit.kernels.cpu.simd import loadable
        from kmeans_lit.kernels.cpu.tally import measure_in_float64

        measure_in_float64(loadable(points), *(part.numpy() for part in (centers, labels, weights, offsets, squares)))
        return squares
    for span in _tiles(len(points), (CPU_TILE_CELLS if points.is_cpu else GPU_TILE_CELLS) // centers.shape[1]):
        residuals = centers.index_select(0, labels[span]).neg_().add_(points[span])
        squares[span] = residuals.square().sum(1)
        if len(offsets):
            add_by_slot(offsets, labels[span], residuals.mul_(weights[span, None]))
    return squares


def all_squares(model: Model, points: Any, origin: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield the points' float64 squared distances to all K centers, a tile of rows at a time."""
    if is_sparse(points):
        kernel: Any = model.assigner_for(points)
        spans = _tiles(len(points), CPU_TILE_CELLS // model.k)
        tiles: Iterator = ((span, torch.from_numpy(kernel.all_squares(points[span]))) for span in spans)
    else:
        tiles = squares_between(points, model.state.centers, origin)
    for span, squares in tiles:
        model.scaler.settle_zero_rows(points[span], squares)
        yield span, squares


def squares_between(points: Tensor, others: Tensor, origin: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield the squared distances between two sets of float64 points, a tile of the first at a time.

    They come from a product, and from differences where that cancels too many digits. An `origin` among the points
    keeps such pairs few.
    """
    width, cells = points.shape[1], CPU_TILE_CELLS // 8 if points.is_cpu else GPU_TILE_CELLS
    targets = others if origin is None else others - origin
    norms = targets.norm(dim=1, keepdim=True).square_()
    # [x, |x|^2, 1] . [-2c, 1, |c|^2] is the squared distance from x to c.
    factors = torch.cat([-2 * targets, torch.ones_like(norms), norms], 1).T
    for span in _tiles(len(points), max(LEAST_PRODUCT_ROWS, cells // max(len(others), width))):
        tile = points[span]
        probes = tile if origin is None else tile - origin
        lengths = probes.norm(dim=1, keepdim=True).square_()
        squares = _product(torch.cat([probes, lengths, torch.ones_like(lengths)], 1), factors)
        if not squares.amin() > CANCELLED * lengths.max():
            for pairs in (~(squares > CANCELLED * lengths)).nonzero().split(max(1, cells // width)):
                rows, columns = pairs.T
                squares[rows, columns] = (tile[rows] - others[columns]).square_().sum(1)
        yield span, squares


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In float64, NumPy's BLAS is the quicker on AMD's CPUs. Its threads would fight torch's, if that has several."""
    if left.is_cpu and torch.get_num_threads() == 1:
        with np.errstate(all="ignore"):  # an overflow is measured again, by differences
            return torch.from_numpy(left.numpy() @ right.numpy())
    return left @ right


def _tiles(count: int, size: int) -> Iterator[slice]:
    size = max(1, size)
    return (slice(start, start + size) for start in range(0, count, size))


def _rank_all(model: Model, points: Any, firsts: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """The kernel of sparse rows measures in float64 anyway, and so needs no shortlist."""
    nearest = torch.empty(len(points), n, dtype=torch.long)
    distances, firsts = torch.empty(nearest.shape, dtype=torch.float64), firsts.cpu()
    for span, squares in all_squares(model, points):
        nearest[span] = squares.scatter(1, firsts[span, None], -1).argsort(dim=1, stable=True)[:, :n]
        distances[span] = squares.gather(1, nearest[span])
    return nearest, distances


def _rank_shortlists(model: Model, points: Tensor, firsts: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """A product shortlists the centers, and differences in float64 rank the shortlist."""
    centers, nearest = model.state.centers, firsts.new_zeros(len(points), n)
    distances = torch.zeros_like(nearest, dtype=torch.float64)
    zero = model.scaler.zero_rows(points)  # which tie with every center, so no shortlist would do
    left = torch.arange(len(points), device=points.device) if zero is None else (~zero).nonzero()[:, 0]
    in_full = kept_bits(points.device) is None  # a global setting may let float32 products round
    dtype, length = centers.dtype if in_full else torch.float64, n + SPARE
    while len(left):
        search, unsure = _Search(centers, dtype, min(length, model.k)), []
        for rows in left.split(search.tile_rows):
            nearest[rows], distances[rows], sure = search.rank(points[rows], firsts[rows], n)
            unsure.append(rows[~sure])
        # What rounding left in doubt gets more digits, and then ever longer shortlists.
        left, dtype, length = torch.cat(unsure), torch.float64, length * (4 if dtype == torch.float64 else 1)
    return nearest, distances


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
        order = squares.masked_fill(listed == firsts[:, None], -1).argsort(dim=1, stable=True)
        squares = squares.gather(1, order)
        beyond = bounds.amax(1) + self.shrink * points.square().sum(1)
        sure = ((squares[:, n - 1] < beyond) & beyond.isfinite()) | (self.length == len(self.centers))
        return listed.gather(1, order[:, :n]), squares[:, :n], sure

    def _squares(self, points: Tensor, listed: Tensor) -> Tensor:
        centers = self.centers.index_select(0, listed.flatten()).double().view(*listed.shape, -1)
        return centers.sub_(points[:, None]).square_().sum(2)

"""The cheapest labelling of a sample that keeps the clusters' sizes within bounds."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kmeans_lit.kernels.torch import CPU_TILE_CELLS, GPU_TILE_CELLS
from kmeans_lit.variants.bounds.pairs import squares_between
from kmeans_lit.variants.bounds.transport import transport

OPTIONS = 4  # the centers that a row may move to in one flow. 10: the same inertia in twice the time
NEIGHBORS = 256  # that they are chosen from at large K. Among all of 4,096 that takes over three times as long.


class Bounds(NamedTuple):
    least: int
    most: int

    def scaled(self, rows: int, of: int) -> "Bounds":
        """Return the bounds for a sample of so many `rows`."""
        return Bounds(self.least * rows // of, -(-self.most * rows // of))


class Flow(NamedTuple):
    """All but the prices have an entry for each share of a row. Most rows go to one cluster whole."""

    rows: np.ndarray
    clusters: np.ndarray
    masses: np.ndarray
    squares: np.ndarray
    losses: np.ndarray  # beyond the squared distance to the row's first known center
    prices: np.ndarray  # K

    def labels(self, count: int) -> np.ndarray:
        """Return a cluster that each of `count` rows has a share in."""
        labels = np.zeros(count, np.int64)
        labels[self.rows] = self.clusters
        return labels

    def matrix(self, values: np.ndarray, count: int) -> csr_array:
        """Return a value per share as K x `count`."""
        return csr_array((values, (self.clusters, self.rows)), (len(self.prices), count))


def cheapest_flow(
    points: Tensor, masses: np.ndarray, centers: Tensor, prices: np.ndarray, known: list[np.ndarray], bounds: Bounds
) -> Flow:
    """Share out the points' whole `masses`. A point may go to the centers that are cheapest at the old `prices`.

    It may also go to its `known` ones, and does so to the first on a tie. The last is where it sat in the flow before:
    copies of a row all have the same cheapest centers, and only this keeps them spread over more.
    """
    # One more option makes sure that there is a solution: the points in their random order, cut into equal parts.
    # It also shows each center to a fair draw of the points, so that no price can fall far unnoticed.
    ends, k = masses.cumsum(), len(centers)
    parts = ends[-1] * np.arange(1, k + 1) // k
    cuts = np.union1d(ends[ends > 0], parts)
    order = known[0][ends.searchsorted(cuts)].argsort(kind="stable")  # a cluster's points lie together in memory
    rows = ends.searchsorted(cuts)[order]
    options = np.column_stack([*known, _options(points, known[0], centers, prices)])
    options = np.column_stack([options[rows], parts.searchsorted(cuts)[order]])
    squares = squares_between(points.cpu().numpy(), rows, centers.cpu().numpy(), options)
    sent, prices = transport(options, squares, np.diff(cuts, prepend=0)[order], *bounds, prices)
    shares = sent.nonzero()
    return Flow(
        rows[shares[0]], options[shares], sent[shares], squares[shares], (squares - squares[:, :1])[shares], prices
    )


def _options(points: Tensor, homes: np.ndarray, centers: Tensor, prices: np.ndarray) -> np.ndarray:
    """Return each point's cheapest centers. Of many, it scores only those that are cheapest for its home's center."""
    bases = centers.square().sum(1) + torch.from_numpy(prices).to(centers)
    if len(centers) <= 2 * NEIGHBORS:
        return _cheapest(points, centers, bases, min(OPTIONS, len(centers))).cpu().numpy()
    order = torch.from_numpy(homes.argsort(kind="stable")).to(points.device)
    found = centers.new_empty(len(points), OPTIONS, dtype=torch.long)
    members = order.split(np.bincount(homes, minlength=len(centers)).tolist())
    for rows, near in zip(members, _cheapest(centers, centers, bases, NEIGHBORS), strict=True):
        found[rows] = near[_cheapest(points[rows], centers[near], bases[near], OPTIONS)]
    return found.cpu().numpy()


def _cheapest(points: Tensor, centers: Tensor, bases: Tensor, count: int) -> Tensor:
    tile = max(256, (CPU_TILE_CELLS if centers.is_cpu else GPU_TILE_CELLS) // len(centers))
    found = centers.new_empty(len(points), count, dtype=torch.long)
    for some, part in zip(points.split(tile), found.split(tile), strict=True):
        part[:] = torch.addmm(bases, some.to(centers), centers.T, alpha=-2).topk(count, largest=False).indices
    return found

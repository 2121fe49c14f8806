"""The cheapest labelling of a sample that keeps the clusters' sizes within bounds."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kmeans_lit.core.evaluate.nearest import squares_between
from kmeans_lit.kernels.cpu import NumbaAssigner
from kmeans_lit.kernels.cpu.jit import compiled
from kmeans_lit.variants.bounds.transport import transport

OPTIONS = 4  # the centers that a row may move to in one flow. 10: the same inertia in twice the time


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

    It may also go to its `known` ones, and does so to the first on a tie. The last is its label in the flow before:
    copies of a row all have the same cheapest centers, and only this keeps them spread over more.
    """
    # One more option makes sure that there is a solution: the points in their random order, cut into equal parts.
    # It also shows each center to a fair draw of the points, so that no price can fall far unnoticed.
    ends, k = masses.cumsum(), len(centers)
    parts = ends[-1] * np.arange(1, k + 1) // k
    cuts = np.union1d(ends[ends > 0], parts)
    rows, pieces, fallbacks = ends.searchsorted(cuts), np.diff(cuts, prepend=0), parts.searchsorted(cuts)
    order = known[0][rows].argsort(kind="stable")  # so that a cluster's points lie together in memory
    rows, pieces, fallbacks = rows[order], pieces[order], fallbacks[order]

    cheapest = _options(points.cpu(), centers.cpu(), torch.from_numpy(prices)).numpy()
    options = np.column_stack([np.column_stack([*known, cheapest])[rows], fallbacks])
    squares = paired_squares(points.cpu().numpy(), rows, centers.cpu().numpy(), options)
    sent, prices = transport(options, squares, pieces, *bounds, prices)
    shares, losses = sent.nonzero(), squares - squares[:, :1]
    return Flow(rows[shares[0]], options[shares], sent[shares], squares[shares], losses[shares], prices)


def _options(points: Tensor, centers: Tensor, prices: Tensor) -> Tensor:
    """Return each point's cheapest centers."""
    count = min(OPTIONS, len(centers))
    if centers.dtype == torch.float32:
        return NumbaAssigner(centers, prices=prices).nearest(points, count)[0]
    tiles = squares_between(points, centers)
    return torch.cat([squares.add_(prices).topk(count, largest=False).indices.int() for _, squares in tiles])


@compiled()
def paired_squares(points: np.ndarray, rows: np.ndarray, centers: np.ndarray, options: np.ndarray) -> np.ndarray:
    """Return the squared distances from each of points[rows] to its M x C `options` among the centers."""
    squares = np.empty(options.shape)
    for at in range(len(rows)):
        for slot in range(options.shape[1]):
            squares[at, slot] = squared_distance(points[rows[at]], centers[options[at, slot]])
    return squares


@compiled()
def squared_distance(point: np.ndarray, center: np.ndarray) -> float:
    total = point.dtype.type(0)
    for d in range(len(point)):
        total += (point[d] - center[d]) * (point[d] - center[d])
    return np.float64(total)

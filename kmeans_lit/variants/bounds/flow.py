"""The cheapest labelling of a sample that keeps the clusters' sizes within bounds."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kmeans_lit.core.evaluate.nearest import squares_between
from kmeans_lit.kernels.cpu import NumbaAssigner
from kmeans_lit.kernels.cpu.jit import compiled
from kmeans_lit.variants.bounds.transport import TIE, transport

OPTIONS = 4  # the centers that a row is offered in one round. 10: the same inertia in twice the time
MOST_ROUNDS = 4
TOLERATED_GAP = 1e-3  # the share of a flow's cost that centers which were not on offer might still save
CHECKED_ROWS = 2**15  # that estimate it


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
    """Share out the points' whole `masses`. A point may go to its cheapest centers, at first by the old `prices`.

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

    points, centers = points.cpu(), centers.cpu()
    options = np.column_stack([np.column_stack(known)[rows], fallbacks])
    some = slice(None, None, 1 + len(rows) // CHECKED_ROWS)
    # Column generation. A price that a flow has changed by much is wrong for the points that were not offered its
    # center, and a pass by such prices could send most rows to one cluster.
    for _ in range(MOST_ROUNDS):
        options = np.hstack([options, _cheapest(points, centers, prices)[rows]])
        squares = paired_squares(points.numpy(), rows, centers.numpy(), options)
        sent, prices = transport(options, squares, pieces, *bounds, prices)
        costs, rounding = (sent[some] * squares[some]).sum(), TIE * pieces[some] @ squares[some].max(1)
        paid = costs + (sent[some] * prices[options[some]]).sum()
        gap = paid - pieces[some] @ _least_costs(points[rows[some]], centers, prices)
        if gap <= TOLERATED_GAP * costs + rounding:
            break
    shares, losses = sent.nonzero(), squares - squares[:, :1]
    return Flow(rows[shares[0]], options[shares], sent[shares], squares[shares], losses[shares], prices)


def _least_costs(points: Tensor, centers: Tensor, prices: np.ndarray) -> np.ndarray:
    """Return each point's least squared distance plus price."""
    cheapest = _cheapest(points, centers, prices)
    return (paired_squares(points.numpy(), np.arange(len(points)), centers.numpy(), cheapest) + prices[cheapest]).min(1)


def _cheapest(points: Tensor, centers: Tensor, prices: np.ndarray) -> np.ndarray:
    """Return each point's cheapest centers."""
    count, added = min(OPTIONS, len(centers)), torch.from_numpy(prices)
    if centers.dtype == torch.float32:
        return NumbaAssigner(centers, prices=added).nearest(points, count)[0].numpy()
    tiles = squares_between(points, centers)
    return torch.cat([squares.add_(added).topk(count, largest=False).indices.int() for _, squares in tiles]).numpy()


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

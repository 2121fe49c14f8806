"""Labels for the fitted rows that meet the bounds exactly, from a stream."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.model import Model
from kmeans_lit.kernels.base import Assigner
from kmeans_lit.kernels.cpu.jit import compiled
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.bounds.flow import paired_squares, squared_distance

CHOICE = 256  # rows looked at for each that must move, at most, so that copies of a row cost no N x K work
ROUNDING = 1e-6  # of a squared distance in float32


class Quotas(NamedTuple):
    """Each is a number of rows that must move from a source cluster to a target. They are sorted by source."""

    sources: np.ndarray
    targets: np.ndarray
    counts: np.ndarray
    losses: np.ndarray  # the most that one of them should add to the inertia

    @classmethod
    def merged(cls, sources: np.ndarray, targets: np.ndarray, counts: np.ndarray, losses: np.ndarray) -> "Quotas":
        away = sources != targets
        pairs, quotas = np.unique(np.column_stack([sources, targets])[away], axis=0, return_inverse=True)
        most = np.full(len(pairs), -np.inf)
        np.maximum.at(most, quotas, losses[away])
        return cls(pairs[:, 0].copy(), pairs[:, 1].copy(), np.bincount(quotas, counts[away]).astype(np.int64), most)


class BoundedLabels:
    """Labels by prices, and then fills the `quotas`. It needs the batches in which the prices gave these `sizes`, once.

    A row moves if it loses no more than it should. A cluster that falls behind gives up the rows of the batch that
    lose least, so its last row fills its quotas at the latest, however the rows are ordered.
    """

    def __init__(self, model: Model, priced: Assigner, sizes: np.ndarray, quotas: Quotas, world: World) -> None:
        self.model, self.priced, self.world, self.quotas, self.unseen = model, priced, world, quotas, sizes
        self.centers = model.state.centers.cpu().numpy()
        # The moves that may be left per unseen row: none is forced in the first half of a cluster's rows.
        self.patience = np.minimum(1, 2 * self._leaving() / np.maximum(1, sizes))

    def __call__(self, batch: Batch, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return labels and squared distances. A row that was not fitted gets its nearest center."""
        model, host = self.model, points.to("cpu", self.model.state.centers.dtype).numpy()
        labels = self.priced.assign(points, tally=False).labels.cpu().numpy().astype(np.int64)
        fitted = torch.zeros(len(points), dtype=torch.bool)
        fitted[batch.fitted()] = True
        for rank in range(self.world.size):  # by turns, since each uses up quotas
            mine = self._move(host, labels, np.flatnonzero(fitted)) if rank == self.world.rank else None
            counts, self.unseen = self.world.all_gather(mine)[rank]  # type: ignore[misc]
            self.quotas = self.quotas._replace(counts=counts)
        if not fitted.all():
            labels[~fitted.numpy()] = model.nearest(points[~fitted])[0].cpu().numpy()
        paired = paired_squares(host, np.arange(len(host)), self.centers, labels[:, None].copy())
        model.scaler.settle_zero_rows(points, squares := torch.from_numpy(paired[:, 0]).to(model.state.centers))
        return torch.from_numpy(labels).int().to(points.device), squares

    def _move(self, points: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Change the `labels` of some of these rows. Return the quotas' counts that are left, and the unseen rows."""
        (sources, targets, counts, losses), k, before = self.quotas, len(self.centers), labels[rows]
        unseen, firsts = self.unseen - np.bincount(before, minlength=k), sources.searchsorted(np.arange(k + 1))
        _move_cheap_rows(points, rows, self.centers, labels, firsts, targets, counts, losses)

        rows = rows[labels[rows] == before]
        sizes = np.bincount(labels[rows], minlength=k)
        staying, due = np.split(rows[labels[rows].argsort(kind="stable")], sizes.cumsum()), self._due(sizes, unseen)
        for quota in np.flatnonzero(due)[due[due > 0].argsort(kind="stable")]:  # small ones choose first
            source, target = sources[quota], targets[quota]
            some = staying[source][: CHOICE * (due[quota] + 1)]
            squares = paired_squares(points, some, self.centers, np.tile([source, target], (len(some), 1)))
            chosen = np.diff(squares)[:, 0].argsort(kind="stable")[: due[quota]]
            labels[some[chosen]], staying[source] = target, np.delete(staying[source], chosen)
        return counts - due, unseen

    def _due(self, sizes: np.ndarray, unseen: np.ndarray) -> np.ndarray:
        """Return how much of each quota must be filled from a batch, which has so many rows of each cluster."""
        sources, counts, leaving = self.quotas.sources, self.quotas.counts, self._leaving()
        overdue = (leaving - np.ceil(self.patience * unseen).astype(np.int64)).clip(0, sizes)[sources]
        # A cluster's overdue rows are shared among its quotas by their counts. Rounding running totals loses none.
        ends, total = counts.cumsum() - (leaving.cumsum() - leaving)[sources], np.maximum(1, leaving[sources])
        return ends * overdue // total - (ends - counts) * overdue // total

    def _leaving(self) -> np.ndarray:
        return np.bincount(self.quotas.sources, self.quotas.counts, len(self.centers)).astype(np.int64)


@compiled()
def _move_cheap_rows(
    points: np.ndarray, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray,
    firsts: np.ndarray, targets: np.ndarray, counts: np.ndarray, losses: np.ndarray,
) -> None:  # fmt: skip
    """Relabel the rows that can move within a quota's loss, until its count is used up.

    Cluster j has the quotas from firsts[j] to firsts[j + 1].
    """
    for row in rows:
        source = labels[row]
        staying = squared_distance(points[row], centers[source])
        for quota in range(firsts[source], firsts[source + 1]):
            if not counts[quota]:
                continue
            if squared_distance(points[row], centers[targets[quota]]) * (1 - ROUNDING) - staying <= losses[quota]:
                labels[row], counts[quota] = targets[quota], counts[quota] - 1
                break

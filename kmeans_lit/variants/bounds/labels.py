"""Labels for the fitted rows that meet the bounds exactly, from a stream."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.model import Model
from kmeans_lit.kernels.base import Assigner
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.bounds.pairs import move_cheap_rows, squares_between

CHOICE = 256  # rows looked at for each that must move, at most, so that copies of a row cost no N x K work


class Moves(NamedTuple):
    """So many rows are to go from each source to its target. They are sorted by source."""

    sources: np.ndarray
    targets: np.ndarray
    counts: np.ndarray
    losses: np.ndarray  # the most that one of them should add to the inertia

    @classmethod
    def merged(cls, sources: np.ndarray, targets: np.ndarray, counts: np.ndarray, losses: np.ndarray) -> "Moves":
        away = sources != targets
        pairs, moves = np.unique(np.column_stack([sources, targets])[away], axis=0, return_inverse=True)
        np.maximum.at(most := np.full(len(pairs), -np.inf), moves, losses[away])
        return cls(pairs[:, 0].copy(), pairs[:, 1].copy(), np.bincount(moves, counts[away]).astype(np.int64), most)


class BoundedLabels:
    """Labels by prices, and then makes the `moves`. It needs the batches in which the prices gave these `sizes`, once.

    A row moves if it loses no more than it should. A cluster that falls behind gives up the rows of the batch that
    lose least, so its last row completes its moves at the latest, however the rows are ordered.
    """

    def __init__(self, model: Model, priced: Assigner, sizes: np.ndarray, moves: Moves, world: World) -> None:
        self.model, self.priced, self.world, self.moves, self.unseen = model, priced, world, moves, sizes
        self.centers = model.state.centers.cpu().numpy()
        # The moves that may be left per unseen row: none is forced in the first half of a cluster's rows.
        self.patience = np.minimum(1, 2 * self._leaving() / np.maximum(1, sizes))

    def __call__(self, batch: Batch, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return labels and squared distances. A row that was not fitted gets its nearest center."""
        model, host = self.model, points.to("cpu", self.model.state.centers.dtype).numpy()
        labels = self.priced.assign(points, tally=False).labels.cpu().numpy().astype(np.int64)
        fitted = torch.zeros(len(points), dtype=torch.bool)
        fitted[batch.fitted()] = True
        for rank in range(self.world.size):  # by turns, since each uses up moves
            mine = self._move(host, labels, np.flatnonzero(fitted)) if rank == self.world.rank else None
            counts, self.unseen = self.world.all_gather(mine)[rank]  # type: ignore[misc]
            self.moves = self.moves._replace(counts=counts)
        if not fitted.all():
            labels[~fitted.numpy()] = model.nearest(points[~fitted])[0].cpu().numpy()
        squares = squares_between(host, np.arange(len(host)), self.centers, labels[:, None].copy())[:, 0]
        if model.scaler.cosine:  # a zero row is at right angles to every center
            squares[~host.any(1)] = 2
        return torch.from_numpy(labels).int().to(points.device), torch.from_numpy(squares).to(model.state.centers)

    def _move(self, points: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Change the `labels` of some of these rows. Return the moves' counts that are left, and the unseen rows."""
        (sources, targets, counts, _), k, before = self.moves, len(self.centers), labels[rows]
        unseen = self.unseen - np.bincount(before, minlength=k)
        move_cheap_rows(points, rows, self.centers, labels, sources.searchsorted(np.arange(k + 1)), *self.moves[1:])
        rows = rows[labels[rows] == before]
        sizes, leaving = np.bincount(labels[rows], minlength=k), self._leaving()
        overdue = (leaving - np.ceil(self.patience * unseen).astype(np.int64)).clip(0, sizes)
        # A cluster's overdue rows are shared among its moves by their counts. Rounding running totals loses none.
        ends = counts.cumsum() - (leaving.cumsum() - leaving)[sources]  # within each cluster's moves
        first, last = (end * overdue[sources] // np.maximum(1, leaving[sources]) for end in (ends - counts, ends))
        due, staying = last - first, np.split(rows[labels[rows].argsort(kind="stable")], sizes.cumsum())
        for move in np.flatnonzero(due)[due[due > 0].argsort(kind="stable")]:  # small moves are the choosiest
            source, target = sources[move], targets[move]
            some = staying[source][: CHOICE * (due[move] + 1)]
            squares = squares_between(points, some, self.centers, np.tile([source, target], (len(some), 1)))
            chosen = np.diff(squares)[:, 0].argsort(kind="stable")[: due[move]]
            labels[some[chosen]], staying[source] = target, np.delete(staying[source], chosen)
        return counts - due, unseen

    def _leaving(self) -> np.ndarray:
        return np.bincount(self.moves.sources, self.moves.counts, len(self.centers)).astype(np.int64)

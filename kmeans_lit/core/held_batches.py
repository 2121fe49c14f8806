"""A sample from a user's own loader, which may be an endless stream or one that can be read only once."""

import math

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.state import Purpose
from kmeans_lit.core.stats import DatasetStats, Moments
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import SparseRows, nonzeros_per_row
from kmeans_lit.parallel.distributed import World


class HeldBatches:
    """Holds rows back until there are enough to choose starting centers from. Every process holds all of them."""

    def __init__(self, parts: list[tuple[Tensor, Tensor]] | None = None) -> None:
        self.parts: list[tuple[Tensor, Tensor]] = []  # rows, and their weights, all above 0
        self.count, self._entries = 0, 0.0
        self.nonzeros: float | None = None  # per row, if any are sparse
        self._hold([(as_tensor(rows), weights) for rows, weights in parts or []])

    def add(self, batch: Batch, world: World) -> int:
        weights = batch.weights_or_ones().cpu()
        # Indexing copies, and the loader may fill the same memory again.
        parts = world.all_gather((batch.rows.cpu()[weights > 0], weights[weights > 0]))
        for part in parts:
            _require_finite(Moments.of(*part))
        self._hold(parts)
        return self.count

    def survey(self, seed: int, whole: bool) -> tuple[DatasetStats, Batch]:
        """Return what the rows show, and the rows in random order."""
        rows, weights = (torch.cat(list(map(as_tensor, parts))) for parts in zip(*self.parts, strict=True))
        moments, weight = Moments.of(rows, weights), float(weights.sum())
        _require_finite(moments)
        count = len(rows) if whole else 2 * len(rows)  # a stream's length is unknown; this only guides the effort
        order = torch.from_numpy(np.random.default_rng([seed, Purpose.SHUFFLING]).permutation(len(rows)))
        survey = DatasetStats(
            count, math.inf, *moments.mean_and_deviation(weight), shuffled=False, nonzeros=nonzeros_per_row(rows)
        )
        return survey, Batch(rows, weights).select(order)

    def _hold(self, parts: list[tuple[Tensor, Tensor]]) -> None:
        for rows, weights in parts:
            self.count += len(rows)
            if isinstance(rows, SparseRows):
                self._entries += rows.csr.nnz
                self.nonzeros, rows = self._entries / max(1, self.count), rows.as_coo()  # which a checkpoint can hold
            self.parts.append((rows, weights))


def _require_finite(moments: Moments) -> None:
    if not (finite := np.isfinite(moments.squares)).all():
        raise UserError(f"Column {int(finite.argmin())} of the loader's first batches holds NaN or an infinity.")

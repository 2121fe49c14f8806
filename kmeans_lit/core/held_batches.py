"""A sample from a user's own loader, which may be an endless stream or one that can be read only once."""

import math

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.moments import Moments
from kmeans_lit.core.survey import Survey
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError


class HeldBatches:
    """Holds batches back until there are enough rows to choose starting centers from."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.count = 0  # rows of some weight, in all processes

    def add(self, batch: Batch, world: World) -> int:
        # A copy, since the loader may fill the same memory again.
        self.batches.append(Batch(batch.rows.to("cpu", copy=True), batch.weights))
        self.count += sum(world.all_gather(int(batch.weights_or_ones().count_nonzero())))
        return self.count

    def joined(self) -> Batch:
        """Return this process's rows as one batch."""
        weights = torch.cat([batch.weights_or_ones().cpu() for batch in self.batches])
        return Batch(torch.cat([batch.rows for batch in self.batches]), weights)

    def survey(self, world: World, seed: int, whole: bool) -> tuple[Survey, Tensor, Tensor]:
        """Return what all processes' rows show, and those rows and their weights in random order."""
        mine = self.joined()
        rows, weights = map(torch.cat, zip(*world.all_gather((mine.rows, mine.weights)), strict=True))
        rows, weights = rows[weights > 0], weights[weights > 0]
        moments, weight = Moments.of(rows, weights), float(weights.sum())
        if not np.isfinite(moments.squares).all():
            column = int(np.isfinite(moments.squares).argmin())
            raise UserError(f"Column {column} of the loader's first batches holds NaN or an infinity.")
        count = len(rows) if whole else 2 * len(rows)  # a stream's length is unknown; this only guides the effort
        order = torch.from_numpy(np.random.default_rng([seed, 3]).permutation(len(rows)))
        return Survey(count, math.inf, *moments.mean_and_deviation(weight), shuffled=False), rows[order], weights[order]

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
    """Holds rows back until there are enough to choose starting centers from. Every process holds all of them."""

    def __init__(self, parts: list[tuple[Tensor, Tensor]] | None = None) -> None:
        self.parts = parts or []  # rows, and their weights, all above 0
        self.count = sum(len(rows) for rows, _ in self.parts)

    def add(self, batch: Batch, world: World) -> int:
        weights = batch.weights_or_ones().cpu()
        # Indexing copies, and the loader may fill the same memory again.
        shares = world.all_gather((batch.rows.cpu()[weights > 0], weights[weights > 0]))
        self.parts += shares
        self.count += sum(len(rows) for rows, _ in shares)
        return self.count

    def survey(self, seed: int, whole: bool) -> tuple[Survey, Batch]:
        """Return what the rows show, and the rows in random order."""
        rows, weights = map(torch.cat, zip(*self.parts, strict=True))
        moments, weight = Moments.of(rows, weights), float(weights.sum())
        if not np.isfinite(moments.squares).all():
            column = int(np.isfinite(moments.squares).argmin())
            raise UserError(f"Column {column} of the loader's first batches holds NaN or an infinity.")
        count = len(rows) if whole else 2 * len(rows)  # a stream's length is unknown; this only guides the effort
        order = torch.from_numpy(np.random.default_rng([seed, 3]).permutation(len(rows)))
        survey = Survey(count, math.inf, *moments.mean_and_deviation(weight), shuffled=False)
        return survey, Batch(rows, weights).select(order)

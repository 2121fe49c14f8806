"""Each cluster's means in a table's own columns, without missing values, for when the scores' means will not do."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.model import Model
from kmeans_lit.core.stats import TILE_CELLS
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.parallel.distributed import World
from kmeans_lit.report.profiles import MAX_COLUMNS, divided
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.preparation import Preparation, PreparedColumn
from kmeans_lit.tabular.roles import column_name

MOST_PLAIN_COLUMNS = 256


def preparation_of(model: Model) -> Preparation:
    """Return the model's preparation, with flags as true/false, or for plain numbers one that changes nothing."""
    if model.preparation is None:
        return Preparation(
            tuple(PreparedColumn(column_name(model.columns, at)) for at in range(len(model.scaler.mean)))
        )
    truth = partial(PreparedColumn, kind=Kind.TRUTH, categories=("false", "true"))
    return Preparation(tuple(truth(one.name) if one.flag else one for one in model.preparation.columns))


def needs_totals(model: Model, dataset: Dataset) -> bool:
    """Tell whether the scores' means and the scaler's deviations would misdescribe the input's columns."""
    if model.preparation is not None and any(one.kind != Kind.NUMBER or one.flag for one in model.preparation.columns):
        return True
    if dataset.nonzeros is not None or dataset.shape[1] > (MOST_PLAIN_COLUMNS if model.columns else MAX_COLUMNS):
        return False
    if model.origin is not None:  # the scaler then describes the earlier rows
        return True
    return model.preparation is not None or model.missing == "mean" or model.scaler.cosine


@dataclass(frozen=True)
class ColumnMeans:
    """The means of the F model columns made from one input column. A compressed amount adds its plain mean last."""

    present: np.ndarray  # K: the weight of the rows that have a value
    means: np.ndarray  # K x F; NaN where there are none
    overall: np.ndarray  # F
    variance: np.ndarray  # F

    def separation(self, features: slice) -> float:
        between = self.present @ np.nan_to_num(self.means - self.overall) ** 2 / self.present.sum()
        return float(divided(between[features].sum(), self.variance[features].sum()).clip(0, 1))


class ColumnTotals:
    """Adds up the columns by cluster, from batches in which missing values are still NaN."""

    def __init__(self, model: Model, world: World) -> None:
        self.preparation, self.world, self.device = preparation_of(model), world, model.device
        spans = zip(self.preparation.columns, self.preparation.spans, strict=True)
        amounts = [(span.start, column.knee) for column, span in spans if column.kind == Kind.COMPRESSED]
        self.amounts = [at for at, _ in amounts]
        self.knees = torch.tensor([knee for _, knee in amounts], dtype=torch.float64)
        self.firsts = [span.start for span in self.preparation.spans]
        # Sums are taken from near the mean, so that no digits cancel. Those of categories stay exact counts.
        self.origin = self._with_amounts(model.scaler.mean[None])[0]
        for column, span in zip(self.preparation.columns, self.preparation.spans, strict=True):
            self.origin[span] *= not column.categories
        self.sums, self.squares = self.origin.new_zeros(model.k, len(self.origin)), torch.zeros_like(self.origin)
        self.present = self.origin.new_zeros(model.k, len(self.firsts))

    def update(self, batch: Batch, labels: Tensor) -> None:
        fitted = batch.fitted()
        parts = batch.rows.cpu()[fitted], labels.long()[fitted], batch.weights_or_ones().cpu()[fitted]
        tiles = (part.split(max(64, TILE_CELLS // len(self.origin))) for part in parts)
        for rows, own, weights in zip(*tiles, strict=True):
            gaps = self._with_amounts(rows.double()).sub_(self.origin)
            self.present.index_add_(0, own, weights[:, None] * ~gaps[:, self.firsts].isnan())
            weighted = gaps.nan_to_num_() * weights[:, None]
            self.sums.index_add_(0, own, weighted)
            self.squares += (weighted * gaps).sum(0)

    def compute(self) -> list[ColumnMeans]:
        """All processes must call this."""
        totals = self.world.all_reduce(*(part.to(self.device) for part in (self.present, self.sums, self.squares)))
        present, sums, squares = (part.cpu().numpy() for part in totals)
        width, origin, found = len(self.origin) - len(self.amounts), self.origin.numpy(), []
        for weights, span in zip(present.T, self.preparation.spans, strict=True):
            own = [*range(width)[span], *(width + i for i, at in enumerate(self.amounts) if at == span.start)]
            with np.errstate(invalid="ignore"):
                means, overall = sums[:, own] / weights[:, None], sums[:, own].sum(0) / weights.sum()
                variance = (squares[own] / weights.sum() - overall**2).clip(0)
            found.append(ColumnMeans(weights, means + origin[own], overall + origin[own], variance))
        return found

    def _with_amounts(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, rows[:, self.amounts].sinh() * self.knees], 1)

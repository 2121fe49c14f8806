"""Each cluster's means in a table's own columns, without missing values, for when the scores' means will not do."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import picked
from kmeans_lit.core.evaluate.labelling import Labelled
from kmeans_lit.core.model import Model
from kmeans_lit.core.stats import GPU_TILE_CELLS, TILE_CELLS
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.kernels.torch import add_by_slot
from kmeans_lit.parallel.distributed import World
from kmeans_lit.report.profiles import MAX_COLUMNS, MISSING_CATEGORY, ColumnProfile, divided
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.preparation import Preparation, PreparedColumn
from kmeans_lit.tabular.roles import column_name

MOST_PLAIN_COLUMNS = 256


def preparation_of(model: Model) -> Preparation:
    """Return the model's preparation, with flags as true/false, or for plain numbers one that changes nothing."""
    if model.preparation is None:
        names = (column_name(model.columns, at) for at in range(len(model.scaler.mean)))
        return Preparation(tuple(map(PreparedColumn, names)))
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


class ColumnTotals:
    """Adds up the model's columns by cluster, from batches in which missing values are still NaN."""

    def __init__(self, model: Model, world: World) -> None:
        self.model, self.preparation, self.world = model, preparation_of(model), world
        self.columns = list(zip(self.preparation.columns, self.preparation.spans, strict=True))
        self.knees = {span.start: column.knee for column, span in self.columns if column.kind == Kind.COMPRESSED}
        # Sums are taken from near the mean, so that no digits cancel. Those of categories stay exact counts.
        self.origin = self._with_amounts(model.scaler.mean[None])[0]
        for column, span in self.columns:
            self.origin[span] *= not column.categories
        self.origin = self.origin.to(model.device)
        self.sums, self.present, self.absent = self.origin.new_zeros(3, model.k, len(self.origin))
        self.squares = torch.zeros_like(self.origin)

    def update(self, labelled: Labelled) -> None:
        parts = labelled.batch.rows, labelled.labels.long(), labelled.weights[:, None]
        size = max(64, (TILE_CELLS if self.origin.is_cpu else GPU_TILE_CELLS) // len(self.origin))
        for rows, own, weights in zip(*(picked(part, labelled.fitted).split(size) for part in parts), strict=True):
            gaps = self._with_amounts(rows.double()).sub_(self.origin)
            add_by_slot(self.present, own, weights * ~gaps.isnan())
            add_by_slot(self.absent, own, weights * gaps.isnan())
            add_by_slot(self.sums, own, weighted := gaps.nan_to_num_() * weights)
            self.squares += (weighted * gaps).sum(0)

    @np.errstate(invalid="ignore")  # a cluster may have no value in a column
    def compute(self) -> list[ColumnProfile]:
        """All processes must call this. No representative is read yet, so each has what fills in a missing value."""
        model, totals = self.model, self.world.all_reduce(self.sums, self.present, self.absent, self.squares)
        sums, present, absent, squares = (part.cpu().numpy() for part in totals)
        weights, origin = present.sum(0), self.origin.cpu().numpy()
        means, overall = sums / present, sums.sum(0) / weights
        variance, gaps = (squares / weights - overall**2).clip(0), np.nan_to_num(means - overall)
        between = (present * gaps**2).sum(0) / weights
        amounts = {at: len(model.scaler.mean) + place for place, at in enumerate(self.knees)}
        restored = self.preparation.restore(model.centers), self.preparation.restore(model.scaler.mean[None])
        profiles = []
        for (column, span), centers, fill in zip(self.columns, *restored, strict=True):
            at, plain = span.start, amounts.get(span.start, span.start)
            profile = ColumnProfile(
                name=column.name,
                means=means[:, plain] + origin[plain],
                overall=np.array(overall[plain] + origin[plain]),
                deviation=float(np.sqrt(variance[plain])),
                centers=centers,
                representatives=fill,
                filled=np.ones(model.k, bool),
                offsets=divided(gaps[:, at], np.sqrt(variance[at])),
                separation=float(divided(between[span].sum(), variance[span].sum()).clip(0, 1)),
                kind=column.shown_as,
                sign=column.sign,
                compressed=column.kind == Kind.COMPRESSED,
            )
            if column.categories:
                counts = sums[:, span].clip(0, present[:, span])  # a flag may hold other numbers than 0 and 1
                if column.kind == Kind.TRUTH:
                    counts = np.c_[present[:, at] - counts[:, 0], counts]
                profile = _as_category(profile, column.categories, np.c_[counts, absent[:, at]])
            profiles.append(profile)
        return profiles

    def _with_amounts(self, rows: Tensor) -> Tensor:
        """Append the compressed amounts as they were, for their plain means."""
        return torch.column_stack([rows, *(rows[:, at].sinh() * knee for at, knee in self.knees.items())])


def _as_category(profile: ColumnProfile, names: tuple[str, ...], counts: np.ndarray) -> ColumnProfile:
    """`counts` has each cluster's weight in each category, and last that of its rows without one."""
    return replace(
        profile,
        categories=[*names, MISSING_CATEGORY],
        means=divided(counts, counts.sum(1, keepdims=True)),
        overall=counts.sum(0) / counts.sum(),
        centers=profile.centers.argmax(1).astype(float),
        representatives=np.full(len(counts), len(names), float),
        offsets=np.zeros(len(counts)),
        deviation=0.0,
    )

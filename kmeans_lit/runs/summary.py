"""The figures of summary.json, measured as the rows are labelled."""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kmeans_lit.core.devices import picked
from kmeans_lit.core.evaluate.labelling import Labelled, Representatives
from kmeans_lit.core.evaluate.metrics import CalinskiHarabasz, Contingency, DaviesBouldin, Inertia, adjusted_rand
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError
from kmeans_lit.io.source import Source
from kmeans_lit.parallel.distributed import World
from kmeans_lit.report.profiles import ColumnProfile
from kmeans_lit.runs.results.column_totals import ColumnTotals, preparation_of
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.variants.codebooks import Codebooks
from kmeans_lit.variants.codebooks.errors import BookErrors

MOST_CONTINGENCY_CELLS = 2**27
GAP_SQUARES = 2  # the mean squared distance between two rows, in a standardized column


def check_classes(params: Hyperparameters, classes: list[str]) -> None:
    if not params.books and (k := params.k) * len(classes) > MOST_CONTINGENCY_CELLS:
        raise UserError(f"k={k:,} times {len(classes):,} labels is too many to score. Set data.label=null.")


class Measures(NamedTuple):
    """Of each cluster's fitted rows, as float64 on the CPU."""

    weights: Tensor  # K
    means: Tensor  # K x D, of the points
    radii: Tensor  # K: the points' mean distance from that; NaN where there are none
    columns: list[ColumnProfile] | None  # one for each of the input's, where they needed totals of their own


class _Counts:
    """An observer. Every process must ask for the same figures, and gets the same."""

    def __init__(self, model: Model, source: Source, world: World) -> None:
        self.model, self.source, self.world = model, source, world
        self.rows, self.held_out, self.holdout_inertia = 0, 0, 0.0  # in this process

    def update(self, labelled: Labelled) -> None:
        self.rows += len(labelled.labels)
        if (held_out := labelled.batch.held_out) is not None:
            self.held_out += int(held_out.sum())
            weights = picked(labelled.weights, held_out)
            self.holdout_inertia += float(self._inertia(weights @ picked(labelled.squares, held_out).to(weights)))

    def _inertia(self, squares: Tensor) -> Tensor:
        return self.model.error(squares) if isinstance(self.model, Codebooks) else squares * self.model.scaler.unit**2

    def _of_rows(self, fitted: int, inertia: Tensor) -> dict[str, Any]:
        source, shares = self.source, self.world.all_gather((self.rows, self.held_out, self.holdout_inertia))
        rows, held_out, holdout_inertia = map(sum, zip(*shares, strict=True))
        return {
            "k": self.model.k,
            "rows": fitted,
            "rows_dropped": source.features.shape[0] - rows,
            "rows_held_out": held_out,
            "rows_zero_weight": rows - held_out - fitted,
            "columns": source.columns,
            "width": source.features.shape[1],
            "left_out": source.left_out,
            "notes": list(source.notes),
            "inertia": _finite(inertia),
            **({"holdout_inertia": _finite(holdout_inertia)} if held_out else {}),
        }


class CodeScores(_Counts):
    def __init__(self, model: Codebooks, source: Source, world: World) -> None:
        super().__init__(model, source, world)
        self.errors, self.kind = BookErrors(world, model), "levels" if model.residual else "parts"

    def update(self, labelled: Labelled) -> None:
        super().update(labelled)
        self.errors.update(labelled)

    def of_labelling(self) -> dict[str, Any]:
        errors, sizes = self.errors.by_book()
        used = [sum(map(bool, book)) for book in sizes]
        return self._of_rows(sum(sizes[0]), self.errors.compute()) | {
            self.kind: len(used),
            "errors": errors,
            "used": used,
            "imbalance": mean(map(_imbalance, sizes)),
            "imbalances": list(map(_imbalance, sizes)),
        }


class Scores(_Counts):
    def __init__(self, model: Model, source: Source, world: World) -> None:
        super().__init__(model, source, world)
        centers = model.state.centers
        self.inertia, self.separation = Inertia(world, centers, model.scaler.unit), CalinskiHarabasz(world, centers)
        self.representatives = Representatives(world, centers)
        self.contingency = Contingency(world, centers, len(source.classes))
        prepared = model.preparation
        spans = list(zip(prepared.columns, prepared.spans, strict=True)) if prepared else []
        self.fillable = [span.start for _, span in spans] if model.missing == "mean" else []
        self.others = {column.name: span.stop - 1 for column, span in spans if column.kind == Kind.CATEGORY}
        self.rows_other = np.zeros(len(self.others), int)

    def update(self, labelled: Labelled) -> None:
        super().update(labelled)
        self.inertia.update(labelled)
        self.separation.update(labelled)
        self.representatives.update(self._with_gaps_counted(labelled) if self.fillable else labelled)
        if self.others:
            self.rows_other += (labelled.batch.rows[:, list(self.others.values())] == 1).sum(0).cpu().numpy()
        if labelled.batch.classes is not None:
            self.contingency.update(labelled)

    def of_labelling(self) -> dict[str, Any]:
        """Return the entries that training and predicting share."""
        sizes = self.separation.sizes_and_means()[0].tolist()
        entries = self._of_rows(sum(sizes), self.inertia.compute()) | {"sizes": sizes, "imbalance": _imbalance(sizes)}
        if self.others:
            counts = np.sum(self.world.all_gather(self.rows_other.tolist()), axis=0).tolist()
            entries["rows_other"] = {name: count for name, count in zip(self.others, counts, strict=True) if count}
        return entries

    def of_clusters(self, batches: Iterable[Labelled], totals: ColumnTotals | None) -> tuple[dict[str, Any], Measures]:
        """Return the entries of a fit, once. Davies-Bouldin needs the clusters' means, and so the `batches` again."""
        separation = _finite(self.separation.compute())
        overlap = DaviesBouldin(self.world, self.separation.sizes_and_means()[1])
        self.separation.discard()
        gaps = np.zeros(len(self.model.scaler.mean), int)
        for labelled in batches:
            if self.model.missing == "mean" and isinstance(labelled.batch.rows, Tensor):
                gaps += labelled.batch.rows.isnan().sum(0).cpu().numpy()
            if totals is not None:
                totals.update(labelled)
            overlap.update(labelled)
        weights, distances = (part.cpu() for part in self.world.all_reduce(overlap.weights, overlap.distances))
        measures = Measures(weights, overlap.centers.cpu(), distances / weights, totals.compute() if totals else None)
        entries: dict[str, Any] = {
            "representatives": [None if row < 0 else row for row in self.representatives.compute().tolist()],
            "calinski_harabasz": separation,
            "davies_bouldin": _finite(overlap.compute()),
        }
        overlap.discard()
        if self.model.missing == "mean":
            prepared, gaps = preparation_of(self.model), np.sum(self.world.all_gather(gaps.tolist()), axis=0)
            counts = zip(prepared.names, (int(gaps[span.start]) for span in prepared.spans), strict=True)
            entries["cells_filled"] = {name: count for name, count in counts if count}
        return entries, measures

    def name_clusters(self) -> list[str | None]:
        """Name each cluster after the most common label among its fitted rows."""
        return [self.source.classes[int(row.argmax())] if row.any() else None for row in self._counts()[0]]

    def of_agreement(self, held_out: bool) -> dict[str, Any]:
        """Score the clusters against the labels of the held-out rows, or else of the fitted ones."""
        counts, names = self._counts()[int(held_out)], self.model.cluster_names
        codes, scored = {name: code for code, name in enumerate(self.source.classes)}, float(counts.sum())
        right = sum(float(counts[cluster, codes[name]]) for cluster, name in enumerate(names or []) if name in codes)
        return {
            "cluster_names": names,
            "accuracy": right / scored if scored and names else None,
            "adjusted_rand": adjusted_rand(counts) if scored else None,
        }

    def _with_gaps_counted(self, labelled: Labelled) -> Labelled:
        """A filled-in mean lies nearer most centers than real values do, so rows with gaps would be chosen."""
        rows = labelled.batch.rows[:, self.fillable]
        gaps = (rows == self.model.scaler.mean[self.fillable].to(rows)).sum(1)
        return replace(labelled, squares=labelled.squares + GAP_SQUARES * gaps.to(labelled.squares))

    def _counts(self) -> Tensor:
        return self.contingency.compute().cpu().view(2, self.model.k, len(self.source.classes))


def _imbalance(sizes: list[int]) -> float:
    """K times the sum of the squared shares, which is 1 for equal sizes."""
    return len(sizes) * sum(size**2 for size in sizes) / sum(sizes) ** 2 if any(sizes) else 1.0


def _finite(value: Tensor | float) -> float | None:
    return float(value) if math.isfinite(value) else None

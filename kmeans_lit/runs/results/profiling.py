"""Describe a finished fit in the input's terms: its picture, profiles and centers, and how far they have moved."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kmeans_lit.core.evaluate.elbow import elbow_scores
from kmeans_lit.core.evaluate.metrics import silhouette
from kmeans_lit.core.model import Model
from kmeans_lit.kernels.sparse import SparseRows, dense
from kmeans_lit.report.figures import write_clusters
from kmeans_lit.report.notes import BARELY, small_clusters
from kmeans_lit.report.profiles import MAX_COLUMNS, MAX_SUMMARIZED, ColumnProfile, RunView, largest, value_format
from kmeans_lit.report.snapshot import profiled
from kmeans_lit.runs.results.column_totals import preparation_of
from kmeans_lit.runs.results.label_files import labels_at
from kmeans_lit.runs.results.outputs import RowIds, Stage
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.personal import is_personal
from kmeans_lit.tabular.preparation import PreparedColumn
from kmeans_lit.wording import percent, printable


def write_picture(in_sweep: bool, stage: Stage) -> str | None:
    """Draw the sampled rows. Add their scores to the summary, and what the clusters are like."""
    assert stage.sample is not None and stage.measures is not None
    model, summary, measures, (sample, weights, positions) = stage.model, stage.summary, stage.measures, stage.sample
    points, scaler = model.points(sample), model.scaler
    labels = torch.from_numpy(labels_at(stage, positions.numpy()))  # under size bounds they may not be the nearest
    summary |= {"silhouette": silhouette(points.cpu(), labels, weights), "silhouette_rows": len(sample)}
    if in_sweep:  # the elbow takes some more fits, and serves only to compare K
        summary |= elbow_scores(_as_array(points), labels, weights)
    view = RunView(
        columns=model.columns if model.preparation is None else model.preparation.names,
        sample=_as_array(sample),
        sample_labels=labels.numpy(),
        centers=model.centers.numpy(),
        mean=scaler.mean.numpy(),
        deviation=scaler.deviation.numpy(),
        standardized=scaler.standardized,
        cosine=scaler.cosine,
        means=scaler.inverse_transform(measures.means).numpy(),
        weights=measures.weights.numpy(),
        **_representatives(stage),
    )
    if model.preparation is not None:
        summary["input_width"] = view.width
    summary["outliers"] = small_clusters(summary["sizes"], measures.weights.tolist())
    if measures.columns is None and (scaler.cosine or summary.get("cells_filled")):
        summary["centers_only"] = True  # of wide rows, only the means of the filled-in or normalized ones are known
    name_representatives(stage)
    return write_clusters(stage.folder, view, summary)


def name_representatives(stage: Stage) -> None:
    """Add their ids to the summary, if the input has any that are not personal."""
    if ids := stage.ids or RowIds.of(stage.dataset.source, stage.summary["representatives"]):
        values = ids.values(lambda blocks: stage.tracked("Finding representatives", blocks))
        if not is_personal(ids.column, values):
            stage.summary |= {"id_column": ids.column, "representative_ids": values}


def _as_array(rows: torch.Tensor) -> Any:
    return rows.double().csr if isinstance(rows, SparseRows) else rows.cpu().double().numpy()


def center_columns(model: Model) -> list[tuple[str, Any]]:
    """Return the columns of a prepared table's centers.csv. A category has its commonest value, and then all shares."""
    found: list[tuple[str, Any]] = []
    prepared = model.preparation
    for column, span, values in zip(prepared.columns, prepared.spans, prepared.restore(model.centers), strict=True):
        spread = float(model.scaler.deviation[span.start])
        write = (
            float if column.shown_as == Kind.NUMBER else value_format(column.shown_as, column.categories, [], spread)
        )
        found.append((column.name, list(map(write, values.argmax(1) if column.categories else values))))
        found += [(f"{column.name}={name}", values[:, at].round(6)) for at, name in enumerate(column.categories)]
    return found


def _representatives(stage: Stage) -> dict[str, Any]:
    """Read the representatives that will be shown, and return the fields of `RunView` that depend on them."""
    assert stage.measures is not None
    model, dataset, columns = stage.model, stage.dataset, stage.measures.columns
    nearest, mean = stage.summary["representatives"], model.scaler.mean.numpy()
    clusters = [cluster for cluster in profiled(stage.summary["sizes"]) if nearest[cluster] is not None]
    clusters.sort(key=lambda cluster: nearest[cluster])  # rows are read in the input's order
    places = np.array([nearest[cluster] for cluster in clusters], int)
    if columns is None:
        rows = np.zeros((model.k, len(mean)))
        rows[clusters] = dense(replace(dataset, fill=None).read(places, places + 1).rows).cpu().double().numpy()
        gaps = np.isnan(rows)
        return {"representatives": np.where(gaps, mean, rows) if gaps.any() else rows, "filled": gaps}
    prepared, readable = preparation_of(model), np.full((model.k, len(columns)), np.nan)
    readable[clusters] = dataset.readable.read(places, places + 1)
    rows, table = prepared.prepare(readable), list(map(ColumnProfile.represented_by, columns, readable.T))
    return {"representatives": np.where(np.isnan(rows), mean, rows), "table": table, "owners": prepared.owners}


def changes_since(origin: Model, model: Model, radii: torch.Tensor) -> dict[str, Any]:
    """Return the summary's `changes`. `radii` are the mean distances of the clusters' points."""
    before = model.scaler.transform(origin.centers, torch.device("cpu"), torch.float64)
    squares = (model.state.centers.cpu().double() - before).square()
    spread = radii[radii > 0]  # a cluster of one row has no radius, and is measured by the others'
    moves = (squares.sum(1).sqrt() / torch.where(radii > 0, radii, spread.mean())).numpy()
    shifts: list[str | None] = [None] * model.k
    if model.columns is not None or squares.shape[1] <= MAX_COLUMNS:
        prepared, moved = preparation_of(model), [i for i in largest(moves, MAX_SUMMARIZED) if not moves[i] < BARELY]
        old, new = (prepared.restore(one.centers[moved]) for one in (origin, model))
        by_column = np.add.reduceat(squares[moved].numpy(), [span.start for span in prepared.spans], axis=1)
        for i, (cluster, at) in enumerate(zip(moved, by_column.argmax(1), strict=True)):
            deviation = float(model.scaler.deviation[prepared.spans[at].start])
            shifts[cluster] = _shift(prepared.columns[at], old[at][i], new[at][i], deviation)
    return {
        "sizes_before": origin.sizes,
        "distances": model.distances(squares.sum(1)).tolist(),
        "radii": [float(move) if np.isfinite(move) else None for move in moves],
        "shifts": shifts,
    }


def _shift(column: PreparedColumn, before: Any, now: Any, deviation: float) -> str | None:
    name = ("typical " if column.kind == Kind.COMPRESSED else "") + printable(column.name, 40)
    if column.categories:
        grown = int((now - before).argmax())
        name, texts = f"{name} {printable(column.categories[grown], 40)}", [percent(before[grown]), percent(now[grown])]
    else:
        write = value_format(column.shown_as, [], [before, now], deviation if column.kind == Kind.DATE else None)
        texts = [write(before), write(now)]
    return None if texts[0] == texts[1] else f"{name}, from {texts[0]} to {texts[1]}"

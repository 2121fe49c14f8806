"""How far the clusters lie from those of the model that `model.init` named."""

from typing import Any

import numpy as np
import torch

from kmeans_lit.core.model import Model
from kmeans_lit.report.changes import BARELY
from kmeans_lit.report.columns import value_format
from kmeans_lit.report.formats import percent
from kmeans_lit.report.profiles import MAX_COLUMNS, MAX_SUMMARIZED
from kmeans_lit.report.view import largest
from kmeans_lit.report.wording import printable
from kmeans_lit.runs.results.column_totals import preparation_of
from kmeans_lit.runs.results.profiling import kind_of
from kmeans_lit.tabular.preparation import Column, Kind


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


def _shift(column: Column, before: Any, now: Any, deviation: float) -> str | None:
    name = "typical " * (column.kind == Kind.COMPRESSED) + printable(column.name, 40)
    if column.categories:
        grown = int((now - before).argmax())
        name, texts = f"{name} {printable(column.categories[grown], 40)}", [percent(before[grown]), percent(now[grown])]
    else:
        write = value_format(kind_of(column), [], [before, now], deviation if column.kind == Kind.DATE else None)
        texts = [write(before), write(now)]
    return None if texts[0] == texts[1] else f"{name}, from {texts[0]} to {texts[1]}"

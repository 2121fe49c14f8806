"""What a run tells in words: how its input was read, which clusters are outliers, and how far the centers moved."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kmeans_lit.io.source import Source
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.personal import is_personal
from kmeans_lit.tabular.preparation import Preparation, PreparedColumn
from kmeans_lit.wording import column_format, counted, listed, listing, number, percent, printable, shortened

MOST_NAMED, MOST_CATEGORIES_NAMED = 40, 8
DOMINANT_SHARE, MOST_DOMINANT = 0.9, 5
DOMINANT_RATIO = 25  # in variance, of the least of several such columns to the next
DATE_ORDERS = {"dmy": " (day first)", "mdy": " (month first)"}

_NOT_FITTED = {"rows_held_out": "held out", "rows_zero_weight": "of weight 0", "rows_dropped": "dropped"}
_OF_THE_AVERAGE, _OF_ALL_ROWS, _HANDFUL = 0.1, 0.01, 3

_listed = partial(listing, most=MOST_NAMED, hint=" (see summary.json)")
BARELY = 0.1
_DEGREES = {BARELY: "barely", 0.2: "a little", 1: "clearly", math.inf: "far"}  # each below that many radii


def describe_input(source: Source, preparation: Preparation | None = None) -> str:
    (rows, width), names = source.features.shape, source.columns if preparation is None else preparation.names
    lines = [f"Read {counted(rows, 'row')} of {counted(len(names or range(width)), 'feature')}."]
    if names is not None:
        lines.append(f"Using: {_listed(names)}")
    if source.left_out:
        lines.append(f"Left out: {_listed([f'{name} ({reason})' for name, reason in source.left_out.items()])}")
    if preparation is not None:
        shown = preparation.columns
        if len(shown) > MOST_NAMED:
            shown = tuple(column for column in shown if column.kind != Kind.NUMBER)[:MOST_NAMED]
        titles = shortened([column.name for column in shown], 40)
        lines += ["Prepared:", *(f"  {title}: {treatment(one)}" for title, one in zip(titles, shown, strict=True))]
        if others := len(preparation.columns) - len(shown):
            lines.append(f"  and {others:,} more (see summary.json)")
    return "\n".join(map(printable, lines + source.notes))


def treatment(column: PreparedColumn) -> str:
    sign, knee = f" in {column.sign}" if column.sign else "", column_format([column.knee])(column.knee)
    if column.kind == Kind.CATEGORY:
        names = shortened(column.categories[:-1], 30)
        return f"categories {listing(names, MOST_CATEGORIES_NAMED)}; any rare or new one is (other)"
    return {
        Kind.NUMBER: "flag of 0 or 1" if column.flag else f"number{sign}",
        Kind.COMPRESSED: f"amount{sign}, compressed like a logarithm beyond {knee}",
        Kind.DATE: f"date{DATE_ORDERS.get(column.date_order, '')}, as days",
        Kind.TRUTH: "true/false, as 1 or 0",
    }[column.kind]


def unused_notes(source: Source) -> list[str]:
    """Point to `auto` when it would use columns that were left out."""
    if not source.preparable:
        return []
    return [f"Set data.scale=auto to use categories, dates and amounts with signs too: {_listed(source.preparable)}."]


def dominance_notes(deviation: np.ndarray, columns: list[str] | None) -> list[str]:
    """Say so when a few unscaled columns all but decide the clusters."""
    order = np.argsort(-deviation, kind="stable")[: np.count_nonzero(deviation)]
    if len(order) < 2:
        return []
    variances = np.square(deviation[order] / deviation.max())
    shares, counts = variances.cumsum() / variances.sum(), range(min(MOST_DOMINANT, len(order) // 2), 0, -1)
    apart = (count for count in counts if count == 1 or variances[count - 1] >= DOMINANT_RATIO * variances[count])
    if shares[(count := next(apart)) - 1] < DOMINANT_SHARE:
        return []
    names = listed([columns[column] if columns else f"Column {column}" for column in order[:count]], MOST_DOMINANT)
    hold, effect = ("hold", "they all but decide") if count > 1 else ("holds", "it all but decides")
    return [
        f"{names} {hold} {shares[count - 1]:.1%} of the variance, so {effect} the clusters. "
        "Set data.scale=auto, or data.scale=standard, to weigh the columns equally."
    ]


def row_counts(summary: dict[str, Any]) -> list[str]:
    """Return such as "90 held out" and "12 cells filled in", for all that was not fitted as it came."""
    fates = [f"{summary[key]:,} {fate}" for key, fate in _NOT_FITTED.items() if summary.get(key)]
    filled = sum(summary.get("cells_filled", {}).values())
    return [*fates, f"{counted(filled, 'cell')} filled in"] if filled else fates


def representative_names(summary: dict[str, Any]) -> tuple[str | None, list[str]]:
    """Return the column that names the representatives, if any, and their names. An old summary's may be personal."""
    column, ids = summary.get("id_column"), summary.get("representative_ids")
    if column is None or column == summary.get("text_column") or ids is None or is_personal(column, ids):
        return None, list(map(number, summary["representatives"]))
    return column, shortened([name or "-" for name in ids], 36)


def small_clusters(sizes: Sequence[int], weights: Sequence[float] | None = None) -> list[int]:
    """Return the clusters that are tiny both in rows and in weight."""
    rows, weights = sum(sizes), sizes if weights is None else weights
    limit = min(_OF_THE_AVERAGE * rows / len(sizes), max(_HANDFUL, _OF_ALL_ROWS * rows))
    scale = rows / sum(weights)
    return [cluster for cluster, size in enumerate(sizes) if size and max(size, weights[cluster] * scale) <= limit]


def outlier_notes(summary: dict[str, Any], place: str = "") -> list[str]:
    if not (clusters := summary.get("outliers")):
        return []
    rows = counted(sum(summary["sizes"][cluster] for cluster in clusters), "row")
    if len(clusters) == 1:
        return [f"Cluster {clusters[0]}{place} has only {rows}: it is an outlier rather than a segment."]
    return [f"Clusters {listed(clusters)}{place} have only {rows} in all: they are outliers rather than segments."]


class Table(NamedTuple):
    """For the terminal and the page alike."""

    header: list[str]
    rows: list[list[str]]
    caption: str


def change_table(summary: dict[str, Any], most: int) -> Table:
    """List the `most` clusters that moved farthest since the model of model.init. The last cell holds words."""
    changes, sizes = summary["changes"], summary["sizes"]
    radii, earlier = changes["radii"], changes["sizes_before"]
    shown = sorted(sorted(range(len(sizes)), key=lambda cluster: -(radii[cluster] or 0))[:most])
    columns = {"Cluster": list(map(str, shown))}
    if earlier:
        rows_before = sum(earlier)
        columns |= {
            "Rows before": [f"{earlier[i]:,}" for i in shown],
            "Rows now": [f"{sizes[i]:,}" for i in shown],
            "Change": [_change(earlier[i], sizes[i]) for i in shown],
            "Share before": [percent(earlier[i] / rows_before, 1) for i in shown],
            "Share now": [percent(sizes[i] / summary["rows"], 1) for i in shown],
        }
    columns["Moved"] = ["-" if radii[i] is None else f"{radii[i]:.2f}" for i in shown]
    columns["In words"] = [_in_words(radii[i], changes["shifts"][i]) for i in shown]
    caption = "A center's move is in radii: 1 is the mean distance of the cluster's rows from it."
    if len(shown) < len(sizes):
        caption += f" These {len(shown)} moved farthest; summary.json has all."
    if not earlier:
        caption += " That model does not hold its clusters' sizes."
    return Table(list(columns), list(map(list, zip(*columns.values(), strict=True))), caption)


def _change(before: int, now: int) -> str:
    """Round so that only a cluster that is gone shows -100%."""
    least = -0.99 if now else -1
    return f"{max(now / before - 1, least):+z,.0%}" if before else "-"


def _in_words(radii: float | None, shift: str | None) -> str:
    degree = None if radii is None else next(word for limit, word in _DEGREES.items() if radii < limit)
    return "; most in ".join(filter(None, [degree, shift]))

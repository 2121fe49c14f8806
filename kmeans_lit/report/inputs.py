"""Tell the user how the input was read, before any work rests on it."""

import numpy as np

from kmeans_lit.io.source import Source
from kmeans_lit.report.formats import column_format
from kmeans_lit.report.wording import counted, printable
from kmeans_lit.tabular.preparation import Column, Kind, Preparation

MOST_NAMED, MOST_CATEGORIES_NAMED = 40, 8
DOMINANT_SHARE, MOST_DOMINANT = 0.9, 5
DOMINANT_RATIO = 25  # in variance, of the least of several such columns to the next
DATE_ORDERS = {"dmy": " (day first)", "mdy": " (month first)"}


def describe_input(source: Source, preparation: Preparation | None = None) -> str:
    (rows, width), names = source.features.shape, source.columns if preparation is None else preparation.names
    lines = [f"Read {counted(rows, 'row')} of {counted(len(names or range(width)), 'feature')}."]
    if names is not None:
        lines.append(f"Using: {_listed(names)}")
    if source.left_out:
        lines.append(f"Left out: {_listed([f'{name} ({reason})' for name, reason in source.left_out.items()])}")
    if preparation is not None:
        lines += _prepared(preparation)
    return "\n".join(map(printable, lines + source.notes))


def _prepared(preparation: Preparation) -> list[str]:
    shown = preparation.columns
    if len(shown) > MOST_NAMED:
        shown = tuple(column for column in shown if column.kind != Kind.NUMBER)[:MOST_NAMED]
    lines = [f"  {printable(column.name, 40)}: {_treatment(column)}" for column in shown]
    others = len(preparation.columns) - len(shown)
    return ["Prepared:", *lines, *[f"  and {others:,} more (see summary.json)"] * bool(others)]


def _treatment(column: Column) -> str:
    sign, knee = f" in {column.sign}" * bool(column.sign), column_format([column.knee])(column.knee)
    if column.kind == Kind.CATEGORY:
        names = [printable(name, 30) for name in column.categories[:-1]]
        return f"categories {_listed(names, MOST_CATEGORIES_NAMED, hint='')}; any rare or new one is (other)"
    return {
        Kind.NUMBER: f"number{sign}",
        Kind.COMPRESSED: f"amount{sign}, compressed like a logarithm beyond {knee}",
        Kind.DATE: f"date{DATE_ORDERS.get(column.date_order, '')}, as days",
        Kind.TRUTH: "true/false, as 1 or 0",
    }[column.kind]


def _listed(names: list[str], most: int = MOST_NAMED, hint: str = " (see summary.json)") -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more{hint}" if len(names) > most else "")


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
    *others, last = (columns[column] if columns else f"Column {column}" for column in order[:count])
    subject = f"{', '.join(others)} and {last} hold" if others else f"{last} holds"
    effect = "they all but decide" if others else "it all but decides"
    return [
        f"{subject} {shares[count - 1]:.1%} of the variance, so {effect} the clusters. "
        "Set data.scale=auto, or data.scale=standard, to weigh the columns equally."
    ]

"""Tell the user how the input was read, before any work rests on it."""

import numpy as np

from kmeans_lit.io.source import Source
from kmeans_lit.report.wording import counted, printable

MOST_NAMED = 40
DOMINANT_SHARE = 0.9


def describe_input(source: Source) -> str:
    rows, width = source.features.shape
    lines = [f"Read {counted(rows, 'row')} of {counted(width, 'feature')}."]
    if source.columns is not None:
        lines.append(f"Using: {_listed(source.columns)}")
    if source.left_out:
        lines.append(f"Left out: {_listed([f'{name} ({reason})' for name, reason in source.left_out.items()])}")
    return "\n".join(map(printable, lines + source.notes))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more (see summary.json)" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def dominance_notes(deviation: np.ndarray, columns: list[str] | None) -> list[str]:
    """Say so when one unscaled column all but decides the clusters."""
    variances, column = np.square(deviation), int(deviation.argmax())
    if (variances > 0).sum() < 2 or (share := variances[column] / variances.sum()) < DOMINANT_SHARE:
        return []
    return [
        f"{columns[column] if columns else f'Column {column}'} holds {share:.1%} of the variance, so it all but "
        "decides the clusters. Set data.scale=standard to weigh the columns equally."
    ]

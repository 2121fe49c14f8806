"""Tell the user how the input was read, before any work rests on it."""

from kmeans_lit.io.source import Source
from kmeans_lit.report.text import counted, printable

MOST_NAMED = 40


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

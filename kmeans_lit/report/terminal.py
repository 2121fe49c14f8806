"""The few lines that a command prints at its end."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kmeans_lit.report.notes import change_table, outlier_notes, representative_names, row_counts
from kmeans_lit.report.ranking import MOST_TIES, SCORES, Ranking, score_format, scoreboard
from kmeans_lit.wording import counted, listed, number, percent, printable, shortened

_MAX_CLUSTERS = 20
_MAX_COLUMNS = 12
_MAX_SETTINGS = 120
_MAX_CELL, _MAX_QUOTE = 40, 100


def run_text(out: Path, summary: dict[str, Any]) -> str:
    """Describe the result of `train` or of `predict`, whose summary has fewer entries."""
    coded, rows = "errors" in summary, counted(summary["rows"], "row")
    headline = f"{counted(summary['k'], 'cluster')} of {rows}"
    if coded:
        headline = f"{len(summary['errors'])} x {summary['k']:,} codes for {rows}"
    headline = ", ".join([headline, *row_counts(summary)])
    if "stopped" in summary:
        headline += f"; stopped after {counted(summary['epochs'], 'epoch')}: {summary['stopped']}"
    if coded:
        parts = [_codebooks(summary)]
    else:
        outliers = outlier_notes(summary) if "stopped" in summary else []
        parts = [_clusters(summary), _others(summary), *outliers, _separation(summary), _changes(summary)]
    return "\n\n".join(filter(None, [headline, *parts, _scores(summary), f"Results are in {printable(out)}"]))


def sweep_text(out: Path, ranking: Ranking) -> str:
    board = scoreboard(ranking)
    rows = [row for i, row in enumerate(board.rows) if i < _MAX_SETTINGS or row[0] == "*"]
    table = _aligned([board.header, *rows])
    if len(rows) < len(board.rows):
        table.append("... and more, in sweep.csv")
    parts = ["\n".join([*table, board.caption]).rstrip(), "\n".join(map(printable, [ranking.verdict, *ranking.notes]))]
    for setting in ranking.featured[: 1 + MOST_TIES]:
        if "profiles" in (summary := setting.best_job(ranking.score).summary):
            parts += [f"At {setting.label}:\n{_clusters(summary)}", _separation(summary), _changes(summary)]
    checkpoints = [out / winner.best_job(ranking.score).name / "model.ckpt" for winner in ranking.winners]
    paths = [*(f"Checkpoint: {path}" for path in checkpoints), f"Report: {out / 'report.html'}"]
    return "\n\n".join(filter(None, [*parts, "\n".join(map(printable, paths))]))


def _clusters(summary: dict[str, Any]) -> str:
    sizes, names = summary["sizes"], summary.get("cluster_names")
    profiles = {profile["cluster"]: profile for profile in summary.get("profiles", [])}
    largest = sorted(range(len(sizes)), key=lambda cluster: -sizes[cluster])
    shown, hidden = sorted(largest[:_MAX_CLUSTERS]), largest[_MAX_CLUSTERS:]
    columns, notes = [["Cluster", *map(str, shown)]], []
    if names:
        columns.append(["Name", *("-" if names[i] is None else str(names[i]) for i in shown)])
    columns.append(["Rows", *(number(sizes[i]) for i in shown)])
    columns.append(["Share", *(percent(sizes[i] / max(sum(sizes), 1), 1) for i in shown)])
    if summary.get("representatives"):
        column, ids = representative_names(summary)
        cells = [ids[i] for i in shown]
        if any(filled := [bool(profiles.get(i, {}).get("filled")) for i in shown]):
            cells = [cell + " *"[mark] for cell, mark in zip(cells, filled, strict=True)]
            notes.append("* has values that were filled in")
        columns.append([f"Representative {column or 'row'}", *cells])
    if profiles:
        columns.append(["Description", *(_description(profiles.get(i, {})) for i in shown)])
    if hidden:
        notes.insert(0, f"... and {len(hidden):,} more, of at most {counted(sizes[hidden[0]], 'row')} each")
    lines = _aligned(list(zip(*columns, strict=True)), words=bool(profiles))
    for at, cluster in enumerate(shown, 1):
        if text := profiles.get(cluster, {}).get("text"):
            lines[at] += f"\n         “{printable(text, _MAX_QUOTE)}”"
    return "\n".join(lines + notes)


def _description(profile: dict[str, Any]) -> str:
    return ", ".join(profile["words"]) if "words" in profile else profile.get("description", "")


def _others(summary: dict[str, Any]) -> str:
    """Categories that were renamed since the fit would otherwise shift the labels unseen."""
    found = [f"{name} in {counted(rows, 'row')}" for name, rows in summary.get("rows_other", {}).items()]
    return printable(f"Rare or new categories, which count as (other): {listed(found)}.") if found else ""


def _separation(summary: dict[str, Any]) -> str:
    if "separation" not in summary or summary["k"] == 1 or ("text_column" in summary and not summary["columns"]):
        return ""
    names, shares = shortened(list(summary["separation"]), _MAX_CELL), summary["separation"].values()
    rows = [[percent(share), name] for name, share in zip(names, shares, strict=True)][:_MAX_COLUMNS]
    lines = ["Separation: the share of a column's variance that lies between the clusters"]
    lines += [f"  {line}" for line in _aligned(rows, words=True)]
    if (more := summary.get("input_width", summary["width"]) - len(rows)) > 0:
        lines.append(f"... and {counted(more, 'column')} with no more than that")
    return "\n".join(lines)


def _changes(summary: dict[str, Any]) -> str:
    if "changes" not in summary:
        return ""
    header, rows, caption = change_table(summary, _MAX_CLUSTERS)
    return "\n".join(["Since the model of model.init:", *_aligned([header, *rows], words=True), caption])


def _codebooks(summary: dict[str, Any]) -> str:
    book, error = ("Level", "Error left") if "levels" in summary else ("Part", "Error")
    errors = summary["errors"]
    columns = [
        [book, *map(str, range(len(errors)))],
        ["Entries used", *map(number, summary["used"])],
        [error, *map(score_format("inertia", errors), errors)],
    ]
    if "imbalances" in summary:
        columns.append(["Imbalance", *map("{:.2f}".format, summary["imbalances"])])
    more = [f"... and {len(errors) - _MAX_CLUSTERS:,} more"] if len(errors) > _MAX_CLUSTERS else []
    return "\n".join(_aligned(list(zip(*columns, strict=True))[: 1 + _MAX_CLUSTERS]) + more)


def _scores(summary: dict[str, Any]) -> str:
    remarks = {"silhouette": f"on {counted(summary.get('silhouette_rows', 0), 'row')}"}
    if held_out := summary.get("rows_held_out"):
        remarks["accuracy"] = remarks["adjusted_rand"] = f"on {counted(held_out, 'held-out row')}"
    if summary.get("collisions"):
        mend = "the last column" if summary.get("results", {}).get("codes.npy") else "results.unique=true"
        remarks["collisions"] = f"rows repeat earlier codes; {mend} tells them apart"
    lines = []
    for name, score in SCORES.items():
        if (value := summary.get(name)) is not None:
            lines.append(f"{score.title:<19}{score_format(name, [value])(value)}  {remarks.get(name, '')}".rstrip())
        elif name in summary:
            lines.append(f"{score.title:<19}-")
    if "imbalance" in summary and summary.get("options", {}).get("model.balance"):
        lines.append(f"{'Imbalance':<19}{summary['imbalance']:.2f}")
    return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]], words: bool = False) -> list[str]:
    """Align cells to the right. A last column of `words` is aligned to the left, and never cut."""
    columns = [shortened(column, _MAX_CELL) for column in zip(*rows, strict=True)][: len(rows[0]) - words]
    widths, cells = [max(map(_width, column)) for column in columns], zip(*columns, strict=True)
    lines = [[" " * (width - _width(cell)) + cell for cell, width in zip(row, widths, strict=True)] for row in cells]
    return ["  ".join([*line, printable(row[-1]) * words]).rstrip() for line, row in zip(lines, rows, strict=True)]


def _width(text: str) -> int:
    """Count terminal cells: two for a Chinese character, none for a combining mark."""
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)

"""A sweep's table of scores as text cells, which the terminal and the page both show."""

from typing import NamedTuple

from kmeans_lit.report.ranking import SCORES, Ranking, Setting
from kmeans_lit.report.wording import counted, number


class Row(NamedTuple):
    cells: list[str]
    chosen: bool = False


class Scoreboard(NamedTuple):
    header: list[str]
    rows: list[Row]
    caption: str


def scoreboard(ranking: Ranking) -> Scoreboard:
    """Give each setting a row of medians and, if it has several seeds, a row of ranges below."""
    options = list(ranking.finished[0].options)
    titles = [SCORES[score].title for score in ranking.scores]
    rows = []
    for setting in ranking.settings:
        medians, ranges = zip(*(_cells(setting, score) for score in [*ranking.scores, "seconds"]), strict=True)
        values = [str(setting.jobs[0].options[key]) for key in options]
        rows.append(Row([str(setting.k), *values, *medians], chosen=setting in ranking.winners))
        if len(setting.jobs) > 1:
            rows.append(Row(["", *("" for _ in options), *ranges]))
    return Scoreboard(["K", *options, *titles, "Seconds"], rows, _caption(ranking))


def _cells(setting: Setting, score: str) -> tuple[str, str]:
    spread = setting.spread(score)
    if spread is None:
        return "-", ""
    if score == "seconds":
        return f"{spread['median']:.2f}", ""
    low, middle, high = (score_text(score, value) for value in spread.values())
    return middle, f"{low} to {high}" if low != high else "no spread"


def score_text(score: str, value: float | None) -> str:
    unbounded = score in ("inertia", "calinski_harabasz")
    return number(value) if unbounded or value is None else f"{value:.3f}"


def _caption(ranking: Ranking) -> str:
    sentences = ["Medians over seeds, with their ranges below."] if ranking.has_seeds else []
    summaries = [job.summary for job in ranking.finished]
    if sizes := sorted({summary["silhouette_rows"] for summary in summaries if summary["silhouette"] is not None}):
        sentences.append(f"Silhouette is measured on {' or '.join(counted(size, 'row') for size in sizes)}.")
    if "accuracy" in ranking.scores and all(summary["rows_held_out"] for summary in summaries):
        sentences.append("Accuracy and adjusted Rand are measured on the held-out rows.")
    return " ".join(sentences)

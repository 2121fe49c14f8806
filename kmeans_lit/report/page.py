"""report.html: one file with no script and no outside reference."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from kmeans_lit.report.figures import MAX_GROUPS, clusters_figure, colors, curve_figure, png, thumbnail, variant_markers
from kmeans_lit.report.notes import change_table, outlier_notes, representative_names, row_counts, treatment
from kmeans_lit.report.profiles import MAX_COLUMNS, MAX_SUMMARIZED, NOTABLE, ColumnProfile, largest, value_format
from kmeans_lit.report.ranking import SCORES, Group, JobResult, Ranking, Setting, grouped, scoreboard
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.preparation import Preparation
from kmeans_lit.wording import counted, listing, number, percent, printable, shortened

_NAMED_SHARE, _MOST_NAMED = 0.05, 3  # of a mix, in words
_LONGEST = 24

_MAX_THUMBNAILS, _MAX_PROFILES = 40, 200
_FEATURED_CELLS, _OTHER_CELLS = 50_000, 20_000  # clusters x columns, which those profiles share
_FEWEST_CLUSTERS = 3


class Cell(NamedTuple):
    text: str = ""
    below: str = ""
    tint: str = ""  # up1 to up3, or down1 to down3
    shares: tuple[tuple[str, float], ...] = ()  # of the commonest categories


class Segment(NamedTuple):
    number: int
    color: str
    description: str
    means: tuple[Cell, ...]
    values: tuple[tuple[str, bool], ...]  # the representative's, and whether each was filled in


def _amounts(column: ColumnProfile) -> list[Cell]:
    typical = column.centers.tolist() if column.compressed else []
    write = value_format(column.kind, [], [float(column.overall), *column.means, *typical], column.deviation)
    # An offset is measured after compression, so the plain mean may lie on the other side.
    offsets = column.offsets * (column.offsets * (column.means - column.overall) > 0) if typical else column.offsets
    return [Cell(write(float(column.overall)))] + [
        Cell(write(mean), f"typical {write(center)}" if column.compressed else "", _tint(offset))
        for mean, center, offset in zip(column.means, column.centers, offsets, strict=True)
    ]


def _mix(column: ColumnProfile) -> list[Cell]:
    names, cells = shortened(column.categories, _LONGEST), []
    for shares in np.nan_to_num([column.overall, *column.means]):
        first, *others = largest(shares, _MOST_NAMED)
        named = [first, *(at for at in others if shares[at] >= _NAMED_SHARE)]
        if names[:2] == ["false", "true"]:  # a flag is read by how often it is set
            named = [1, *(at for at in named if at > 1)]
        cells.append(Cell(shares=tuple((names[at], shares[at]) for at in named)))
    return cells


def _representatives(column: ColumnProfile) -> list[tuple[str, bool]]:
    """Filled-in means do not count when the number of decimals is chosen."""
    values, names = column.representatives, shortened(column.categories, _LONGEST)
    write = value_format(column.kind, names, values[~column.filled], column.deviation, digits=5)
    return [(write(value), filled) for value, filled in zip(values, column.filled, strict=True)]


def _tint(offset: float) -> str:
    level = np.searchsorted([NOTABLE, 1, 2], abs(offset), side="right")
    side = "up" if offset > 0 else "down"
    return f"{side}{level}" if level else ""


def render_page(ranking: Ranking, snapshot_of: Callable[[JobResult], Snapshot | None]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(number=number, counted=counted, printable=printable, percent=percent, listing=listing)
    environment.filters |= {of.__name__: of for of in (outlier_notes, representative_names, row_counts, treatments)}
    featured = ranking.featured[:MAX_GROUPS]
    others = _spaced([setting for setting in ranking.settings if setting not in featured], _MAX_PROFILES)
    pictured = featured + _spaced(others, _MAX_THUMBNAILS)
    profiles, thumbnails, separation = [], [], Counter[str]()
    for setting in ranking.settings:
        job, leading = setting.best_job(ranking.score), setting in featured
        if (leading or setting in others) and (snapshot := snapshot_of(job)):
            cells = _FEATURED_CELLS // len(featured) if leading else _OTHER_CELLS // len(others)
            profiles.append(_profile(ranking, setting, snapshot, cells, leading))
            if setting in pictured:
                thumbnails.append((setting, _embedded(thumbnail(snapshot))))
            separation.update(profiles[-1]["separation"])
    return environment.get_template("page.html").render(
        ranking=ranking,
        curves=[(variant_markers(group), _curves(ranking, group)) for group in ranking.groups[:MAX_GROUPS]],
        scoreboard=scoreboard(ranking),
        thumbnails=thumbnails,
        profiles=profiles,
        featured=[profile for setting in featured for profile in profiles if profile["setting"] is setting],
        separating=[name for name, _ in separation.most_common(MAX_COLUMNS)],
    )


def _spaced(settings: list[Setting], most: int) -> list[Setting]:
    return settings[:: max(1, -(-len(settings) // most))]


def _embedded(figure: Figure) -> str:
    return "data:image/png;base64," + b64encode(png(figure)).decode()


def _curves(ranking: Ranking, group: Group) -> dict[str, str]:
    return {SCORES[score].title: _embedded(curve_figure(group, score, ranking.score)) for score in ranking.scores}


def _profile(ranking: Ranking, setting: Setting, snapshot: Snapshot, cells: int, leading: bool) -> dict[str, Any]:
    """Lay out as many of the largest clusters as have room in `cells`, the largest first."""
    job, profiles = setting.best_job(ranking.score), snapshot.profiles
    summary, most = job.summary, max(_FEWEST_CLUSTERS, cells // (len(profiles.columns) + 2))
    places = profiles.largest(summary["sizes"], most)
    columns, clusters = [column.of(places) for column in profiles.by_separation], profiles.clusters[places]
    overall, *means = zip(*(_mix(one) if one.kind == Kind.CATEGORY else _amounts(one) for one in columns), strict=True)
    values = zip(*map(_representatives, columns), strict=True)
    descriptions = [profiles.descriptions[place] for place in places]
    if "text_column" in summary and not summary["columns"]:  # beside words, an embedding's columns tell nothing
        columns = []
    return {
        "setting": setting,
        "job": job,
        "picture": _embedded(clusters_figure(snapshot, summary, legend=False)) if leading else None,
        "columns": columns,
        "separation": {column.name: column.separation for column in columns},
        "overall": overall,
        "clusters": list(map(Segment, clusters.tolist(), map(to_hex, colors(clusters)), descriptions, means, values)),
        "texts": {one["cluster"]: one for one in summary.get("profiles", []) if "words" in one},
        "filled": any(column.filled.any() for column in columns),
        "changes": change_table(summary, min(most, MAX_SUMMARIZED)) if "changes" in summary else None,
    }


def treatments(summary: dict[str, Any]) -> dict[str, list[str]]:
    """Return the columns' names by what was done to them."""
    if "preparation" not in summary:
        return {"number": summary["columns"]} if summary["columns"] else {}
    alike = grouped(Preparation.from_stored(summary["preparation"]).columns, treatment)
    return {done: [column.name for column in columns] for done, columns in alike.items()}

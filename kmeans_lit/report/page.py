"""report.html: one file with no script and no outside reference."""

from base64 import b64encode
from collections import Counter
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from kmeans_lit.report.changes import change_table
from kmeans_lit.report.clusters import clusters_figure, thumbnail
from kmeans_lit.report.curves import MAX_GROUPS, curve_figure, variant_colors
from kmeans_lit.report.figures import png
from kmeans_lit.report.formats import percent
from kmeans_lit.report.outliers import outlier_notes
from kmeans_lit.report.profile_table import segments
from kmeans_lit.report.profiles import MAX_COLUMNS, MAX_SUMMARIZED
from kmeans_lit.report.ranking import SCORES, Group, Job, Ranking, Setting
from kmeans_lit.report.scoreboard import scoreboard
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.report.wording import counted, number, printable

_MAX_THUMBNAILS, _MAX_PROFILES = 40, 200
_FEATURED_CELLS, _OTHER_CELLS = 50_000, 20_000  # clusters x columns, which those profiles share
_FEWEST_CLUSTERS = 3


def render_page(ranking: Ranking, snapshot_of: Callable[[Job], Snapshot | None]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(number=number, counted=counted, printable=printable, percent=percent)
    featured = ranking.featured[:MAX_GROUPS]
    others = _spaced([setting for setting in ranking.settings if setting not in featured], _MAX_PROFILES)
    pictured = featured + _spaced(others, _MAX_THUMBNAILS)
    profiles, thumbnails = [], []
    for setting in ranking.settings:
        job, leading = setting.best_job(ranking.score), setting in featured
        if (leading or setting in others) and (snapshot := snapshot_of(job)):
            cells = _FEATURED_CELLS // len(featured) if leading else _OTHER_CELLS // len(others)
            profiles.append(_profile(ranking, setting, snapshot, cells, leading))
            if setting in pictured:
                thumbnails.append((setting, _embedded(thumbnail(snapshot))))
    leaders = [profile for profile in profiles if profile["picture"]]
    return environment.get_template("page.html").render(
        ranking=ranking,
        curves=[_curves(ranking, group) for group in ranking.groups[:MAX_GROUPS]],
        scoreboard=scoreboard(ranking),
        thumbnails=thumbnails,
        profiles=profiles,
        featured=sorted(leaders, key=lambda profile: featured.index(profile["setting"])),
        separating=_separating(profiles),
    )


def _spaced(settings: list[Setting], most: int) -> list[Setting]:
    return settings[:: max(1, -(-len(settings) // most))]


def _embedded(figure: Figure) -> str:
    return "data:image/png;base64," + b64encode(png(figure)).decode()


def _curves(ranking: Ranking, group: Group) -> dict[str, Any]:
    panels = {SCORES[score].title: _embedded(curve_figure(group, score, ranking.score)) for score in ranking.scores}
    return {"panels": panels, "legend": variant_colors(group)}


def _profile(ranking: Ranking, setting: Setting, snapshot: Snapshot, cells: int, leading: bool) -> dict[str, Any]:
    job, profiles = setting.best_job(ranking.score), snapshot.profiles
    summary, most = job.summary, max(_FEWEST_CLUSTERS, cells // (len(profiles.columns) + 2))
    overall, clusters = segments(profiles, summary, most)
    return {
        "setting": setting,
        "job": job,
        "picture": _embedded(clusters_figure(snapshot, summary, legend=False)) if leading else None,
        "columns": profiles.columns,
        "separation": {column.name: column.separation for column in profiles.by_separation},
        "overall": overall,
        "clusters": clusters,
        "filled": any(filled for cluster in clusters for _, filled in cluster.values),
        "empty": summary["sizes"].count(0),
        "outliers": summary["outliers"],
        "notes": outlier_notes(summary),
        "changes": change_table(summary, min(most, MAX_SUMMARIZED)) if "changes" in summary else None,
    }


def _separating(profiles: list[dict[str, Any]]) -> list[str]:
    """Return the columns that separate the clusters most, over all the profiles."""
    totals: Counter = Counter()
    for profile in profiles:
        totals.update(profile["separation"])
    return [name for name, _ in totals.most_common(MAX_COLUMNS)]

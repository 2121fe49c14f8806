"""report.html: one file with no script and no outside reference."""

from base64 import b64encode
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from kmeans_lit.report.clusters import clusters_figure, thumbnail
from kmeans_lit.report.curves import MAX_GROUPS, curve_figure, variant_colors
from kmeans_lit.report.figures import colors, png
from kmeans_lit.report.ranking import SCORES, Group, Job, Ranking, Setting
from kmeans_lit.report.scoreboard import scoreboard
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.report.wording import counted, number, printable

_MAX_THUMBNAILS = 60
_NOTABLE_OFFSET = 0.25  # in standard deviations; a center nearer the mean than this is ordinary in that column


def render_page(out: Path, ranking: Ranking) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(number=number, counted=counted, printable=printable, tint=_tint)
    step = -(-len(ranking.settings) // _MAX_THUMBNAILS)
    pictured = [one for i, one in enumerate(ranking.settings) if i % step == 0 or one in ranking.winners]
    return environment.get_template("page.html").render(
        ranking=ranking,
        curves=[_curves(ranking, group) for group in ranking.groups[:MAX_GROUPS]],
        scoreboard=scoreboard(ranking),
        thumbnails=[
            (setting, _embedded(thumbnail(snapshot)))
            for setting in pictured
            if (snapshot := _snapshot(out, setting.best_job(ranking.score)))
        ],
        profiles=[profile for best in ranking.winners[:MAX_GROUPS] if (profile := _profile(out, best, ranking.score))],
    )


def _embedded(figure: Figure) -> str:
    return "data:image/png;base64," + b64encode(png(figure)).decode()


def _curves(ranking: Ranking, group: Group) -> dict[str, Any]:
    panels = {SCORES[score].title: _embedded(curve_figure(group, score, ranking.score)) for score in ranking.scores}
    return {"panels": panels, "legend": variant_colors(group)}


def _snapshot(out: Path, job: Job) -> Snapshot | None:
    """A resumed sweep may find an old job's folder tidied up; its scores still count."""
    try:
        return Snapshot.load(out / job.name)
    except (OSError, EOFError, BadZipFile):
        return None


def _profile(out: Path, setting: Setting, score: str) -> dict[str, Any] | None:
    job = setting.best_job(score)
    snapshot = _snapshot(out, job)
    if snapshot is None:
        return None
    sizes, names = job.summary["sizes"], job.summary.get("cluster_names")
    clusters = [
        {
            "number": cluster,
            "color": to_hex(color),
            "name": names[cluster] if names else None,
            "size": sizes[cluster],
            "row": job.summary["representatives"][cluster],
            "traits": [
                (column, offset)
                for column, offset in zip(snapshot.trait_columns[i], snapshot.trait_offsets[i], strict=True)
                if abs(offset) >= _NOTABLE_OFFSET
            ],
            "cells": np.column_stack([snapshot.centers[i], snapshot.representatives[i], snapshot.offsets[i]]),
        }
        for i, (cluster, color) in enumerate(zip(snapshot.clusters, colors(snapshot.clusters), strict=True))
    ]
    return {
        "label": setting.label,
        "job": job,
        "picture": _embedded(clusters_figure(snapshot, job.summary)),
        "columns": snapshot.columns,
        "clusters": sorted(clusters, key=lambda cluster: -cluster["size"]),
        "empty": sizes.count(0),
    }


def _tint(offset: float) -> str:
    """Return the class of a cell: up1 to up3, down1 to down3, or none."""
    level = np.searchsorted([_NOTABLE_OFFSET, 1, 2], abs(offset), side="right")
    return f"{'up' if offset > 0 else 'down'}{level}" if level else ""

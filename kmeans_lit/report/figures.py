"""The pictures: a run's clusters, and a sweep's scores against K. Nothing here touches pyplot."""

import io
import warnings
from dataclasses import replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from kmeans_lit.report.profiles import RunView
from kmeans_lit.report.ranking import INERTIAS, SCORES, Group, Ranking
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.wording import counted, printable, shortened

_MAX_NUMBERED = 50
_MAX_NAMED = 12
_THUMBNAIL_POINTS = 2_000  # more only add bytes
_CENTER: dict[str, Any] = {"marker": "X", "color": "black", "markeredgecolor": "white", "linestyle": ""}
_REPRESENTATIVE: dict[str, Any] = {"marker": "o", "color": "black", "markerfacecolor": "none", "linestyle": ""}
_NUMBER: dict[str, Any] = {
    "textcoords": "offset points",
    "fontsize": 9,
    "fontweight": "bold",
    "bbox": {"boxstyle": "round,pad=0.1", "facecolor": "white", "alpha": 0.8, "linewidth": 0},
}

MAX_GROUPS = 8
_PANEL_WIDTH, _PANEL_HEIGHT = 4.0, 2.9  # inches
_MAX_TICKS = 10
_DASHES = ["-", "--", "-.", ":"]  # variants often reach the same optimum, and would hide each other
_MARKERS = dict(zip("●■▲◆▼★✚", "os^Dv*P", strict=True))  # tell variants apart, as colors stand for clusters

_BASE_FONT = "DejaVu Sans"  # ships with matplotlib
_NO_FONT = (
    "clusters.png shows boxes for characters that no installed font has. Install a Noto font for their script, "
    "such as Noto Sans CJK (fonts-noto-cjk) for Chinese, Japanese and Korean."
)
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def write_clusters(out: Path, view: RunView, summary: dict[str, Any]) -> str | None:
    """Write clusters.png, and the snapshot for a sweep's page. Add the profiles to `summary`, and return any note."""
    snapshot = Snapshot.of(view, summary["sizes"])
    snapshot.save(out)
    (out / "clusters.png").write_bytes(png(figure := clusters_figure(snapshot, summary)))
    summary |= snapshot.profiles.entries(summary)
    return _NO_FONT if show_as_typed(figure) else None


def clusters_figure(snapshot: Snapshot, summary: dict[str, Any], legend: bool = True) -> Figure:
    figure = Figure(figsize=(7.5, 5.4) if legend else (5.4, 4.6))
    # Fixed, because a layout engine would double the time.
    axes = figure.add_axes((0.12, 0.13, 0.66, 0.8) if legend else (0.16, 0.15, 0.82, 0.77))
    _draw(axes, snapshot, scale=1)
    _style(axes)
    across, up = snapshot.axis_names
    axes.set_xlabel(across, fontsize=9)
    axes.set_ylabel(up, fontsize=9)
    if not up:
        axes.set_yticks([])  # the height is only jitter
    axes.set_title(_title(snapshot, summary), fontsize=10, y=1.02)
    if legend:
        _add_legend(axes, snapshot, summary)
    return figure


def _add_legend(axes: Axes, snapshot: Snapshot, summary: dict[str, Any]) -> None:
    entries = {"center": Line2D([], [], markersize=8, **_CENTER), "representative": Line2D([], [], **_REPRESENTATIVE)}
    if summary.get("cluster_names") and summary["k"] <= _MAX_NAMED:
        names = shortened(summary["cluster_names"], 16)
        for cluster, color in zip(snapshot.clusters, colors(snapshot.clusters), strict=True):
            entries[f"{cluster}: {names[cluster]}"] = Line2D([], [], marker="o", color=color, linestyle="")
    axes.legend(entries.values(), entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)


def thumbnail(snapshot: Snapshot) -> Figure:
    figure = Figure(figsize=(3.2, 2.8))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    some = slice(_THUMBNAIL_POINTS)  # the sample is in random order
    _draw(axes, replace(snapshot, points=snapshot.points[some], point_labels=snapshot.point_labels[some]), scale=0.6)
    return figure


def _draw(axes: Axes, snapshot: Snapshot, scale: float) -> None:
    """Markers shrink as they multiply, so that they never bury the points."""
    dot = scale * np.clip(200 / len(snapshot.points) ** 0.5, 2.5, 5.5)
    x, y = snapshot.points.T
    axes.scatter(x, y, s=dot**2, c=colors(snapshot.point_labels), alpha=0.75, linewidths=0)
    mark = scale * np.clip(45 / len(snapshot.clusters) ** 0.5, 3, 10)
    axes.plot(
        *snapshot.representative_points.T, markersize=1.3 * mark, markeredgewidth=mark**2 / 120, **_REPRESENTATIVE
    )
    axes.plot(*snapshot.center_points.T, markersize=mark, markeredgewidth=mark**2 / 150, **_CENTER)
    if len(snapshot.clusters) <= _MAX_NUMBERED * scale**2:
        for cluster, point in zip(snapshot.clusters, snapshot.center_points, strict=True):
            axes.annotate(str(cluster), point, (0.7 * mark, 0.5 * mark), **_NUMBER)


def _title(snapshot: Snapshot, summary: dict[str, Any]) -> str:
    title = f"{counted(summary['k'], 'cluster')} of {counted(summary['rows'], 'row')}"
    if len(snapshot.points) < summary["rows"]:
        title += f", {len(snapshot.points):,} shown"
    if len(snapshot.clusters) < np.count_nonzero(summary["sizes"]):
        title += f"; the {len(snapshot.clusters):,} largest marked"
    return title


def curves_figure(ranking: Ranking) -> Figure:
    """Return all scores in one figure."""
    groups = ranking.groups[:MAX_GROUPS]
    across = 2 if len(ranking.scores) == 4 else min(3, len(ranking.scores))
    down = -(-len(ranking.scores) // across)
    heights = [_PANEL_HEIGHT * down + 0.4 + 0.2 * len(variant_markers(group)) for group in groups]
    figure = Figure(figsize=(_PANEL_WIDTH * across, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)
    for group, part in zip(groups, parts.flat, strict=True):
        for position, score in enumerate(ranking.scores, 1):
            _draw_curve(part.add_subplot(down, across, position), group, score, ranking.score)
        part.suptitle(printable(group.verdict(ranking.score), 45 * across))
        if len(variants := variant_markers(group)) > 1:
            handles = [Line2D([], [], marker=_MARKERS[marker], color="0.2") for marker in variants.values()]
            names = shortened(list(variants), 50 * across)
            part.legend(handles, names, loc="outside lower center", frameon=False, fontsize=9)
    return figure


def curve_figure(group: Group, score: str, ranked_by: str) -> Figure:
    """Return one score on its own, for a page that arranges the panels to suit the screen."""
    figure = Figure(figsize=(_PANEL_WIDTH, _PANEL_HEIGHT))
    _draw_curve(figure.add_axes((0.17, 0.15, 0.8, 0.73)), group, score, ranked_by)
    return figure


def variant_markers(group: Group) -> dict[str, str]:
    return dict(zip(sorted({setting.variant for setting in group.settings}), cycle(_MARKERS)))


def _draw_curve(axes: Axes, group: Group, score: str, ranked_by: str) -> None:
    for (variant, marker), dashes in zip(variant_markers(group).items(), cycle(_DASHES)):
        settings = [setting for setting in group.settings if setting.variant == variant]
        points = [(setting.k, *spread.values()) for setting in settings if (spread := setting.spread(score))]
        ks, low, middle, high = np.reshape(points, (-1, 4)).T
        axes.plot(ks, middle, color="0.2", ls=dashes, marker=_MARKERS[marker], markersize=4 if len(ks) < 40 else 2)
        axes.vlines(ks, low, high, color="0.2", alpha=0.4, linewidth=4)
    if score not in INERTIAS and (favorite := group.best(score)) and (spread := favorite.spread(score)):
        axes.plot(favorite.k, spread["median"], "ko", markersize=10, markerfacecolor="none")
    if chosen := group.best(ranked_by):
        axes.axvline(chosen.k, color="0.5", linestyle=":", zorder=0)

    title, sign, _ = SCORES[score]
    better = "higher" if sign > 0 else "lower"
    hint = "look for a bend" if score in INERTIAS else f"{better} is better"
    axes.set_title(f"{title} ({hint})", fontsize=10, y=1, loc="right")  # the axis' multiplier sits on the left
    axes.set_xlabel("K")
    _style(axes)
    _mark_ks(axes, sorted({setting.k for setting in group.settings}))


def _style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.yaxis.get_offset_text().set_fontsize(8)
    axes.locator_params(nbins=6)
    axes.ticklabel_format(useOffset=False)


def _mark_ks(axes: Axes, ks: list[int]) -> None:
    # Ranges such as 2, 10, 100, 1000 would pile up at the left of a linear axis.
    if ks[-1] > 4 * np.median(ks):
        axes.set_xscale("log")
        axes.minorticks_off()
    elif len(ks) > _MAX_TICKS:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        return
    ticks = ks[:: -(-len(ks) // _MAX_TICKS)]
    axes.set_xticks(ticks, map(str, ticks))


def colors(indices: np.ndarray) -> np.ndarray:
    """Return an RGB row per index: the ten familiar colors, then hues that step far apart."""
    familiar = colormaps["tab10"](indices % 10)[:, :3]
    familiar[indices == 7] = 0.22, 0.23, 0.47  # in place of grey, which is for all that is no cluster
    hsv = np.column_stack([indices * _GOLDEN_RATIO % 1, 0.8 - 0.25 * (indices % 2), 0.92 - 0.14 * (indices % 3)])
    return np.where(indices[:, None] < 10, familiar, hsv_to_rgb(hsv))


def show_as_typed(figure: Figure) -> set[int]:
    """Let `$a$` be no formula, and any script find its font. Return the characters that no font has."""
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    families, lacking = _fonts("".join(text.get_text() for text in texts))
    for text in texts:
        text.set(parse_math=False, usetex=False, fontfamily=families)
    return lacking


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    show_as_typed(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # no installed font has it
        figure.savefig(buffer, format="png", dpi=130, facecolor="white", pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


@cache
def _fonts(text: str) -> tuple[list[str], set[int]]:
    """Return the font families that `text` needs, and the characters that none has."""
    families = [_BASE_FONT]
    missing = (
        set(map(ord, text.replace("\n", "")))
        - font_manager.get_font(font_manager.findfont(_BASE_FONT)).get_charmap().keys()
    )
    # Ask the system, because matplotlib's own list lacks the fonts that were installed after its first use.
    paths = font_manager.findSystemFonts() if missing else []
    for path in sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path)):
        try:
            font = font_manager.get_font(path)
            if found := set(filter(font.get_char_index, missing)):
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= found
        except (OSError, RuntimeError):  # unreadable, or a bitmap font that cannot be scaled
            continue
        if not missing:
            break
    return families, missing

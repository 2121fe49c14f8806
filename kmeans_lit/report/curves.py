"""Each score against K: the median over seeds as a line, and the seeds' range as a bar.

Groups that cannot be compared get panels of their own, since their scores need not even share a magnitude.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from kmeans_lit.report.figures import colors, literal
from kmeans_lit.report.ranking import SCORES, Group, Ranking
from kmeans_lit.report.wording import printable

MAX_GROUPS = 8
_PANEL_WIDTH, _PANEL_HEIGHT = 4.0, 2.9  # inches
_MAX_TICKS = 10
_DASHES = ["-", "--", "-.", ":"]  # variants often reach the same optimum, and would hide each other


def curves_figure(ranking: Ranking) -> Figure:
    """Return all scores in one figure."""
    groups = ranking.groups[:MAX_GROUPS]
    across = 2 if len(ranking.scores) == 4 else min(3, len(ranking.scores))
    down = -(-len(ranking.scores) // across)
    heights = [_PANEL_HEIGHT * down + 0.4 + 0.2 * len(variant_colors(group)) for group in groups]
    figure = Figure(figsize=(_PANEL_WIDTH * across, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(groups), squeeze=False, height_ratios=heights)
    for group, part in zip(groups, parts.flat, strict=True):
        for position, score in enumerate(ranking.scores, 1):
            _draw(part.add_subplot(down, across, position), group, score, ranking.score)
        title = printable(group.verdict(ranking.score), 45 * across)
        part.suptitle(title, **literal(title))
        if len(variants := variant_colors(group)) > 1:
            handles = [Line2D([], [], marker="o", color=color) for color in variants.values()]
            names = [printable(variant, 50 * across) for variant in variants]
            for text in part.legend(handles, names, loc="outside lower center", frameon=False, fontsize=9).get_texts():
                text.set(**literal(names))
    return figure


def curve_figure(group: Group, score: str, ranked_by: str) -> Figure:
    """Return one score on its own, for a page that arranges the panels to suit the screen."""
    figure = Figure(figsize=(_PANEL_WIDTH, _PANEL_HEIGHT))
    _draw(figure.add_axes((0.17, 0.15, 0.8, 0.73)), group, score, ranked_by)
    return figure


def variant_colors(group: Group) -> dict[str, str]:
    variants = sorted({setting.variant for setting in group.settings})
    return dict(zip(variants, map(to_hex, colors(np.arange(len(variants)))), strict=True))


def _draw(axes: Axes, group: Group, score: str, ranked_by: str) -> None:
    for position, (variant, color) in enumerate(variant_colors(group).items()):
        settings = [setting for setting in group.settings if setting.variant == variant]
        points = [(setting.k, *spread.values()) for setting in settings if (spread := setting.spread(score))]
        ks, low, middle, high = np.reshape(points, (-1, 4)).T
        dashes = _DASHES[position % len(_DASHES)]
        axes.plot(ks, middle, color=color, linestyle=dashes, marker="o", markersize=4 if len(ks) < 40 else 2)
        axes.vlines(ks, low, high, color=color, alpha=0.4, linewidth=4)
    if score != "inertia" and (favorite := group.best(score)) and (spread := favorite.spread(score)):
        axes.plot(favorite.k, spread["median"], "ko", markersize=10, markerfacecolor="none")
    if chosen := group.best(ranked_by):
        axes.axvline(chosen.k, color="0.5", linestyle=":", zorder=0)

    title, sign = SCORES[score]
    hint = "look for an elbow" if score == "inertia" else f"{'higher' if sign > 0 else 'lower'} is better"
    axes.set_title(f"{title} ({hint})", fontsize=10, y=1, loc="right")  # the axis' multiplier sits on the left
    axes.set_xlabel("K")
    axes.tick_params(labelsize=8)
    axes.locator_params(nbins=6)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.yaxis.get_offset_text().set_fontsize(8)
    axes.spines[["top", "right"]].set_visible(False)
    _mark_ks(axes, sorted({setting.k for setting in group.settings}))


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

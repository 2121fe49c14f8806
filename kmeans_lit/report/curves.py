"""Each score against K: the median over seeds as a line, and the seeds' range as a bar."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from kmeans_lit.report.figures import colors, literal
from kmeans_lit.report.ranking import SCORES, Ranking, Setting, grouped
from kmeans_lit.report.text import printable

_PANEL_WIDTH, _PANEL_HEIGHT = 4.0, 2.9  # inches
_MAX_TICKS = 10


def curves_figure(ranking: Ranking) -> Figure:
    """Return all scores in one figure, under the verdict."""
    across = 2 if len(ranking.scores) == 4 else min(3, len(ranking.scores))
    down = -(-len(ranking.scores) // across)
    series = legend(ranking)
    height = _PANEL_HEIGHT * down + 0.4 + 0.2 * len(series)
    figure = Figure(figsize=(_PANEL_WIDTH * across, height), layout="constrained")
    for position, score in enumerate(ranking.scores, 1):
        _draw(figure.add_subplot(down, across, position), ranking, score)
    figure.suptitle(printable(ranking.verdict, 45 * across), **literal(ranking.verdict))
    if series:
        handles = [Line2D([], [], marker="o", color=color) for color in series.values()]
        names = [printable(name, 50 * across) for name in series]
        for text in figure.legend(handles, names, loc="outside lower center", frameon=False, fontsize=9).get_texts():
            text.set(**literal(series))
    return figure


def curve_figure(ranking: Ranking, score: str) -> Figure:
    """Return one score on its own, for a page that arranges the panels to suit the screen."""
    figure = Figure(figsize=(_PANEL_WIDTH, _PANEL_HEIGHT))
    _draw(figure.add_axes((0.17, 0.15, 0.8, 0.73)), ranking, score)
    return figure


def legend(ranking: Ranking) -> dict[str, str]:
    """Return the color of each variant, or nothing where only K and the seed vary."""
    return {settings[0].variant: color for settings, color in _series(ranking) if settings[0].variant}


def _series(ranking: Ranking) -> list[tuple[list[Setting], str]]:
    series = grouped(ranking.settings, lambda setting: setting.variant)
    return list(zip(series, map(to_hex, colors(np.arange(len(series)))), strict=True))


def _draw(axes: Axes, ranking: Ranking, score: str) -> None:
    for settings, color in _series(ranking):
        points = [(setting.k, *spread.values()) for setting in settings if (spread := setting.spread(score))]
        ks, low, middle, high = np.reshape(points, (-1, 4)).T
        axes.plot(ks, middle, color=color, marker="o", markersize=4 if len(ks) < 40 else 2)
        axes.vlines(ks, low, high, color=color, alpha=0.4, linewidth=4)
    for group in ranking.groups if score != "inertia" else []:
        if (best := group.best(score)) and (spread := best.spread(score)):
            axes.plot(best.k, spread["median"], "ko", markersize=10, markerfacecolor="none")
    if ranking.best:
        axes.axvline(ranking.best.k, color="0.5", linestyle=":", zorder=0)

    title, sign = SCORES[score]
    hint = "look for an elbow" if score == "inertia" else f"{'higher' if sign > 0 else 'lower'} is better"
    axes.set_title(f"{title} ({hint})", fontsize=10, loc="right")  # the axis' multiplier sits on the left
    axes.set_xlabel("K")
    axes.tick_params(labelsize=8)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.yaxis.get_offset_text().set_fontsize(8)
    axes.spines[["top", "right"]].set_visible(False)
    _mark_ks(axes, sorted({setting.k for setting in ranking.settings}))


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

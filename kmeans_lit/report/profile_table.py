"""One job's profiles as the cells of the page."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_hex

from kmeans_lit.report.columns import CATEGORY, MISSING, Column, value_format
from kmeans_lit.report.descriptions import NOTABLE
from kmeans_lit.report.figures import colors
from kmeans_lit.report.formats import percent
from kmeans_lit.report.profiles import Profiles
from kmeans_lit.report.wording import number, printable

SHADES = 6  # categories that have a color. The rarer ones and the missing share grey.
_NAMED_SHARE, _MOST_NAMED = 0.05, 3  # of a mix, in words
_LONGEST = 24


class Part(NamedTuple):
    name: str
    share: float
    shade: int


class Cell(NamedTuple):
    text: str = ""
    below: str = ""
    tint: str = ""  # up1 to up3, or down1 to down3
    bar: tuple[Part, ...] = ()
    named: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Segment:
    number: int
    color: str
    name: str | None
    size: int
    share: str
    outlier: bool
    description: str
    representative: str
    means: list[Cell]
    values: list[tuple[str, bool]]  # the representative's, and whether each was filled in


def segments(profiles: Profiles, summary: dict[str, Any], most: int) -> tuple[list[Cell], list[Segment]]:
    """Return the cells of all rows together, and the `most` largest clusters, the largest first."""
    places = profiles.largest(summary["sizes"], most)
    columns, clusters = [column.of(places) for column in profiles.columns], profiles.clusters[places]
    overall, *means = zip(*(_mix(one) if one.kind == CATEGORY else _amounts(one) for one in columns), strict=True)
    values = list(zip(*map(_representatives, columns), strict=True))
    names, ids, outliers = summary.get("cluster_names"), summary.get("representative_ids"), set(summary["outliers"])
    return list(overall), [
        Segment(
            number=cluster,
            color=to_hex(color),
            name=names[cluster] if names else None,
            size=summary["sizes"][cluster],
            share=percent(summary["sizes"][cluster] / summary["rows"], 1),
            outlier=cluster in outliers,
            description=profiles.descriptions[places[i]],
            representative=printable(ids[cluster] or "-", 40) if ids else number(summary["representatives"][cluster]),
            means=list(means[i]),
            values=list(values[i]),
        )
        for i, (cluster, color) in enumerate(zip(clusters.tolist(), colors(clusters), strict=True))
    ]


def _amounts(column: Column) -> list[Cell]:
    typical = column.centers.tolist() if column.compressed else []
    write = value_format(column.kind, [], [float(column.overall), *column.means, *typical], column.deviation)
    return [Cell(write(float(column.overall)))] + [
        Cell(write(mean), f"typical {write(center)}" if column.compressed else "", _tint(offset))
        for mean, center, offset in zip(column.means, column.centers, column.offsets, strict=True)
    ]


def _mix(column: Column) -> list[Cell]:
    order = sorted(enumerate(column.categories), key=lambda each: (each[1] == MISSING, -column.overall[each[0]]))
    cells = []
    for shares in np.nan_to_num([column.overall, *column.means]).tolist():
        parts = [
            Part(printable(name, _LONGEST), shares[at], SHADES if name == MISSING else min(rank, SHADES))
            for rank, (at, name) in enumerate(order)
            if shares[at]
        ]
        bar, rest = [part for part in parts if part.shade < SHADES], [part for part in parts if part.shade == SHADES]
        bar += [Part("the rest", sum(part.share for part in rest), SHADES)] if len(rest) > 1 else rest
        named = sorted(parts, key=lambda part: -part.share)[:_MOST_NAMED]
        named = named[:1] + [part for part in named[1:] if part.share >= _NAMED_SHARE]
        cells.append(Cell(bar=tuple(bar), named=tuple(named)))
    return cells


def _representatives(column: Column) -> list[tuple[str, bool]]:
    """A filled-in mean has no say in the decimals."""
    values = column.representatives
    write = value_format(column.kind, column.categories, values[~column.filled], column.deviation, digits=5)
    return [(printable(write(value), _LONGEST), filled) for value, filled in zip(values, column.filled, strict=True)]


def _tint(offset: float) -> str:
    level = np.searchsorted([NOTABLE, 1, 2], abs(offset), side="right")
    return f"{'up' if offset > 0 else 'down'}{level}" if level else ""

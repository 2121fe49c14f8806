"""A line for each cluster, such as "high spend, recent sign-up, mostly Pro"."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kmeans_lit.report.columns import CATEGORY, DATE, MISSING, NUMBER, Column
from kmeans_lit.report.wording import printable
from kmeans_lit.tabular.preparation import OTHER

NOTABLE, CLEAR, EXTREME = 0.25, 0.5, 1.5  # in standard deviations from the mean of all rows
TRAITS, MOST_TRAITS = 4, 6
MOSTLY, OFTEN = 0.6, 0.25  # shares of a cluster
_LONGEST_NAME = 40
_SIDES = {NUMBER: ("low", "high"), DATE: ("early", "recent")}
_ANSWERS = {"true", "false", "yes", "no", "none", "other", "unknown", "missing", "low", "medium", "high"}


class Trait(NamedTuple):
    strength: float  # in standard deviations
    kind: str
    text: str
    separation: float = 1.0  # of its column


def describe(clusters: Sequence[Sequence[Trait]]) -> list[str]:
    """Name each cluster's clearest traits, and weaker ones where two clusters would read the same."""
    lines = [_line(traits, CLEAR, TRAITS) or _line(traits, NOTABLE, TRAITS // 2) for traits in clusters]
    uses = Counter(lines)
    return [
        (line if uses[line] == 1 else _line(traits, NOTABLE, MOST_TRAITS)) or "near the average"
        for line, traits in zip(lines, clusters, strict=True)
    ]


def amount_trait(name: str, offset: float, kind: str = NUMBER, separation: float = 1.0) -> Trait:
    degree = "very " if abs(offset) >= EXTREME else "" if abs(offset) >= CLEAR else "slightly "
    text = f"{degree}{_SIDES[kind][int(offset > 0)]} {printable(name, _LONGEST_NAME)}"
    return Trait(abs(offset), kind, text, separation)


def table_traits(columns: Sequence[Column], count: int) -> list[list[Trait]]:
    """Return a trait in each column for each of `count` clusters."""
    uses = Counter(category.casefold() for column in columns for category in column.categories)
    traits = [
        _category_traits(column, uses)
        if column.kind == CATEGORY
        else [amount_trait(column.name, offset, column.kind, column.separation) for offset in column.offsets]
        for column in columns
    ]
    return [[each[cluster] for each in traits] for cluster in range(count)]


def _line(traits: Sequence[Trait], least: float, most: int) -> str:
    """Columns that separate all clusters get in first. The chosen keep their order, which makes lines comparable."""
    strongest = sorted(traits, key=lambda trait: -trait.strength * trait.separation**0.5)[:most]
    chosen = [trait for trait in traits if trait in strongest and trait.strength >= least]
    chosen.sort(key=lambda trait: (NUMBER, DATE, CATEGORY).index(trait.kind))
    return ", ".join(trait.text for trait in chosen)


def _category_traits(column: Column, uses: Counter) -> list[Trait]:
    """Name the category that a cluster has most in excess of all rows, or else the one that it lacks."""
    shares, overall = np.nan_to_num(column.means), column.overall
    excess = (shares - overall) / np.sqrt(overall * (1 - overall)).clip(1e-6)
    own_names = [name for name in column.categories if name not in (OTHER, MISSING)]
    telling = all(uses[name.casefold()] == 1 and _speaks_for_itself(name) for name in own_names)
    names = [
        f"{printable(column.name, _LONGEST_NAME)} " * (not telling or name in (OTHER, MISSING))
        + printable(name, _LONGEST_NAME)
        for name in column.categories
    ]
    if truth := own_names == ["false", "true"]:
        names[:2] = f"not {printable(column.name, _LONGEST_NAME)}", printable(column.name, _LONGEST_NAME)
    traits = []
    for own, gaps in zip(shares, excess, strict=True):
        best, lacking = int(np.where(own >= OFTEN, gaps, -np.inf).argmax()), int(gaps.argmin())
        strength = gaps[best] if own[best] >= OFTEN else 0.0
        if own[best] < MOSTLY and own[lacking] < overall[lacking] / 5 and -gaps[lacking] > strength:
            strength, text = -gaps[lacking], f"{'rarely' if own[lacking] else 'never'} {names[lacking]}"
        elif truth and own[0] > 1 - 1e-12:
            text = f"never {names[1]}"
        else:
            word = "all" if own[best] > 1 - 1e-12 else "mostly" if own[best] >= MOSTLY else "often"
            text = f"{word} {names[best]}"
        traits.append(Trait(strength, CATEGORY, text, column.separation))
    return traits


def _speaks_for_itself(category: str) -> bool:
    """Pro does, while true, B or 3 needs the name of its column."""
    return category.casefold() not in _ANSWERS and sum(map(str.isalpha, category)) > (2 if category.isascii() else 1)

"""What each cluster is like, in the input's own terms, for a bounded number of columns and clusters."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.preparation import OTHER
from kmeans_lit.tabular.roles import column_name
from kmeans_lit.wording import Formatter, column_format, shortened

MISSING_CATEGORY = "(missing)"
_TIMED_WITHIN = 2  # days. Dates that deviate less are shown with their time.

MAX_COLUMNS = 24
MAX_SUMMARIZED = 100

NOTABLE, CLEAR, EXTREME = 0.25, 0.5, 1.5  # in standard deviations from the mean of all rows
TRAITS, MOST_TRAITS = 4, 6
MOSTLY, OFTEN = 0.6, 0.25  # shares of a cluster
_LONGEST_NAME = 40
_SIDES = {Kind.NUMBER: ("low", "high"), Kind.DATE: ("early", "recent")}
_ANSWERS = {"true", "false", "yes", "no", "none", "other", "unknown", "missing", "low", "medium", "high"}


@dataclass(frozen=True)
class ColumnProfile:
    """One input column in C clusters. A date is days since 1970, and a category one of G positions."""

    name: str
    means: np.ndarray  # C, or C x G shares; NaN where a cluster has no value
    overall: np.ndarray  # the same of all fitted rows
    deviation: float  # likewise; 0 for a category
    centers: np.ndarray  # C
    representatives: np.ndarray  # C
    filled: np.ndarray  # C: whether the representative had no value
    # These two are measured as the clustering saw the column.
    offsets: np.ndarray  # C: standard deviations from the mean of all rows; 0 for a category
    separation: float  # the share of its variance that lies between the clusters
    kind: Kind = Kind.NUMBER
    sign: str = ""  # a currency's, or %
    compressed: bool = False  # the center is then a typical value, and not the mean
    categories: list[str] = field(default_factory=list)

    def of(self, clusters: np.ndarray) -> Self:
        names = "means", "centers", "representatives", "filled", "offsets"
        return replace(self, **{name: getattr(self, name)[clusters] for name in names})

    def represented_by(self, values: np.ndarray) -> Self:
        """Take the representatives' values, where they have any."""
        if self.categories:  # a flag may hold other numbers than it was learnt from
            values = values.clip(0, len(self.categories) - 2)
        filled = np.isnan(values)
        return replace(self, representatives=np.where(filled, self.representatives, values), filled=filled)

    def plain(self, value: Any) -> Any:
        """Return a value for JSON: a number in full, a date or a category as text, and shares by their categories."""
        if np.ndim(value):
            return {name: share for name, share in zip(self.categories, value.tolist(), strict=True) if share > 0}
        write = float if self.kind == Kind.NUMBER else value_format(self.kind, self.categories, [], self.deviation)
        return write(value) if np.isfinite(value) else None


def value_format(
    kind: Kind, categories: Sequence[str], values: Iterable[float], spread: float | None = None, digits: int = 3
) -> Formatter:
    """Return a function that writes all of `values` alike. `spread` is the deviation of the column's rows."""
    amount = column_format(values, digits, spread=spread)
    unit: Any = "s" if spread and spread < _TIMED_WITHIN else "D"

    def write(value: float) -> str:
        if np.isnan(value):
            return "-"
        if kind == Kind.DATE:
            return np.datetime_as_string(np.datetime64(round(value * 86_400), "s"), unit).replace("T", " ")
        return categories[int(value)] if kind == Kind.CATEGORY else amount(value)

    return write


@dataclass(frozen=True)
class RunView:
    """What pictures and profiles are made from. Rows are float64, in the input's units or else as prepared."""

    columns: list[str] | None  # the input's
    sample: Any  # M x D, dense or SciPy's: at most 10,000 fitted rows, the same ones for every job of a sweep
    sample_labels: np.ndarray  # M
    centers: np.ndarray  # K x D
    representatives: np.ndarray  # K x D: the row nearest each center; NaN for an empty cluster
    mean: np.ndarray  # D, over the fitted rows
    deviation: np.ndarray  # D, likewise; 0 for a constant column
    standardized: bool  # distances were measured after (row - mean) / deviation
    cosine: bool  # and then between unit vectors
    means: np.ndarray  # K x D, of each cluster's rows or, under cosine, directions
    weights: np.ndarray  # K, of those rows
    filled: np.ndarray | None = None  # K x D: where the representatives had no value
    table: list[ColumnProfile] | None = None  # the input's columns for all K clusters, where a pass has measured them
    owners: np.ndarray | None = None  # D: which of those each feature was made from

    @property
    def width(self) -> int:
        """The number of the input's columns."""
        return len(self.mean if self.table is None else self.table)

    def short_names(self, limit: int) -> Callable[[int], str]:
        return partial(column_name, self.columns and shortened(self.columns, limit))

    def as_measured(self, rows: Any) -> Any:
        """Move rows to the space in which the run measured distances."""
        if self.standardized:
            rows = divided(rows - self.mean, self.deviation)
        return divided(rows, np.sqrt((rows * rows).sum(axis=1))[:, None]) if self.cosine else rows


def divided(values: Any, scale: np.ndarray) -> Any:
    return values / np.where(scale > 0, scale, np.inf)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` largest values, the largest first."""
    return np.argsort(-values, kind="stable")[:count]


class Trait(NamedTuple):
    strength: float  # in standard deviations
    kind: Kind
    text: str
    separation: float = 1.0  # of its column


@dataclass(frozen=True)
class Profiles:
    """The descriptions and the columns of C clusters, none of which is empty."""

    clusters: np.ndarray  # C numbers, ascending
    descriptions: list[str]  # C
    columns: list[ColumnProfile]  # those that separate the clusters most, in the input's order

    @classmethod
    def of(cls, view: RunView, sample: Any, clusters: np.ndarray) -> Self:
        if view.table is None:
            columns, traits = _of_numbers(view, sample, clusters)
        else:
            table = [column.of(clusters) for column in view.table]
            shown = np.sort(largest(np.array([column.separation for column in table]), MAX_COLUMNS))
            columns, traits = [table[at] for at in shown], table_traits(table, len(clusters))
        return cls(clusters, describe(traits), columns)

    @property
    def by_separation(self) -> list[ColumnProfile]:
        return sorted(self.columns, key=lambda column: -column.separation)

    def largest(self, sizes: list[int], count: int) -> np.ndarray:
        """Return positions among the C clusters, the largest first."""
        return largest(np.take(sizes, self.clusters), count)

    def entries(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Return the entries `separation` and `profiles` of summary.json."""
        if summary["columns"] is None and summary["width"] > MAX_COLUMNS:  # an embedding means nothing to a reader
            return {}
        profiles = [self._entry(place) for place in np.sort(self.largest(summary["sizes"], MAX_SUMMARIZED))]
        if summary.get("centers_only"):
            for profile in profiles:
                del profile["mean"]
        separation = {column.name: column.separation for column in self.by_separation}
        return {"separation": separation, "profiles": profiles}

    def _entry(self, place: int) -> dict[str, Any]:
        return {
            "cluster": int(self.clusters[place]),
            "description": self.descriptions[place],
            "center": {column.name: column.plain(column.centers[place]) for column in self.columns},
            "mean": {column.name: column.plain(column.means[place]) for column in self.columns},
            "representative": {column.name: column.plain(column.representatives[place]) for column in self.columns},
            "filled": [column.name for column in self.columns if column.filled[place]],
        }


def _of_numbers(view: RunView, sample: Any, clusters: np.ndarray) -> tuple[list[ColumnProfile], list[list[Trait]]]:
    """Profile plain numbers from the means that scoring has found, without another look at the rows."""
    means, shares = view.means, view.weights / view.weights.sum()
    overall = shares @ means
    gaps, deviation = means - overall, view.deviation
    if view.cosine:  # a cosine center has no length to set against the rows' own
        directions = view.as_measured(sample)
        middle = directions.mean(axis=0)
        gaps = (divided(means - view.mean, deviation) if view.standardized else means) - middle
        deviation = np.sqrt(((directions * directions).mean(axis=0) - middle**2).clip(0))
    spread = deviation * view.deviation if view.cosine and view.standardized else deviation
    separation = divided(np.einsum("k,kd,kd->d", shares, gaps, gaps), deviation**2).clip(0, 1)
    offsets = divided(gaps[clusters], deviation)
    columns = [
        ColumnProfile(
            column_name(view.columns, at), means[clusters, at], np.array(overall[at]), float(spread[at]),
            view.centers[clusters, at], view.representatives[clusters, at],
            np.zeros(len(clusters), bool) if view.filled is None else view.filled[clusters, at],
            offsets[:, at], float(separation[at]),
        )
        for at in np.sort(largest(separation, MAX_COLUMNS))
    ]  # fmt: skip
    farthest = np.sort(np.argpartition(-abs(offsets), min(MOST_TRAITS, view.width) - 1)[:, :MOST_TRAITS])
    name = view.short_names(_LONGEST_NAME)
    traits = [
        [amount_trait(name(at), own[at], separation=separation[at]) for at in ats]
        for own, ats in zip(offsets, farthest, strict=True)
    ]
    return columns, traits


def describe(clusters: Sequence[Sequence[Trait]]) -> list[str]:
    """Name each cluster's clearest traits, and weaker ones where two clusters would read the same."""
    lines = [_line(traits, CLEAR, TRAITS) or _line(traits, NOTABLE, TRAITS // 2) for traits in clusters]
    uses = Counter(lines)
    return [
        (line if uses[line] == 1 else _line(traits, NOTABLE, MOST_TRAITS)) or "near the average"
        for line, traits in zip(lines, clusters, strict=True)
    ]


def amount_trait(name: str, offset: float, kind: Kind = Kind.NUMBER, separation: float = 1.0) -> Trait:
    degree = "slightly "
    if abs(offset) >= CLEAR:
        degree = "very " if abs(offset) >= EXTREME else ""
    return Trait(abs(offset), kind, f"{degree}{_SIDES[kind][int(offset > 0)]} {name}", separation)


def table_traits(columns: Sequence[ColumnProfile], count: int) -> list[list[Trait]]:
    """Return a trait in each column for each of `count` clusters."""
    uses = Counter(category.casefold() for column in columns for category in column.categories)
    traits = [
        _category_traits(column, name, uses)
        if column.kind == Kind.CATEGORY
        else [amount_trait(name, offset, column.kind, column.separation) for offset in column.offsets]
        for column, name in zip(columns, shortened([column.name for column in columns], _LONGEST_NAME), strict=True)
    ]
    return [[each[cluster] for each in traits] for cluster in range(count)]


def _line(traits: Sequence[Trait], least: float, most: int) -> str:
    """Prefer the columns that separate all clusters. The traits keep their order, so that lines are comparable."""
    strongest = sorted(traits, key=lambda trait: -trait.strength * trait.separation**0.5)[:most]
    chosen = [trait for trait in traits if trait in strongest and trait.strength >= least]
    chosen.sort(key=lambda trait: (Kind.NUMBER, Kind.DATE, Kind.CATEGORY).index(trait.kind))
    return ", ".join(trait.text for trait in chosen)


def _category_traits(column: ColumnProfile, title: str, uses: Counter) -> list[Trait]:
    """Name the category that a cluster has most in excess of all rows, or else the one that it lacks."""
    shares, overall = np.nan_to_num(column.means), column.overall
    excess = (shares - overall) / np.sqrt(overall * (1 - overall)).clip(1e-6)
    own_names = [name for name in column.categories if name not in (OTHER, MISSING_CATEGORY)]
    telling = all(uses[name.casefold()] == 1 and _speaks_for_itself(name) for name in own_names)
    names = shortened(column.categories, _LONGEST_NAME)
    names = [name if telling and name not in (OTHER, MISSING_CATEGORY) else f"{title} {name}" for name in names]
    if truth := own_names == ["false", "true"]:
        names[:2] = f"not {title}", title
    traits = []
    for own, gaps in zip(shares, excess, strict=True):
        best, lacking = int(np.where(own >= OFTEN, gaps, -np.inf).argmax()), int(gaps.argmin())
        strength = gaps[best] if own[best] >= OFTEN else 0.0
        if own[best] < MOSTLY and own[lacking] < overall[lacking] / 5 and -gaps[lacking] > strength:
            strength, text = -gaps[lacking], f"{'rarely' if own[lacking] else 'never'} {names[lacking]}"
        elif truth and own[0] > 1 - 1e-12:
            text = f"never {names[1]}"
        elif own[best] > 1 - 1e-12:
            text = f"all {names[best]}"
        else:
            text = f"{'mostly' if own[best] >= MOSTLY else 'often'} {names[best]}"
        traits.append(Trait(strength, Kind.CATEGORY, text, column.separation))
    return traits


def _speaks_for_itself(category: str) -> bool:
    """Whether a category is clear without its column's name: "Pro" is, but "true", "B" and "3" are not."""
    return category.casefold() not in _ANSWERS and sum(map(str.isalpha, category)) > (2 if category.isascii() else 1)

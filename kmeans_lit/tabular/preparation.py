"""From a table of categories, dates and amounts to rows that k-means can measure, and back.

A *readable* row has one float64 per input column: a number in the input's units, a date as days since 1970, a category
as its place among the categories, and NaN where the value is missing. A *prepared* row has the model's columns.
"""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.columns import (
    MISSING,
    MOST_CATEGORIES,
    TOO_MANY,
    ColumnReading,
    Kind,
    category_key,
    category_name,
)

OTHER = "(other)"

RARE_SHARE = 0.005  # of the weight, below which a category counts as OTHER
MOST_KEPT = 100  # categories of one column
HEAVY_SKEW, HEAVY_KURTOSIS = 1.0, 9.0  # the second is an exponential's, and finds heavy tails on both sides
KNEES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9)  # the quantiles of the magnitudes that are tried
LEAST_GAIN = 0.05  # in log-likelihood per row, for which a column gives up its own units


@dataclass(frozen=True)
class PreparedColumn:
    """One input column. A category becomes a model column of 0 or 1 for each of its values, and any other kind one."""

    name: str  # "column 3" where the input has no names
    kind: Kind = Kind.NUMBER
    # Of a category: the commonest first, and always OTHER last, for rare and new ones. Of true/false: false, true.
    categories: tuple[str, ...] = ()
    sign: str = ""  # a currency's, such as "$" or "EUR", or "%". 12% is the number 12.
    date_order: str = ""  # "dmy" or "mdy", where the input writes dates like 31/01/2024
    knee: float = 0.0  # an amount is compressed to asinh(amount / knee): linear below the knee, logarithmic above
    flag: bool = False  # a number that was only ever 0 or 1, and so is scaled and described like true/false

    @property
    def shown_as(self) -> Kind:
        """Reports show true/false as a category, and a compressed amount as a number."""
        return {Kind.TRUTH: Kind.CATEGORY, Kind.COMPRESSED: Kind.NUMBER}.get(self.kind, self.kind)

    @property
    def model_columns(self) -> list[str]:
        if self.kind == Kind.CATEGORY:
            return [f"{self.name}={category}" for category in self.categories]
        return [f"log({self.name})" if self.kind == Kind.COMPRESSED else self.name]


@dataclass(frozen=True)
class Preparation:
    """What became of each input column. A model that has one keeps its columns and centers in prepared form.

    It scales nothing. Where the scaler standardizes, the columns of a category share one deviation, so that their
    variances add up to 1, like that of a number. `Dataset.readable` has an opened input's readable rows.
    """

    columns: tuple[PreparedColumn, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def model_columns(self) -> list[str]:
        """Such as "age", "log(spend)", "plan=Pro" and "plan=(other)"."""
        return [name for column in self.columns for name in column.model_columns]

    @property
    def changes_rows(self) -> bool:
        """Whether prepared rows differ from readable ones."""
        return any(column.kind in (Kind.COMPRESSED, Kind.CATEGORY) for column in self.columns)

    @cached_property
    def spans(self) -> list[slice]:
        """For each input column, the model columns that it became."""
        edges = accumulate((len(column.model_columns) for column in self.columns), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    @cached_property
    def owners(self) -> np.ndarray:
        """For each model column, the input column that it was made from."""
        return np.repeat(range(len(self.spans)), [span.stop - span.start for span in self.spans])

    def prepare(self, readable: np.ndarray) -> np.ndarray:
        """Return the prepared rows. A missing value is NaN in all of its model columns."""
        rows = np.asarray(readable, np.float64).take(self.owners, axis=1)
        for at, (column, span) in enumerate(zip(self.columns, self.spans, strict=True)):
            if column.kind == Kind.COMPRESSED:
                rows[:, span.start] = np.arcsinh(rows[:, span.start] / column.knee)
            elif column.kind == Kind.CATEGORY:
                rows[:, span] = readable[:, at, None] == np.arange(len(column.categories))
                rows[np.isnan(readable[:, at]), span] = np.nan
        return rows

    def restore(self, centers: Any) -> list[np.ndarray]:
        """Return K prepared rows, such as `model.centers`, in the input's terms: an array for each input column.

        That of a category or of true/false is K x categories, and holds their shares. Any other has K readable
        values. The center of a compressed amount is a typical one, close to the geometric mean.
        """
        centers, restored = np.asarray(centers, np.float64), []
        for column, span in zip(self.columns, self.spans, strict=True):
            part = centers[:, span]
            if column.categories:
                restored.append((np.hstack([1 - part, part]) if column.kind == Kind.TRUTH else part).clip(0, 1))
            else:
                restored.append(np.sinh(part[:, 0]) * column.knee if column.kind == Kind.COMPRESSED else part[:, 0])
        return restored

    def stored(self) -> list[dict[str, Any]]:
        """Return it in the types of JSON, which a weights-only checkpoint can hold too."""
        stored = (asdict(one) | {"kind": one.kind.value, "categories": list(one.categories)} for one in self.columns)
        return [{key: value for key, value in one.items() if key != "flag" or value} for one in stored]

    @classmethod
    def from_stored(cls, stored: list[dict[str, Any]]) -> "Preparation":
        columns = (PreparedColumn(**one) for one in stored)
        return cls(tuple(replace(one, kind=Kind(one.kind), categories=tuple(one.categories)) for one in columns))


def learn(
    names: list[str], readings: list[ColumnReading], rows: np.ndarray, weights: np.ndarray, auto: bool, drops: bool
) -> tuple[Preparation, dict[str, str]]:
    """Return the preparation, and the columns that it leaves out, with the reason.

    `rows` are as the reader gives them, with NaN. `drops` says that those with a missing value are not fitted.
    """
    weights, gaps = weights / weights.sum(), np.isnan(rows)
    left_out = {
        name: "mostly empty"
        for name, reading, share in zip(names, readings, weights @ gaps, strict=True)
        if reading.kind in (Kind.CATEGORY, Kind.DATE) and not reading.asked and share > 0.5
    }
    fitted = ~gaps[:, [name not in left_out for name in names]].any(1) if drops else np.ones(len(rows), bool)
    columns = []
    for name, reading, values in zip(names, readings, rows.T, strict=True):
        usable = fitted & ~np.isnan(values)
        found = left_out.get(name) or _learn_column(name, reading, values[usable], weights[usable], auto)
        if isinstance(found, PreparedColumn):
            columns.append(found)
        else:
            left_out[name] = found
    return Preparation(tuple(columns)), left_out


def _learn_column(
    name: str, reading: ColumnReading, values: np.ndarray, weights: np.ndarray, auto: bool
) -> PreparedColumn | str:
    weights = weights / (weights.sum() or 1)
    if reading.kind == Kind.CATEGORY:
        return _category(name, reading, values, weights)
    if reading.kind == Kind.DATE:
        return PreparedColumn(name, Kind.DATE, date_order=reading.form)
    if reading.kind == Kind.TRUTH:
        return PreparedColumn(name, Kind.TRUTH, ("false", "true"))
    if auto and not reading.log and set(np.unique(values)) == {0, 1}:
        return PreparedColumn(name, flag=True)
    knee = 0.0
    if reading.log:
        knee = _logarithm_knee(values, weights)
    elif auto:
        knee = _best_knee(values, weights)
    return PreparedColumn(name, Kind.COMPRESSED if knee else Kind.NUMBER, sign=reading.sign, knee=knee)


def _category(name: str, reading: ColumnReading, values: np.ndarray, weights: np.ndarray) -> PreparedColumn | str:
    found, codes = np.unique(values, return_inverse=True)
    shares = np.bincount(codes, weights).round(12)
    # An array's numbers are the categories themselves.
    names = [reading.values[int(value)] if reading.closed else category_name(value) for value in found]
    ranked = sorted(zip(-shares, map(category_key, names), names, strict=True))
    kept = {text: -share for share, key, text in ranked[:MOST_KEPT] if -share >= RARE_SHARE and key != OTHER}
    if len(found) > MOST_CATEGORIES or (len(found) and sum(kept.values()) < 0.5):
        if not reading.asked:
            return TOO_MANY
        raise UserError(
            f"Column '{name}' has too many categories: most rows are in rare ones, of {len(found):,} or more. "
            "Group them, or take it out of data.categories and data.columns."
        )
    if len(found) < 2 and not reading.asked:
        return "one value"
    # However rare, an NA that is a category must be known as one, or it would later be read as missing.
    lookalikes = [text for text in reading.values if category_key(text) in MISSING and text not in kept]
    return PreparedColumn(name, Kind.CATEGORY, (*kept, *lookalikes, OTHER))


@np.errstate(all="ignore")
def _best_knee(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the knee that makes a heavy-tailed column most like a normal one, or 0 if none helps."""
    scores = values - weights @ values
    scores /= np.sqrt(weights @ scores**2)
    if not (abs(weights @ scores**3) > HEAVY_SKEW or weights @ scores**4 > HEAVY_KURTOSIS):
        return 0.0
    values, weights = values[values != 0], weights[values != 0]  # a pile of zeros would favor ever smaller knees
    weights = weights / weights.sum()
    if np.ptp(values) == 0:
        return 0.0

    def likelihood(mapped: np.ndarray, log_slope: float) -> float:
        return log_slope - np.log(weights @ (mapped - weights @ mapped) ** 2) / 2

    knees = _quantiles(abs(values), weights, KNEES)
    found = [likelihood(np.arcsinh(values / knee), -weights @ np.log(np.hypot(values, knee))) for knee in knees]
    return float(knees[np.argmax(found)]) if max(found) > likelihood(values, 0) + LEAST_GAIN else 0.0


def _logarithm_knee(values: np.ndarray, weights: np.ndarray) -> float:
    """Return a knee that gives positive values their logarithm plus a constant, and leaves zeros near the others."""
    if not values.any():
        return 1.0
    if values.min() > 0:
        return float(values.min() / 16)
    return float(_quantiles(abs(values[values != 0]), weights[values != 0], KNEES[:1])[0])


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Take them just below each level, so that the rounding of the weights cannot choose between two values."""
    return np.quantile(values, np.array(levels) - 1e-9, weights=weights, method="inverted_cdf")

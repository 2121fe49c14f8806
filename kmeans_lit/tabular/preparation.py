"""From a table of categories, dates and amounts to rows that k-means can measure, and back.

A *readable* row has one float64 per input column: a number in the input's units, a date as days since 1970, a category
as its place in `Column.categories`, and NaN where the value is missing. A *prepared* row has the model's columns.
"""

from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

OTHER = "(other)"


class Kind(StrEnum):
    NUMBER = "number"
    COMPRESSED = "compressed amount"
    DATE = "date"
    CATEGORY = "category"
    TRUTH = "true/false"


@dataclass(frozen=True)
class Column:
    """One input column. A category becomes a model column of 0 or 1 for each of its values, and any other kind one."""

    name: str  # "column 3" where the input has no names
    kind: Kind = Kind.NUMBER
    # Of a category: the commonest first, and always OTHER last, for rare and new ones. Of true/false: false, true.
    categories: tuple[str, ...] = ()
    sign: str = ""  # a currency's, such as "$" or "EUR", or "%". 12% is the number 12.
    date_order: str = ""  # "dmy" or "mdy", where the input writes dates like 31/01/2024
    knee: float = 0.0  # an amount is compressed to asinh(amount / knee): linear below the knee, logarithmic above

    @property
    def model_columns(self) -> list[str]:
        if self.kind == Kind.CATEGORY:
            return [f"{self.name}={category}" for category in self.categories]
        return [f"log({self.name})" if self.kind == Kind.COMPRESSED else self.name]


@dataclass(frozen=True)
class Preparation:
    """It is `model.preparation`. `model.columns`, `model.centers` and the scaler are then those of prepared rows.

    It scales nothing. Where the scaler standardizes, the columns of a category share one deviation, so that their
    variances add up to 1, like that of a number. `Dataset.readable` has an opened input's readable rows.
    """

    columns: tuple[Column, ...]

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
        return [asdict(one) | {"kind": one.kind.value, "categories": list(one.categories)} for one in self.columns]

    @classmethod
    def from_stored(cls, stored: list[dict[str, Any]]) -> "Preparation":
        columns = (Column(**one) for one in stored)
        return cls(tuple(replace(one, kind=Kind(one.kind), categories=tuple(one.categories)) for one in columns))

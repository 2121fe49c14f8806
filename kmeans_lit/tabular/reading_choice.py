"""Decide what each feature is read as: by a model, by the options, or by what it holds."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.amounts import read_amounts, sign_among
from kmeans_lit.tabular.column_kinds import guess_kind, is_calendar_year, is_true_or_false, reading_of
from kmeans_lit.tabular.identifiers import DATES, TEXT, identifier_reason, names_rows
from kmeans_lit.tabular.readings import AMOUNT, CATEGORY, DATE, NUMBER, TOO_MANY, TRUTH, Reading
from kmeans_lit.tabular.roles import Roles, columns_to_prepare
from kmeans_lit.tabular.table import CellBlock, Table

YEAR = "a calendar year, which says when a row was recorded"


def by_position(fitted: dict[str, Reading]) -> list[int]:
    """Return where a model's features were, if its input had no names."""
    found = [re.fullmatch(r"column (\d+)", name) for name in fitted]
    return [int(match[1]) for match in found if match] if all(found) else []


@dataclass
class ReadingChoice:
    tables: list[Table]
    sample: CellBlock
    config: DataConfig
    roles: Roles
    fitted: dict[str, Reading]  # of a model with a preparation
    misjudged: Collection[tuple[int, str]]

    def __post_init__(self) -> None:
        self.table, self.auto = self.tables[0], self.config.scale == "auto"
        self.width = len(self.table.types) - self.table.added
        self.categories, self.logs = columns_to_prepare(self.config, self.table.names, self.width, self.roles)

    def placed_as_fitted(self) -> list[int]:
        """Return the model's features, where there are no names to find them by."""
        free = [column for column in range(self.width) if column not in self.roles.reserved]
        if len(free) == len(self.fitted):
            return free
        if self.fitted and not ((places := by_position(self.fitted)) and set(places) <= set(free)):
            raise UserError(
                f"The model has {len(self.fitted)} columns, and {self.table.name} has {len(free)} that no names match. "
                "List the features in the model's order in data.columns."
            )
        return by_position(self.fitted)

    def fault(self, column: int, plain_fault: str | None) -> str | None:
        """Return why a column is no feature, given why it would be none if only plain numbers were."""
        cells = self.sample.columns[column]
        if column in self.categories | self.logs or (plain_fault == TEXT and self._is_truth(column)):
            return None
        if not self.auto or column in self.table.excluded:
            return plain_fault
        if (column, CATEGORY) in self.misjudged:
            return TOO_MANY
        if plain_fault is None and is_calendar_year(self.table, column, cells):
            return YEAR
        if plain_fault is None and cells.type == pa.string():  # such as the phone number 555 123 456
            return identifier_reason(self.table, column, cells, read_amounts(cells, "", self.table.notation.decimal)[0])
        return None if self._can_prepare(column, plain_fault) else plain_fault

    def auto_reads(self, column: int, reason: str) -> bool:
        return not self.auto and column not in self.table.excluded and self._can_prepare(column, reason)

    def readings(self, features: list[int], asked: bool) -> list[Reading]:
        """`asked` says that the features were named, by the user or a model."""
        if not self.fitted:
            wanted = [self._wanted(column, asked or column in self.categories | self.logs) for column in features]
        elif len(self.fitted) == len(features):
            wanted = list(self.fitted.values())
        else:
            raise UserError(f"The model has {len(self.fitted)} columns, but this input has {len(features)}.")
        if not self.auto and all(reading.kind == NUMBER for reading in wanted):
            return []
        if self.config.date_order:
            wanted = [one._replace(form=self.config.date_order) if one.kind == DATE else one for one in wanted]
        return [
            reading_of(self.tables, self.sample, column, reading._replace(name=self.table.column_name(column)))
            for column, reading in zip(features, wanted, strict=True)
        ]

    def _wanted(self, column: int, asked: bool) -> Reading:
        cells = self.sample.columns[column]
        if column in self.categories or column in self.logs:
            return Reading(AMOUNT if column in self.logs else CATEGORY, asked=True, log=column in self.logs)
        if self._is_truth(column) and (cells.type == pa.string() or self.auto or self.categories or self.logs):
            return Reading(TRUTH, asked=asked)
        if not self.auto:
            return Reading()
        kind = guess_kind(self.table, column, cells)
        return Reading(CATEGORY if kind in (None, TRUTH) else str(kind), asked=asked)

    def _is_truth(self, column: int) -> bool:
        return (column, TRUTH) not in self.misjudged and is_true_or_false(self.sample.columns[column])

    def _can_prepare(self, column: int, fault: str | None) -> bool:
        """Text whose first rows are empty or numbers, but whose later rows are not, stays out."""
        cells = self.sample.columns[column]
        kind = guess_kind(self.table, column, cells) if fault in (TEXT, DATES) else None
        if kind == CATEGORY:
            return not names_rows(self.table.column_name(column), cells)
        return kind in (DATE, TRUTH) or (kind == AMOUNT and bool(sign_among(cells)))

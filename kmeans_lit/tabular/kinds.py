"""Decide what kind of column each feature is read as: by a model, by the options, or by what a sample of it holds."""

import re
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular import dates
from kmeans_lit.tabular.cells import (
    EITHER_MARK,
    Notation,
    decimal_mark,
    infer_notation,
    is_number,
    matching,
    plain_floats,
    present,
    read_amounts,
    sign_among,
    tally,
)
from kmeans_lit.tabular.census import Doubt, Sample
from kmeans_lit.tabular.columns import MOST_CATEGORIES, TOO_MANY, ColumnReading, Kind
from kmeans_lit.tabular.identifiers import DATES, MOSTLY, TEXT, holds_date_numbers, identifier_reason, names_rows
from kmeans_lit.tabular.roles import Roles, columns_to_prepare
from kmeans_lit.tabular.table import Table

YEAR = "a calendar year, which says when a row was recorded"

TRIED_CELLS, LONGEST_VALUE = 200, 200  # longer text is prose
REGION_CODE = r"^\s*([A-Z]{2}|EMEA|APAC|LATAM)\s*$"  # beside these, NA is North America or Namibia
VERSION = r"^\d\.\d\d?\.\d\d$|^\d\d\.\d\.\d\d$"  # which could pass for a date
YEAR_NAME = re.compile(
    r"((calendar|fiscal|survey|study|sample|data|report(ing)?|observation)[\W_]*)?"
    r"(year|yr|season|jahr|année|annee|año|ano|anno|jaar|år|rok|год|年份?|年度|연도)",
    re.IGNORECASE,
)


def by_position(fitted: dict[str, ColumnReading]) -> list[int]:
    """Return where a model's features were, if its input had no names."""
    found = [re.fullmatch(r"column (\d+)", name) for name in fitted]
    return [int(match[1]) for match in found if match] if all(found) else []


@dataclass
class ReadingChoice:
    tables: list[Table]
    sample: Sample
    config: DataConfig
    roles: Roles
    fitted: dict[str, ColumnReading]  # of a model with a preparation

    def __post_init__(self) -> None:
        self.table, self.auto = self.tables[0], self.config.scale == "auto"
        self.categories, self.logs = columns_to_prepare(self.config, self.table.names, self.table.width, self.roles)

    def placed_as_fitted(self) -> list[int]:
        """Return the model's features, where there are no names to find them by."""
        free = [column for column in range(self.table.width) if column not in self.roles.reserved]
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
        name, cells = self.table.column_name(column), self.sample[column]
        if column in self.categories | self.logs or (plain_fault == TEXT and is_true_or_false(cells)):
            return None
        if not self.auto or column in self.table.excluded:
            return plain_fault
        if plain_fault is None and is_calendar_year(self.table, column, cells):
            return YEAR
        if plain_fault is None and cells.type == pa.string():  # such as the phone number 555 123 456
            return identifier_reason(self.table, column, cells, read_amounts(cells, "", self.table.notation.decimal)[0])
        if self._can_prepare(column, plain_fault):
            return None
        repeats = plain_fault == TEXT and cells.type == pa.string() and not names_rows(name, cells)
        return TOO_MANY if repeats and MOST_CATEGORIES < len(pc.unique(cells)) < MOSTLY * len(cells) else plain_fault

    def auto_reads(self, column: int, reason: str) -> bool:
        return not self.auto and column not in self.table.excluded and self._can_prepare(column, reason)

    def readings(self, features: list[int], asked: bool) -> list[ColumnReading]:
        """`asked` says that the features were named, by the user or a model."""
        if not self.fitted:
            wanted = [self._wanted(column, asked or column in self.categories | self.logs) for column in features]
        elif len(self.fitted) == len(features):
            wanted = list(self.fitted.values())
        else:
            raise UserError(f"The model has {len(self.fitted)} columns, but this input has {len(features)}.")
        if not self.auto and all(reading.kind == Kind.NUMBER for reading in wanted):
            return []
        if self.config.date_order:
            wanted = [one._replace(form=self.config.date_order) if one.kind == Kind.DATE else one for one in wanted]
        return [
            self._as_written(column, reading._replace(name=self.table.column_name(column)))
            for column, reading in zip(features, wanted, strict=True)
        ]

    def _as_written(self, column: int, wanted: ColumnReading) -> ColumnReading:
        """Add to `wanted`, which may be a model's, how this input writes the column."""
        cells = self.sample[column]
        if wanted.kind == Kind.AMOUNT:
            return _as_amount(self.tables, self.sample, column, wanted)
        if cells.type != pa.string():
            return wanted
        if wanted.kind == Kind.DATE:
            return _as_date(self.tables, cells, column, wanted._replace(last_year=self.config.last_year))
        is_open = wanted.kind == Kind.CATEGORY and not wanted.closed
        if is_open and matching(cells, r"^\s*NA\s*$").any() and matching(pc.unique(cells), REGION_CODE).sum() > 1:
            return wanted._replace(values=["NA"])
        return wanted

    def _wanted(self, column: int, asked: bool) -> ColumnReading:
        cells = self.sample[column]
        if column in self.categories or column in self.logs:
            return ColumnReading(
                Kind.AMOUNT if column in self.logs else Kind.CATEGORY, asked=True, log=column in self.logs
            )
        if is_true_or_false(cells) and (cells.type == pa.string() or self.auto or self.categories or self.logs):
            return ColumnReading(Kind.TRUTH, asked=asked)
        if not self.auto:
            return ColumnReading()
        kind = guess_kind(self.table, column, cells)
        return ColumnReading(Kind.CATEGORY if kind is None or kind == Kind.TRUTH else kind, asked=asked)

    def _can_prepare(self, column: int, fault: str | None) -> bool:
        """Whether data.scale=auto can use a column that was left out as text or as dates."""
        cells = self.sample[column]
        kind = guess_kind(self.table, column, cells) if fault in (TEXT, DATES) else None
        if kind == Kind.CATEGORY:
            return not names_rows(self.table.column_name(column), cells)
        return kind in (Kind.DATE, Kind.TRUTH) or (kind == Kind.AMOUNT and bool(sign_among(cells)))


def is_true_or_false(cells: pa.Array) -> bool:
    if cells.type != pa.string():
        return bool(pa.types.is_boolean(cells.type))
    cells = present(pc.unique(cells)).drop_null()
    return len(cells) > 0 and bool(matching(cells, "(?i)^(true|false)$").all())


def _is_mostly_numbers(cells: pa.Array) -> bool:
    numbers, words = tally(cells)
    return bool(numbers >= words)


def is_calendar_year(table: Table, column: int, cells: pa.Array) -> bool:
    """A column named just `year` says when a row was recorded, while `birth_year` describes the row."""
    if not YEAR_NAME.fullmatch(table.column_name(column)):
        return False
    years = table.notation.numbers(cells)
    return bool(np.isin(years[~np.isnan(years)], np.arange(1800, 2200)).all())


def guess_kind(table: Table, column: int, cells: pa.Array) -> Kind | None:
    """Return how data.scale=auto reads a column, or None if it cannot."""
    if is_true_or_false(cells):
        return Kind.TRUTH
    if dates.is_date(cells.type) or holds_date_numbers(table, column, cells):
        return Kind.DATE
    if pa.types.is_dictionary(table.stored_types[column]) and is_number(cells.type):  # a Categorical of numbers
        return Kind.CATEGORY
    if cells.type != pa.string():
        return Kind.NUMBER if is_number(cells.type) else None
    if _is_mostly_numbers(cells):
        return Kind.AMOUNT
    texts = present(cells).drop_null()
    some = texts.take(np.arange(0, len(texts), 1 + len(texts) // TRIED_CELLS))
    if pc.mean(pc.utf8_length(some)).as_py() > LONGEST_VALUE:
        return None
    if (sign := sign_among(some)) and min(read_amounts(some, sign, mark)[1].mean() for mark in ".,") < 0.5:
        return Kind.AMOUNT
    if min((dates.read_dates(some, order)[1] | matching(some, VERSION)).mean() for order in dates.ORDERS) < 0.5:
        return Kind.DATE
    distinct = pc.count_distinct(pc.utf8_lower(texts)).as_py()
    return Kind.CATEGORY if 2 * distinct <= len(texts) and distinct <= MOST_CATEGORIES else None


def notation_of(tables: list[Table], sample: Sample) -> Notation:
    """Return how delimited text writes its numbers. A stray 2.1 in a column of words shows nothing."""
    texts = {at: cells for at, cells in sample.items() if at not in tables[0].excluded and _is_mostly_numbers(cells)}
    if notation := infer_notation(
        pa.chunked_array(texts.values(), pa.string()).combine_chunks(), tables[0].delimiter == ";"
    ):
        return notation
    column = next(column for column, cells in texts.items() if matching(cells, EITHER_MARK).any())
    raise _unclear_decimal_mark(_example(tables, column, EITHER_MARK), sample)


def _unclear_decimal_mark(example: str, sample: Sample) -> Doubt:
    mend = "Name the decimal mark: data.decimal=point or data.decimal=comma."
    return Doubt(f"{example} may have decimals or be in the thousands. {mend}", sample)


def _as_amount(tables: list[Table], sample: Sample, column: int, wanted: ColumnReading) -> ColumnReading:
    table, cells, sign, decimal = tables[0], sample[column], "", "."
    abroad = table.notation.semicolons or table.notation.decimal != "."
    if cells.type == pa.string() and (abroad or plain_floats(cells) is None):
        sign = sign_among(cells)
        if (found := decimal_mark(cells, sign, table.notation)) is None:
            raise _unclear_decimal_mark(_example(tables, column, r"\d[.,]\d"), sample)
        decimal, cells = found, present(cells)
    clash = sign != wanted.sign and ("%" in (sign, wanted.sign) or (sign and wanted.sign))
    if wanted.closed and clash and matching(cells.cast(pa.string()), "[1-9]").any():
        example = _example(tables, column, rf"\Q{sign}\E" if sign else "[1-9]")
        raise Doubt(
            f"{example} has {f'the sign {sign}' if sign else 'no sign'}, but the "
            f"model was fitted on amounts {f'in {wanted.sign}' if wanted.sign else 'without one'}. Write them alike.",
            [column],
        )
    return wanted._replace(sign=sign, form=decimal)


def _as_date(tables: list[Table], cells: pa.Array, column: int, wanted: ColumnReading) -> ColumnReading:
    """Find the order of dates like 01/02/2024, and refuse years of two digits whose century is unclear."""

    def doubt(pattern: str, fault: str) -> Doubt:
        return Doubt(f"{_example(tables, column, pattern)} {fault} the dates as 2024-01-31.", [column])

    if not wanted.form and matching(cells, dates.YEAR_LAST).any():
        if dates.may_start_with_year(cells):
            raise doubt(dates.YEAR_LAST, "may start or end with the year. Write")
        shown = dates.orders_shown(cells)  # where none shows it: nobody puts the month first between points
        if not any(shown.values()) and not matching(cells, r"^\s*\d\d?\. ?\d\d?\.").any():
            fault = "may have the day or the month first, and no date in the column tells which"
            raise doubt(dates.YEAR_LAST, f"{fault}. Say so with data.date_order=dmy or data.date_order=mdy, or write")
        wanted = wanted._replace(form="mdy" if shown["mdy"] > shown["dmy"] else "dmy")
    if wanted.last_year is None and len(leaping := cells.filter(dates.leaping_a_century(cells, wanted.form))):
        mend = f"Give the latest year that two digits may stand for, such as data.last_year={date.today().year}"
        raise doubt(
            rf"\Q{leaping[0]}\E", f"may be in this century or, like other dates there, in the last. {mend}, or write"
        )
    return wanted


def _example(tables: list[Table], column: int, pattern: str) -> str:
    """Return the first cell that matches, after its place."""
    for table in tables:
        for block in table.blocks([column]):
            cells = table.readable(block, [column]).columns[column].cast(pa.string())
            if len(rows := np.flatnonzero(matching(cells, pattern))):
                return f"{table.locate(block.places[rows[0]], column)}: {cells[rows[0]].as_py()[:40]!r}"
    return f"Column '{tables[0].column_name(column)}'"

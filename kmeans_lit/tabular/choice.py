"""Decide which columns of a table are the features, and point out those that may have been misjudged."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import count_numbers_and_words, quantity_among
from kmeans_lit.tabular.columns import ColumnReading, Expected, Kind
from kmeans_lit.tabular.dates import is_date
from kmeans_lit.tabular.identifiers import (
    DATES,
    IDENTIFIERS,
    TEXT,
    counts_rows,
    identifier_reason,
    key_reason,
    names_rows,
)
from kmeans_lit.tabular.kinds import ReadingChoice, by_position
from kmeans_lit.tabular.roles import Roles, assign_roles, check_width
from kmeans_lit.tabular.table import CellBlock, Table, is_embedding, is_number
from kmeans_lit.tabular.vectors import are_printed_vectors, is_text_list, lengths
from kmeans_lit.wording import listing

SAMPLE_ROWS = 10_000
EMPTY, NESTED = "empty", "not a single value"

Tallies = dict[int, np.ndarray]  # the counts of numbers and of words, by column

FEW_VALUES = 10  # such as 1st, 2nd and 3rd make good categories


class Part(NamedTuple):
    columns: list[int]
    width: int
    dtype: np.dtype


@dataclass(frozen=True)
class ColumnChoice:
    """The role of each column of a table, by its position. It is kept in the cache as JSON."""

    features: list[int]
    embedding: int  # the length of the lists if the one feature column holds lists, else 0
    dtype: str
    label: int | None
    weight: int | None
    identifying: list[int]  # the identifiers and the label
    # The columns whose first rows are text or empty. They become features if most of their rows hold numbers.
    watched: list[int]
    left_out: dict[str, str]
    notes: list[str]
    preparable: list[str] = field(default_factory=list)  # left out, but of use to data.scale=auto
    readings: list[ColumnReading] = field(default_factory=list)  # by feature; none if all are plain numbers
    by_model: bool = False  # no option can then change the features, or how they are read

    @cached_property
    def summable(self) -> "ColumnChoice":
        """The choice of only those features that a row of totals adds up."""
        kept = [at for at, reading in enumerate(self.readings) if reading.is_numeric]
        if len(kept) == len(self.readings):
            return self
        return replace(self, features=[self.features[at] for at in kept], readings=[self.readings[at] for at in kept])

    @property
    def in_doubt(self) -> bool:
        """Whether only a read of all rows settles how the features are read."""
        growing = any(one.kind == Kind.CATEGORY and not one.closed for one in self.readings)
        return growing or any(one.kind == Kind.TRUTH and not one.asked for one in self.readings)

    @property
    def parts(self) -> dict[str, Part]:
        """The matrices that the columns decode to, by their names in a `Source`."""
        features = {"features": Part(self.features, self.embedding or len(self.features), np.dtype(self.dtype))}
        others = [("labels", self.label, np.int32), ("weights", self.weight, np.float64)]
        return features | {key: Part([at], 1, np.dtype(kind)) for key, at, kind in others if at is not None}


def tally(cells: pa.Array) -> np.ndarray:
    """Count a column's numbers and its words. Missing cells are neither."""
    if cells.type == pa.string():
        return np.array(count_numbers_and_words(cells))
    if not is_number(cells.type):
        return np.array([0, len(cells) - cells.null_count])
    return np.array([len(cells) - pc.sum(cells.is_null(nan_is_null=True)).as_py(), 0])


def is_numeric(numbers: int, words: int) -> bool:
    return numbers >= max(1, words)


def choose_columns(
    tables: list[Table], sample: CellBlock, config: DataConfig, expected: Expected, tallies: Tallies,
    misjudged: Collection[tuple[int, str]] = (),
) -> ColumnChoice:  # fmt: skip
    """Choose by the first rows, and by `tallies` for the columns that have been counted to the end.

    `misjudged` pairs columns with the kinds that later rows have shown them not to be.
    """
    table, fitted = tables[0], expected if isinstance(expected, dict) else {}
    lists = [
        column
        for column, kind in enumerate(table.types)
        if is_embedding(kind) or (column not in table.excluded and are_printed_vectors(sample.columns[column]))
    ]
    unnamed = not any((table.names or [])[: len(table.types) - table.added])
    strangers = not set(expected or []) & set(table.column_names)
    if unnamed or (strangers and (lists or by_position(fitted))):
        expected = None  # the numbers of an embedding go by position
    roles = assign_roles(config, table.names, len(table.types) - table.added, expected)
    lists = [column for column in lists if column not in roles.reserved]
    if len(lists) > 1 and not roles.features:
        names = listing([table.column_name(column) for column in lists])
        raise UserError(f"{table.name} has several columns of lists: {names}. Choose one with data.columns.")
    kinds = ReadingChoice(tables, sample, config, replace(roles, features=roles.features or lists), fitted, misjudged)
    chosen = roles.features or lists or kinds.placed_as_fitted()
    for column, kind in enumerate([] if chosen else table.types):
        if column not in roles.reserved and re.search(r"list<\w+: (halffloat|float|double)", str(kind)):
            raise UserError(
                f"Column '{table.column_name(column)}' of {table.name} holds vectors inside other values ({kind}). "
                "Save them as a column of flat lists or, to cluster other columns, name those in data.columns."
            )
    judged = sorted(set(sample.columns) - set(chosen))
    faults = {column: _fault(table, column, sample.columns[column], tallies.get(column)) for column in judged}
    faults |= {at: kinds.fault(at, faults[at]) for at in judged if at not in roles.reserved and not chosen}
    features = chosen or [column for column in judged if not faults[column] and column not in roles.reserved]
    unchosen = "not in data.columns" if config.columns is not None else "not a feature of the model"
    if lists and not roles.features:
        unchosen = "beside the embedding"
    reasons = {column: faults[column] or unchosen for column in sorted(set(judged) - set(features))} | roles.reserved
    embedded = len(features) == 1 and features[0] in lists
    readings = [] if embedded else kinds.readings(features, asked=bool(chosen))
    _check_types(tables, features, readings, roles, embedded)

    def identifies(column: int) -> bool:
        if column in features or column == roles.weight:
            return False
        if faults[column] in IDENTIFIERS or (name := table.column_name(column)) in table.saved_index:
            return True
        return column < len(table.types) - table.added and names_rows(name, sample.columns[column])

    identifying = [column for column in judged if column == roles.label or identifies(column)]
    numbers = [at for at, one in zip_longest(features, readings) if one is None or one.is_numeric]
    categories = [
        at for at, one in zip(features, readings, strict=False) if one.kind == Kind.CATEGORY and not one.asked
    ]
    told = reasons | {at: key_reason(table.column_name(at), sample.columns[at], reasons[at]) for at in identifying}
    return ColumnChoice(
        features=features,
        embedding=_embedding_length(table, sample, features[0]) if embedded else 0,
        dtype=_common_dtype(tables, features),
        label=roles.label,
        weight=roles.weight,
        identifying=identifying,
        watched=[] if chosen else [at for at in reasons if reasons[at] in (TEXT, EMPTY) and at not in table.excluded],
        left_out={table.column_name(column): reason for column, reason in told.items()},
        notes=[] if chosen else counter_notes(table, sample, numbers) + quantity_notes(table, sample, told, categories),
        preparable=[] if chosen else [table.column_name(at) for at in reasons if kinds.auto_reads(at, reasons[at])],
        readings=readings,
        by_model=bool(expected or fitted),
    )


def _fault(table: Table, column: int, cells: pa.Array, counted: np.ndarray | None) -> str | None:
    """Return why a column is no feature, or None if it is one."""
    if column in table.excluded:
        return table.excluded[column]
    if pa.types.is_nested(cells.type):
        return NESTED
    if pa.types.is_temporal(cells.type):
        return DATES
    numbers, words = tally(cells) if counted is None else counted
    if not is_numeric(numbers, words):
        return TEXT if words else EMPTY
    return identifier_reason(table, column, cells, table.notation.parse_leniently(cells))


def _check_types(
    tables: list[Table], features: list[int], readings: list[ColumnReading], roles: Roles, embedded: bool
) -> None:
    read_as = {column: reading.kind for column, reading in zip(features, readings, strict=False)}
    for table in tables:
        for column in [*features, *([] if roles.weight is None else [roles.weight])]:
            kind = table.types[column]
            scalar = is_number(kind) or kind in (pa.string(), pa.null())
            scalar |= read_as.get(column) == Kind.DATE and is_date(kind)
            scalar |= read_as.get(column) == Kind.CATEGORY and not pa.types.is_nested(kind)
            vectors = is_embedding(kind) or is_text_list(kind) or kind in (pa.string(), pa.null(), pa.list_(pa.null()))
            if not (vectors if embedded and column in features else scalar):
                raise UserError(
                    f"Column '{table.column_name(column)}' of {table.name} holds {kind}. Give data.columns columns "
                    "that are numeric in every shard, or one column of lists. Dates need data.scale=auto."
                )
        if roles.label is not None and pa.types.is_nested(table.types[roles.label]):
            raise UserError(f"data.label must have one value per row, not {table.types[roles.label]}.")


def _embedding_length(table: Table, sample: CellBlock, column: int) -> int:
    counts = lengths(table, sample, column)
    if not (counts > 0).any():
        place = table.locate(sample.places[0], column)
        raise UserError(f"{place} and the rows after it hold no numbers. Remove them.")
    length: int = pc.mode(counts[counts > 0])[0]["mode"].as_py()
    check_width(table.name, length)
    return length


def _common_dtype(tables: list[Table], features: list[int]) -> str:
    kinds = {table.types[column] for table in tables for column in features}
    kinds = {getattr(kind, "value_type", kind) for kind in kinds}
    narrow = all(kind == pa.float32() or (is_number(kind) and kind.bit_width <= 16) for kind in kinds)
    return "float32" if narrow else "float64"


def counter_notes(table: Table, sample: CellBlock, features: list[int]) -> list[str]:
    # A counter is at either end of a table, which spares looking at thousands of columns.
    return [
        f"'{table.column_name(column)}' rises by one from row to row. If it is an identifier, omit it by data.columns."
        for column in sorted({*features[:1], *features[-1:]})
        if counts_rows(table.notation.parse_leniently(sample.columns[column]))
    ]


def quantity_notes(table: Table, sample: CellBlock, left_out: dict[int, str], categories: list[int]) -> list[str]:
    fates = {column: "left out as text" for column, reason in left_out.items() if reason == TEXT}
    fates |= {at: "taken for categories" for at in categories if len(sample.columns[at].unique()) > FEW_VALUES}
    return [
        f"'{table.column_name(column)}' is {fate}, but holds values such as {example[:40]!r}. "
        "If it is a measurement, save it as plain numbers, with empty cells for missing ones."
        for column, fate in fates.items()
        if table.types[column] == pa.string() and (example := quantity_among(sample.columns[column]))
    ]

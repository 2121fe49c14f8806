"""Decide which columns of a table are the features, and point out those that may have been misjudged."""

import re
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular import identifiers
from kmeans_lit.tabular.cells import Notation, is_number, quantity_among, stated_notation, tally
from kmeans_lit.tabular.census import Census, Sample
from kmeans_lit.tabular.columns import ColumnReading, Expected, Kind
from kmeans_lit.tabular.dates import is_date
from kmeans_lit.tabular.kinds import ReadingChoice, by_position, notation_of
from kmeans_lit.tabular.roles import Roles, assign_roles, check_width
from kmeans_lit.tabular.table import CellBlock, Table, is_embedding
from kmeans_lit.tabular.vectors import are_printed_vectors, is_text_list, lengths
from kmeans_lit.wording import listing

EMPTY, NESTED = "empty", "not a single value"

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
    watched: list[int]  # the columns that later rows may show to be of another kind, though every cell decodes
    left_out: dict[str, str]
    notes: list[str]
    preparable: list[str] = field(default_factory=list)  # left out, but of use to data.scale=auto
    readings: list[ColumnReading] = field(default_factory=list)  # by feature; none if all are plain numbers
    decimal: str = ""  # the mark, if it was given or some number shows it
    by_model: bool = False  # no option can then change the features, or how they are read

    @property
    def is_numeric(self) -> np.ndarray:
        """Which of the features a row of totals adds up."""
        return np.array([reading.is_numeric for reading in self.readings] or [True] * len(self.features), bool)

    @property
    def reading_of(self) -> dict[int, ColumnReading]:
        return dict(zip(self.features, self.readings, strict=False))

    @property
    def scalars(self) -> list[int]:
        """The features, unless they are vectors, and the weight."""
        return [*([] if self.embedding else self.features), *([] if self.weight is None else [self.weight])]

    @property
    def decoding(self) -> tuple:
        """All that decides what the rows decode to."""
        return self.features, self.embedding, self.readings, self.decimal or "."

    @property
    def parts(self) -> dict[str, Part]:
        """The matrices that the columns decode to, by their names in a `Source`."""
        features = {"features": Part(self.features, self.embedding or len(self.features), np.dtype(self.dtype))}
        others = [("labels", self.label, np.int32), ("weights", self.weight, np.float64)]
        return features | {key: Part([at], 1, np.dtype(kind)) for key, at, kind in others if at is not None}


def choose_columns(
    tables: list[Table], first: CellBlock, config: DataConfig, expected: Expected, censuses: dict[int, Census]
) -> ColumnChoice:
    """Judge each column by its census, or else by the `first` rows. Tell the tables how they write their numbers."""
    sample = first.columns | {column: census.sample() for column, census in censuses.items()}
    notation = stated_notation(config.decimal) or (notation_of(tables, sample) if tables[0].delimiter else Notation())
    for table in tables:
        table.notation = notation
    table, fitted = tables[0], expected if isinstance(expected, dict) else {}
    roles, lists = _roles_and_lists(table, sample, config, expected)
    kinds = ReadingChoice(tables, sample, config, replace(roles, features=roles.features or lists), fitted)
    if not (chosen := roles.features or lists or kinds.placed_as_fitted()):
        _refuse_buried_vectors(table, roles)
    judged = sorted(set(sample) - set(chosen))
    faults = {column: _fault(table, column, sample[column], censuses.get(column)) for column in judged}
    faults |= {at: kinds.fault(at, faults[at]) for at in judged if at not in roles.reserved and not chosen}
    features = chosen or [column for column in judged if not faults[column] and column not in roles.reserved]
    unchosen = "not in data.columns" if config.columns is not None else "not a feature of the model"
    if lists and not roles.features:
        unchosen = "beside the embedding"
    reasons = {column: faults[column] or unchosen for column in sorted(set(judged) - set(features))} | roles.reserved
    embedded = len(features) == 1 and features[0] in lists
    readings = [] if embedded else kinds.readings(features, asked=bool(chosen))
    reading_of = dict(zip(features, readings, strict=False))
    _check_types(tables, features, reading_of, roles, embedded)
    keys = [at for at in reasons if at not in roles.reserved and _identifies(table, at, sample[at], faults[at])]
    identifying = keys if roles.label is None else sorted([*keys, roles.label])
    told = reasons | {at: identifiers.key_reason(table.column_name(at), sample[at], reasons[at]) for at in identifying}
    numbers = [at for at in features if at not in reading_of or reading_of[at].is_numeric]
    categories = [at for at, one in reading_of.items() if one.kind == Kind.CATEGORY and not one.asked]
    watched = {at for at, one in reading_of.items() if _rests_on_sample(one)}
    if not chosen or (lists and not roles.features and not table.typed):  # text may hold printed vectors further down
        watched |= {at for at in reasons if at not in roles.reserved and at not in table.excluded}
    watched |= {at for at in numbers if not chosen and identifiers.may_identify(table, at, sample[at])}
    return ColumnChoice(
        features=features,
        embedding=_embedding_length(tables, first, features[0]) if embedded else 0,
        dtype=_common_dtype(tables, features),
        label=roles.label,
        weight=roles.weight,
        identifying=identifying,
        watched=sorted(watched),
        left_out={table.column_name(column): reason for column, reason in told.items()},
        notes=[] if chosen else _notes(table, first.columns, numbers, told, categories),
        preparable=[] if chosen else [table.column_name(at) for at in reasons if kinds.auto_reads(at, reasons[at])],
        readings=readings,
        decimal=notation.decimal if notation.shown or notation.grouped else "",
        by_model=bool(fitted or (expected and roles.features)),
    )


def _roles_and_lists(table: Table, sample: Sample, config: DataConfig, expected: Expected) -> tuple[Roles, list[int]]:
    """Return the columns that the options or a model name, and those of vectors."""
    lists = [
        column
        for column, kind in enumerate(table.types)
        if is_embedding(kind) or (column not in table.excluded and are_printed_vectors(sample[column]))
    ]
    strangers = not set(expected or []) & set(table.column_names)
    if not table.has_names or (strangers and (lists or (isinstance(expected, dict) and by_position(expected)))):
        expected = None  # the numbers of an embedding go by position
    roles = assign_roles(config, table.names, table.width, expected)
    if config.weight is None and table.weight is not None:
        roles = replace(roles, weight=table.weight)
    lists = [column for column in lists if column not in roles.reserved]
    if len(lists) > 1 and not roles.features:
        names = listing([table.column_name(column) for column in lists])
        raise UserError(f"{table.name} has several columns of lists: {names}. Choose one with data.columns.")
    return roles, lists


def _refuse_buried_vectors(table: Table, roles: Roles) -> None:
    for column, kind in enumerate(table.types):
        if column not in roles.reserved and re.search(r"list<\w+: (halffloat|float|double)", str(kind)):
            raise UserError(
                f"Column '{table.column_name(column)}' of {table.name} holds vectors inside other values ({kind}). "
                "Save them as a column of flat lists or, to cluster other columns, name those in data.columns."
            )


def _identifies(table: Table, column: int, cells: pa.Array, fault: str | None) -> bool:
    if fault in identifiers.IDENTIFIERS or (name := table.column_name(column)) in table.saved_index:
        return True
    return column < table.width and identifiers.names_rows(name, cells)


def _rests_on_sample(reading: ColumnReading) -> bool:
    is_open = reading.kind == Kind.CATEGORY and not reading.closed
    guessed_truth = reading.kind == Kind.TRUTH and not reading.asked  # later rows may hold yes and no
    return is_open or guessed_truth or reading.kind == Kind.DATE or bool(reading.sign)


def _fault(table: Table, column: int, cells: pa.Array, census: Census | None) -> str | None:
    """Return why a column is no feature, or None if it is one."""
    if column in table.excluded:
        return table.excluded[column]
    if pa.types.is_nested(cells.type):
        return NESTED
    if pa.types.is_temporal(cells.type):
        return identifiers.DATES
    numbers, words = tally(cells) if census is None else census.tally
    if numbers < max(1, words):
        return identifiers.TEXT if words else EMPTY
    return identifiers.identifier_reason(table, column, cells, table.notation.numbers(cells))


def _check_types(
    tables: list[Table], features: list[int], reading_of: dict[int, ColumnReading], roles: Roles, embedded: bool
) -> None:
    read_as = {column: reading.kind for column, reading in reading_of.items()}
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


def _embedding_length(tables: list[Table], first: CellBlock, column: int) -> int:
    """Later rows are read only if the first have no vector."""
    later = ((table, table.readable(block, [column])) for table in tables for block in table.blocks([column]))
    for table, block in chain([(tables[0], first)], later):
        if (counts := lengths(table, block, column)).any():
            check_width(table.name, length := pc.mode(counts[counts > 0])[0]["mode"].as_py())
            return length
    raise UserError(f"Column '{table.column_name(column)}' of {table.name} holds no numbers. Choose with data.columns.")


def _common_dtype(tables: list[Table], features: list[int]) -> str:
    kinds = {table.types[column] for table in tables for column in features}
    kinds = {getattr(kind, "value_type", kind) for kind in kinds}
    narrow = all(kind == pa.float32() or (is_number(kind) and kind.bit_width <= 16) for kind in kinds)
    return "float32" if narrow else "float64"


def _notes(table: Table, sample: Sample, numbers: list[int], left_out: dict[int, str], categories: list[int]) -> list:
    counters = [
        f"'{table.column_name(column)}' counts the rows. If it is an identifier, omit it by data.columns."
        for column in sorted({*numbers[:1], *numbers[-1:]})  # which spares looking at thousands of columns
        if identifiers.counts_rows(table.notation.numbers(sample[column]))
    ]
    fates = {column: "left out as text" for column, reason in left_out.items() if reason == identifiers.TEXT}
    fates |= {at: "taken for categories" for at in categories if len(sample[at].unique()) > FEW_VALUES}
    return counters + [
        f"'{table.column_name(column)}' is {fate}, but holds values such as {example[:40]!r}. "
        "If it is a measurement, save it as plain numbers, with empty cells for missing ones."
        for column, fate in fates.items()
        if table.types[column] == pa.string() and (example := quantity_among(sample[column]))
    ]

"""What text files, sheets, Parquet files and data frames have in common: typed columns, in blocks of rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import Notation, is_number
from kmeans_lit.tabular.columns import numbers_among
from kmeans_lit.tabular.roles import check_width, column_name

MEMORY_BYTES = 256 << 20  # for all the row groups that are being decoded
SPARK_VECTOR = ["type", "size", "indices", "values"]


@dataclass(frozen=True)
class CellBlock:
    """At least one row of a table."""

    columns: dict[int, pa.Array]
    places: np.ndarray  # each row's line or row number
    ends: np.ndarray | None = None  # each row's last line, if a row may take several
    # By column of lists, where its numbers lie in the file as they are: their offset, type and count.
    raw: dict[int, tuple[int, np.dtype, int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def last_lines(self) -> np.ndarray:
        return self.places if self.ends is None else self.ends

    def part(self, start: int, stop: int) -> "CellBlock":
        columns = {column: cells[start:stop] for column, cells in self.columns.items()}
        return CellBlock(columns, self.places[start:stop], self.last_lines[start:stop])

    def where(self, keep: np.ndarray) -> "CellBlock":
        if keep.all():
            return self
        mask = pa.array(keep)
        columns = {column: cells.filter(mask) for column, cells in self.columns.items()}
        return CellBlock(columns, self.places[keep], self.last_lines[keep])


class Table:
    """One shard. It pickles, and holds no open file."""

    name: str
    path: Path
    unchanged: Callable[[], AbstractContextManager] = nullcontext  # raises if its file has changed since opening
    names: list[str] | None  # the empty string for a column without one
    stored_names: list[str]
    stored_types: list[pa.DataType]
    excluded: Mapping[int, str] = {}  # the columns that are no features whatever they hold, with the reason
    weight: int | None = None  # the column that the format itself gives the rows' weights in
    added = 0  # the last columns, which are not in the file
    notes: Sequence[str] = ()
    delimiter = ""  # of delimited text
    notation = Notation()
    missing_values: Sequence[str] = ()
    rows: int | None = None  # where known without decoding
    groups: list[int] | None = None  # the rows in each of the parts that `group_blocks` decodes
    saved_index: Sequence[str] = ()  # the columns that pandas marked as its index
    place = "row"
    first_place = 0  # where the data may start
    may_hold_summaries = False
    may_be_in_place = False  # whether blocks may tell where their numbers lie
    typed = True  # whether the file has types, and not only text

    @cached_property
    def types(self) -> list[pa.DataType]:
        return list(map(plain_type, self.stored_types))

    @property
    def width(self) -> int:
        """The columns that are in the file."""
        return len(self.types) - self.added

    @property
    def has_names(self) -> bool:
        return any((self.names or [])[: self.width])

    @classmethod
    def unite(cls, tables: Sequence["Table"]) -> None:
        """Give all shards the same columns, where the format lets them differ."""

    def take_schema(self, schema: pa.Schema) -> None:
        check_width(self.name, len(schema))
        if len(set(schema.names)) < len(schema):
            raise UserError(f"{self.name} has two columns of one name. Rename one of them.")
        self.stored_names, self.stored_types, self.names = schema.names, schema.types, distinct_names(schema.names)
        self.types = list(map(plain_type, schema.types))
        self.saved_index = (schema.pandas_metadata or {}).get("index_columns", [])

    def mixes_cheaply(self, columns: Sequence[int]) -> bool:
        """Whether dozens of groups may be open at once."""
        return False

    def group_blocks(self, columns: Sequence[int], group: int, memory: int) -> Iterator[CellBlock]:
        """Yield the rows of one group, holding about `memory` bytes."""
        raise NotImplementedError

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        """Yield every row of data as stored, with at least the given columns: all, if it may hold summaries."""
        raise NotImplementedError

    def readable(self, block: CellBlock, columns: Iterable[int] | None = None) -> CellBlock:
        """Return the columns, or all, with the types that `plain_type` gives, and without `missing_values`."""
        chosen = block.columns if columns is None else columns
        cells = {column: self._emptied(as_plain(block.columns[column])) for column in chosen}
        return CellBlock(cells, block.places, block.ends)

    def _emptied(self, cells: pa.Array) -> pa.Array:
        if not self.missing_values or not (cells.type == pa.string() or is_number(cells.type)):
            return cells
        spellings = pa.array([value.strip().lower() for value in self.missing_values])
        missing = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells.cast(pa.string()))), spellings)
        if numbers := numbers_among(self.missing_values):  # -999 may be written -999.00
            missing = pc.or_(missing, np.isin(self.notation.numbers(cells), numbers))
        return pc.if_else(missing, "" if cells.type == pa.string() else None, cells)

    def confirm(self, choice: Any) -> None:
        """Refuse what only the `ColumnChoice` from all rows shows to be misread."""

    def locate(self, place: int, column: int | None = None) -> str:
        row = f"{self.name}, {self.place} {place}"
        if column is not None and self.names and self.names[column]:
            return f"{row}, column '{self.names[column]}'"
        return row if column is None else f"{row}, column {column}"

    @property
    def column_names(self) -> list[str]:
        return distinct_names([self.column_name(column) for column in range(len(self.types))])

    def column_name(self, column: int) -> str:
        return column_name(self.names, column)


def distinct_names(names: Sequence[str]) -> list[str]:
    """Trim the names, and number those that repeat."""
    seen = Counter[str]()
    result = []
    for name in (name.strip() for name in names):
        while name and seen[name]:
            seen[name] += 1
            name = f"{name} ({seen[name]})"
        seen[name] += 1
        result.append(name)
    return result


def plain_type(stored: pa.DataType) -> pa.DataType:
    """Return the type in which a column is judged and decoded, so that there is only one kind of text."""
    if pa.types.is_dictionary(stored):
        return plain_type(stored.value_type)
    if isinstance(stored, pa.BaseExtensionType) and is_embedding(plain_type(stored.storage_type)):  # such as tensors
        return plain_type(stored.storage_type)
    if stored == pa.float16():  # which few of Arrow's functions take
        return pa.float32()
    if pa.types.is_list_view(stored) or pa.types.is_large_list_view(stored):
        return pa.large_list(stored.value_type)
    return pa.string() if pa.types.is_large_string(stored) or pa.types.is_string_view(stored) else stored


def as_plain(cells: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(cells.type):  # Arrow cannot look up the string views that polars keeps categories in
        return as_plain(cells.dictionary).take(cells.indices)
    if cells.type == (kind := plain_type(cells.type)):
        return cells
    if isinstance(cells, pa.ExtensionArray):
        return as_plain(cells.storage)
    if pa.types.is_large_list(kind):  # Arrow's cast takes the offsets of views for those of lists
        ends = np.cumsum(pc.fill_null(pc.list_value_length(cells), 0).to_numpy())
        return pa.LargeListArray.from_arrays(np.append(0, ends), cells.flatten(), mask=cells.is_null())
    return cells.cast(kind)


def is_embedding(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return [part.name for part in kind] == SPARK_VECTOR
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_list and is_number(kind.value_type)


def as_typed(cells: pa.Array) -> list[str]:
    try:
        return pc.fill_null(cells.cast(pa.string()), "").to_pylist()
    except pa.ArrowException:  # bytes, or a type that Arrow cannot print
        return ["" if cell is None else str(cell) for cell in cells.to_pylist()]


def side_by_side(streams: Iterable[Iterator[Any]]) -> Iterator[list[Any]]:
    """Yield a piece of each stream, all of one length."""
    filled = [filter(len, stream) for stream in streams]
    waiting = [next(stream, None) for stream in filled]
    while all(batch is not None for batch in waiting):
        batches: list[Any] = waiting
        rows = min(map(len, batches))
        yield [batch if len(batch) == rows else batch[:rows] for batch in batches]
        waiting = [b[rows:] if len(b) > rows else next(s, None) for b, s in zip(batches, filled, strict=True)]


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """Return the type that holds the values of all, which is text where nothing else does."""
    kinds = list(dict.fromkeys(kinds))
    if pa.uint64() in kinds and all(map(pa.types.is_integer, kinds)) and any(map(pa.types.is_signed_integer, kinds)):
        return pa.decimal128(20)
    for candidates in (kinds, map(plain_type, kinds)):
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"": kind}) for kind in candidates]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return pa.string()


def with_types(kind: pa.DataType, changes: dict[pa.DataType, pa.DataType]) -> pa.DataType:
    """Return the type with `changes` made, however deep inside it."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(with_types(field.type, changes))

    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, with_types(kind.value_type, changes), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(changed(kind.value_field))
    return next((new for old, new in changes.items() if kind == old), kind)  # extension types have no hash


def as_type(table: Table, column: int, cells: pa.Array, kind: pa.DataType) -> pa.Array:
    if cells.type == kind:
        return cells
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), kind)
    with suppress(pa.ArrowException):
        return cells.cast(kind)
    if kind == pa.string():
        return pa.array(as_typed(cells), kind, mask=cells.is_null().to_numpy(zero_copy_only=False))
    try:
        return as_plain(cells).cast(kind)
    except pa.ArrowException as error:
        raise UserError(
            f"Column '{table.column_name(column)}' of {table.name} holds {cells.type}, which does not fit the {kind} "
            "of other shards. Save all with one type, or leave the column out of results.columns."
        ) from error

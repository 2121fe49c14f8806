"""What text files, sheets, Parquet files and data frames have in common: columns, in blocks of rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import Snapshot
from kmeans_lit.io.matrix import check_width
from kmeans_lit.tabular.cells import Notation
from kmeans_lit.tabular.roles import column_name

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

    def part(self, start: int, stop: int) -> "CellBlock":
        columns = {column: cells[start:stop] for column, cells in self.columns.items()}
        return CellBlock(columns, self.places[start:stop], None if self.ends is None else self.ends[start:stop])

    def plain(self, columns: Iterable[int] | None = None) -> "CellBlock":
        """Return the columns, or all, with the types that `plain_type` gives."""
        chosen = self.columns if columns is None else columns
        return CellBlock({column: as_plain(self.columns[column]) for column in chosen}, self.places, self.ends)

    def where(self, keep: np.ndarray) -> "CellBlock":
        if keep.all():
            return self
        mask = pa.array(keep)
        columns = {column: cells.filter(mask) for column, cells in self.columns.items()}
        return CellBlock(columns, self.places[keep], None if self.ends is None else self.ends[keep])


class Table:
    """One shard. It pickles, and holds no open file."""

    name: str
    path: Path
    snapshot = Snapshot()  # of its file
    names: list[str] | None  # the empty string for a column without one
    stored_names: list[str]
    stored_types: list[pa.DataType]
    excluded: Mapping[int, str] = {}  # the columns that are no features whatever they hold, with the reason
    added = 0  # the last columns, which are not in the file
    notes: Sequence[str] = ()
    notation = Notation()
    rows: int | None = None  # where known without decoding
    groups: list[int] | None = None  # the rows in each of the parts that `group_blocks` decodes
    saved_index: Sequence[str] = ()  # the columns that pandas marked as its index
    place = "row"
    first_place = 0  # where the data may start
    may_hold_summaries = False
    may_lie_raw = False  # whether blocks may tell where their numbers lie
    typed = True  # whether the file has types, and not only text

    @cached_property
    def types(self) -> list[pa.DataType]:
        return list(map(plain_type, self.stored_types))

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


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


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

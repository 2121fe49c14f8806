"""Open tables as a `Source`. Their rows are kept in memory, in place, in the cache or, failing that, nowhere."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from kmeans_lit.config import DataConfig, names_a_column
from kmeans_lit.errors import UserError, require_choice
from kmeans_lit.io.cache.decoded import cache_entry, uncached_note
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.fitted import OPTIONS
from kmeans_lit.io.matrix import ArrayMatrix, FileMatrix, Matrix, StackedMatrix
from kmeans_lit.io.remote import for_each, is_streamed
from kmeans_lit.io.shards import DecodingMatrix, Shards
from kmeans_lit.io.source import OwnColumns, Source
from kmeans_lit.tabular.choice import NESTED, ColumnChoice
from kmeans_lit.tabular.columns import Expected, Kind
from kmeans_lit.tabular.scan import RowStore, Scan, scan
from kmeans_lit.tabular.summary_rows import ANSWERS
from kmeans_lit.tabular.table import CellBlock, Table, plain_type

SMALL_FILE_BYTES = 16 << 20
SMALL_DECODED_BYTES = 64 << 20
SMALL_CELL_BYTES = 128 << 20

LEAST_GROUPS = 6  # of about equal size. A batch that is mixed from fewer is not like all the rows.

NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
REASON = "from the folders' names"


def open_frame(table: Table, config: DataConfig, expected: Expected) -> Source:
    memory = MemoryStore()
    return table_source([table], scan([table], config, expected, memory, progress=False), memory.matrices())


def open_table_files(
    files: list[Path], reader: Callable[..., Table], config: DataConfig, expected: Expected, progress: bool
) -> Source:
    if (config.skip_rows or 0) < 0:
        raise UserError(f"data.skip_rows must be 0 or more, not {config.skip_rows}.")
    require_choice("data.summary_rows", config.summary_rows or "ask", ANSWERS)
    stamps = FileStamps(*files)
    tables, partitions = _open_shards(files, reader, config)
    if sum(file.stat().st_size for file in files) <= SMALL_FILE_BYTES:
        with suppress(MemoryError):
            memory = MemoryStore(SMALL_DECODED_BYTES, SMALL_CELL_BYTES)
            result = scan(tables, config, expected, memory, progress)
            return table_source(tables, result, memory.matrices(), memory.cells)

    def scan_into(store: RowStore) -> Scan:
        with stamps.reading():  # or the cache might keep a mix of two versions
            return scan(tables, config, expected, store, progress)

    if tables[0].may_be_in_place:
        with suppress(NotInPlace):
            return table_source(tables, scan_into(places := InPlaceStore(tables)), places.matrices())

    roles = [option if names_a_column(option) else None for option in (config.label, config.weight)]
    options = [getattr(config, name) for name in (*OPTIONS, "columns", "categories", "log", "date_order")]
    entry = cache_entry(stamps, config, options, roles, config.scale == "auto", expected, partitions)
    result, kept = entry.fill(scan_into)
    source = table_source(tables, result, kept)
    if not source.seekable:
        source.notes.append(uncached_note(entry, source))
    return source


def _open_shards(files: list[Path], reader: Callable[..., Table], config: DataConfig) -> tuple[list[Table], list]:
    """Return the shards, and what their folders' names say of each."""
    opened = dict(zip(files, for_each(files, lambda file: reader(file, config)), strict=True))
    # A writer that had no rows often did not know the columns' types either.
    opened = {file: table for file, table in opened.items() if table.rows != 0 or not table.typed} or opened
    tables, partitions = list(opened.values()), [partition_values(file, config.path or "") for file in opened]
    if len(set(map(type, tables))) == 1:
        tables[0].unite(tables)
    return with_partitions(tables, partitions), partitions


def table_source(
    tables: Sequence[Table], scan: Scan, kept: dict[str, Matrix] | None, cells: dict[int, list[CellBlock]] | None = None
) -> Source:
    """`kept` has the decoded rows, and `cells` all columns as stored. If either is None, it is read when needed."""
    shards, choice, first = Shards(tables, scan, cells), scan.choice, tables[0]
    parts = {part: (kept or {}).get(part) or DecodingMatrix(shards, part) for part in choice.parts}
    named = first.has_names and not choice.embedding
    names, sizes = first.column_names, np.diff(shards.edges).astype(float)
    mixes = kept is None and all(table.mixes_cheaply(choice.features) for table in tables)
    return Source(
        features=parts["features"],
        columns=list(map(first.column_name, choice.features)) if named else None,
        labels=parts.get("labels"),
        classes=scan.classes,
        weights=parts.get("weights"),
        left_out=choice.left_out,
        preparable=choice.preparable,
        readings=choice.readings,
        embedded=bool(choice.embedding),
        reading=_reading(first, choice, named),
        notes=list(scan.notes),
        own=OwnColumns(names, [names[column] for column in choice.identifying], first.typed, shards.read_own),
        locate=shards.locate,
        seekable=kept is not None,
        groups=tuple(map(int, sizes[sizes > 0])) if mixes and sizes.sum() ** 2 >= LEAST_GROUPS * sizes @ sizes else (),
    )


def _reading(table: Table, choice: ColumnChoice, named: bool) -> dict[str, Any]:
    """Return what was found out about the table, and a model is to keep."""
    reading: dict[str, Any] = {}
    if choice.embedding and table.names:
        others = [name for name, reason in choice.left_out.items() if reason == NESTED]
        reading["vectors"] = [table.column_name(choice.features[0]), *others]
    elif not named:
        reading |= {"positions": choice.features, "stored_width": table.width}
    # A point goes without saying, except between semicolons. Amounts may each have a mark of their own.
    marks = {choice.decimal, *(one.form for one in choice.readings if one.kind == Kind.AMOUNT)}
    if marks == {","} or (marks == {"."} and table.delimiter == ";"):
        reading["decimal"] = "comma" if choice.decimal == "," else "point"
    return reading


class MemoryStore(RowStore):
    """Keeps up to `capacity` bytes of decoded rows, and the cells too unless they outgrow `cell_capacity`."""

    def __init__(self, capacity: float = np.inf, cell_capacity: float = 0) -> None:
        self.capacity, self.cell_capacity = capacity, cell_capacity
        self.cells = {} if cell_capacity else None

    def start(self, choice: ColumnChoice, rows: int) -> None:
        self.blocks: list[dict[str, np.ndarray]] = []
        self.cells, self.size, self.cell_size = defaultdict(list) if self.cell_capacity else None, 0, 0

    def write(self, shard: int, parts: dict[str, np.ndarray], cells: CellBlock) -> None:
        self.size += sum(array.nbytes for array in parts.values())
        if self.size > self.capacity:
            raise MemoryError
        self.blocks.append(parts)
        if self.cells is not None:
            self.cells[shard].append(cells)
            self.cell_size += cells.places.nbytes + sum(part.get_total_buffer_size() for part in cells.columns.values())
            self.cells = self.cells if self.cell_size <= self.cell_capacity else None

    def matrices(self) -> dict[str, Matrix]:
        return {part: ArrayMatrix(np.concatenate([block[part] for block in self.blocks])) for part in self.blocks[0]}


class NotInPlace(Exception):
    pass


class InPlaceStore(RowStore):
    """Keeps only where each block's vectors lie in its file, from where they can be read without decoding."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables

    def start(self, choice: ColumnChoice, rows: int) -> None:
        if not choice.embedding or choice.weight is not None:  # weights are read with every batch
            raise NotInPlace
        self.column, self.pieces = choice.features[0], list[Matrix]()

    def write(self, shard: int, parts: dict[str, np.ndarray], cells: CellBlock) -> None:
        offset, dtype, count = cells.raw.get(self.column, (0, np.dtype(bool), 0))
        if count != parts["features"].size:
            raise NotInPlace
        self.pieces.append(FileMatrix(self.tables[shard].path, parts["features"].shape, dtype, offset))

    def matrices(self) -> dict[str, Matrix]:
        return {"features": StackedMatrix(self.pieces, is_streamed(self.tables[0].path))}


def partition_values(file: Path, given: str) -> dict[str, str | None]:
    """Return the `key=value` folders above a shard, except those in the `given` path, which all shards share."""
    spelled = given.split("/")
    pairs = (part.split("=", 1) for part in file.parts[:-1] if re.match(r"[^._=][^=]*=", part) and part not in spelled)
    return {unquote(key): None if value == NO_VALUE else unquote(value) for key, value in pairs}


def with_partitions(tables: list[Table], values: list[dict[str, str | None]]) -> list[Table]:
    keys = dict.fromkeys(key for found in values for key in found if key not in (tables[0].names or []))
    columns = {key: pa.array([found.get(key) for found in values], pa.string()) for key in keys}
    for key, cells in columns.items():
        if tables[0].typed and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", cell) for cell in cells.drop_null().to_pylist()):
            columns[key] = cells.cast(pa.int64())
    if not columns:
        return tables
    return [_extended(table, {key: columns[key][shard] for key in keys}) for shard, table in enumerate(tables)]


def _extended(table: Table, values: dict[str, pa.Scalar]) -> Table:
    """Return a shard with a further column for each of its `key=value` folders."""
    extended, added = copy(table), dict(enumerate(values.values(), len(table.types)))
    extended.names, extended.added = [*(table.names or [""] * len(table.types)), *values], len(values)
    extended.stored_types = [*table.stored_types, *(value.type for value in values.values())]
    extended.types = list(map(plain_type, extended.stored_types))
    extended.excluded = {**table.excluded, **dict.fromkeys(added, REASON)}
    for reader in ("blocks", "group_blocks"):
        setattr(extended, reader, partial(_extended_blocks, table, reader, added))
    return extended


def _extended_blocks(
    table: Table, reader: str, added: dict[int, pa.Scalar], columns: Sequence[int], *args: int
) -> Iterator[CellBlock]:
    # To count the rows, some column must be read: a number, where there is one.
    narrowest = min(range(len(table.types)), key=lambda column: not pa.types.is_primitive(table.types[column]))
    for block in getattr(table, reader)([column for column in columns if column not in added] or [narrowest], *args):
        block.columns.update({at: pa.repeat(value, len(block)) for at, value in added.items() if at in columns})
        yield block

"""Folders named `key=value`, as Hive and Spark write them, as columns of the shards in them."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from kmeans_lit.tabular.table import CellBlock, Table

NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
REASON = "from the folders' names"


def partition_values(file: Path, given: str) -> dict[str, str | None]:
    """Folders that the `given` path spells out are the same for all shards, and do not count."""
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
    return [_Partition(table, {key: columns[key][shard] for key in keys}) for shard, table in enumerate(tables)]


class _Partition(Table):
    """A shard, and after its columns those of its folders."""

    def __init__(self, table: Table, values: dict[str, pa.Scalar]) -> None:
        shared = ("name", "path", "snapshot", "notes", "notation", "rows", "groups", "saved_index", "place")
        for name in (*shared, "first_place", "may_hold_summaries", "may_lie_raw", "typed"):
            setattr(self, name, getattr(table, name, None))
        self.table, self.width, self.added = table, len(table.types), len(values)
        self.values = dict(enumerate(values.values(), self.width))
        self.names = [*(table.names or [""] * self.width), *values]
        self.stored_types = [*table.stored_types, *(value.type for value in values.values())]
        self.excluded = {**table.excluded, **dict.fromkeys(self.values, REASON)}

    def mixes_cheaply(self, columns: Sequence[int]) -> bool:
        return self.table.mixes_cheaply(columns)

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        return self._extended(self.table.blocks, columns)

    def group_blocks(self, columns: Sequence[int], group: int, memory: int) -> Iterator[CellBlock]:
        return self._extended(partial(self.table.group_blocks, group=group, memory=memory), columns)

    def _extended(self, blocks: Callable[..., Iterator[CellBlock]], columns: Sequence[int]) -> Iterator[CellBlock]:
        stored = [column for column in columns if column < self.width]
        # To count the rows, some column must be read: a number, where there is one.
        narrowest = min(range(self.width), key=lambda column: not pa.types.is_primitive(self.table.types[column]))
        for block in blocks(stored or [narrowest]):
            block.columns.update(
                {at: pa.repeat(value, len(block)) for at, value in self.values.items() if at in columns}
            )
            yield block

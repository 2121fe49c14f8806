"""The shards of a scanned table, from which whatever was not kept is read again."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.tables.scan import Scan
from kmeans_lit.tabular.own_types import as_type, common_type
from kmeans_lit.tabular.table import MEMORY_BYTES, CellBlock, Table

Placed = Iterator[tuple[int, Table, CellBlock]]  # each block after the position of its first row


class Shards:
    """`cells` holds all columns as stored, by shard, if they were kept."""

    def __init__(self, tables: Sequence[Table], scan: Scan, cells: dict[int, list[CellBlock]] | None) -> None:
        self.tables, self.scan, self.cells = tables, scan, cells
        sizes = [(not cells and table.groups) or [rows] for table, rows in zip(tables, scan.rows, strict=True)]
        self.first_groups = np.cumsum([0, *map(len, sizes)])  # of each shard
        self.edges = np.cumsum([0, *(rows for groups in sizes for rows in groups)])  # of all groups

    def group_blocks(self, columns: Sequence[int], group: int, memory: int = MEMORY_BYTES) -> Placed:
        shard = int(np.searchsorted(self.first_groups, group, side="right")) - 1
        table, top = self.tables[shard], int(self.edges[group])
        if self.cells:
            blocks = iter(self.cells[shard])
        else:
            inside = int(group - self.first_groups[shard])
            stored = table.group_blocks(columns, inside, memory) if table.groups else table.blocks(columns)
            blocks = _read_again(table, stored, self.scan.skipped[shard])
        for block in blocks:
            yield top, table, block
            top += len(block)
        if top != self.edges[group + 1]:
            raise UserError(f"The input changed while it was in use: {table.name} has another number of rows.")

    def read_own(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        places = {name: column for column, name in enumerate(self.tables[0].column_names)}
        columns = [places[name] for name in names]
        filled = [table for table, rows in zip(self.tables, self.scan.rows, strict=True) if rows]
        kinds = {column: common_type([table.stored_types[column] for table in filled]) for column in columns}
        for group in np.flatnonzero(np.diff(self.edges)).tolist():
            for _, table, block in self.group_blocks(columns, group):
                yield pa.record_batch([as_type(table, at, block.columns[at], kinds[at]) for at in columns], names)

    def locate(self, row: int, feature: int | None) -> str:
        choice, group = self.scan.choice, int(np.searchsorted(self.edges, row, side="right")) - 1
        blocks = self.group_blocks(choice.features[:1], group)
        table, place = next((table, block.places[row - top]) for top, table, block in blocks if row < top + len(block))
        if feature is None:
            return table.locate(place)
        if choice.embedding:
            return f"{table.locate(place, choice.features[0])}, element {feature}"
        return table.locate(place, choice.features[feature])


def _read_again(table: Table, blocks: Iterator[CellBlock], skipped: list[int]) -> Iterator[CellBlock]:
    while True:
        with table.snapshot.reading():
            block = next(blocks, None)
        if block is None:
            return
        near = skipped[bisect_left(skipped, block.places[0]) : bisect_right(skipped, block.places[-1])]
        if len(block := block.where(~np.isin(block.places, near)) if near else block):
            yield block

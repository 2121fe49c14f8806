"""Read a scanned table again: its own columns, the place of a row, and the rows that no cache holds."""

import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import positions
from kmeans_lit.io.remote.store import several_at_a_time
from kmeans_lit.tabular.decode import Decoder, in_pieces
from kmeans_lit.tabular.scan import Scan
from kmeans_lit.tabular.table import MEMORY_BYTES, CellBlock, Table, as_type, common_type

Placed = Iterator[tuple[int, Table, CellBlock]]  # each block after the position of its first row

THREADS = 8  # which also lets requests to a store overlap
MOST_SHARES = 32  # into which the memory for decoding is divided
MOST_CURSORS = 256


class Shards:
    """The shards of a scanned table. `cells` has each shard's blocks, if they were small enough to keep in memory."""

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
            blocks = in_pieces(_read_again(table, stored, self.scan.skipped[shard]), self.scan.choice)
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
        with table.unchanged():
            block = next(blocks, None)
        if block is None:
            return
        near = skipped[bisect_left(skipped, block.places[0]) : bisect_right(skipped, block.places[-1])]
        if len(block := block.where(~np.isin(block.places, near)) if near else block):
            yield block


class _Cursor:
    """A place in a group: the block last decoded, and those that follow it."""

    def __init__(self, blocks: Placed) -> None:
        self.blocks, self.top, self.rows = blocks, 0, np.empty(0)


class DecodingMatrix:
    """Rows that no cache holds, and that are decoded as they are read.

    A group (one of Parquet's row groups, or else a whole shard) can only be decoded from its start. So a read leaves
    a cursor in each group that it ends inside, from which the next read may go on.
    """

    def __init__(self, shards: Shards, part: str) -> None:
        self.shards, self.part = shards, part
        self.columns, width, self.dtype = shards.scan.choice.parts[part]
        self.shape = sum(shards.scan.rows), width
        self.states: dict[int, tuple[threading.Lock, dict[int, _Cursor]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodingMatrix, (self.shards, self.part)

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        wanted, edges = positions(starts, stops), self.shards.edges
        rows = np.empty((len(wanted), self.shape[1]), self.dtype) if out is None else out
        cuts = np.searchsorted(wanted, edges)
        groups = np.flatnonzero(np.diff(cuts)).tolist()
        if not groups:
            return rows
        memory = MEMORY_BYTES // min(len(groups), MOST_SHARES)
        scattered = 1 < len(starts) == len(wanted) or len(groups) > MOST_CURSORS  # a sample, which nothing follows
        # A forked worker must not share its parent's places in the files.
        lock, cursors = self.states.setdefault(os.getpid(), (threading.Lock(), {}))

        def fill(group: int) -> None:
            span, cursor = slice(cuts[group], cuts[group + 1]), cursors.pop(group, None)
            if cursor is None or wanted[span.start] < cursor.top:
                cursor = _Cursor(self.shards.group_blocks(self.columns, group, memory))
            self._fill(cursor, wanted[span], rows[span])
            if not scattered and wanted[span.stop - 1] + 1 < edges[group + 1]:
                cursors[group] = cursor

        with lock:
            for group in cursors.keys() - groups:
                del cursors[group]
            several_at_a_time(fill, groups, THREADS if self.shards.tables[0].groups else 1)
        return rows

    def _fill(self, cursor: _Cursor, wanted: np.ndarray, rows: np.ndarray) -> None:
        scan, done = self.shards.scan, 0
        while done < len(wanted):
            while wanted[done] >= cursor.top + len(cursor.rows):
                top, table, block = next(cursor.blocks)
                if wanted[done] < top + len(block):
                    decoder = Decoder(scan.choice, scan.classes if self.part == "labels" else ())
                    cursor.top, cursor.rows = top, decoder.decode(self.part, table, table.readable(block, self.columns))
            stop = int(np.searchsorted(wanted, cursor.top + len(cursor.rows)))
            cursor.rows.take(wanted[done:stop] - cursor.top, axis=0, out=rows[done:stop], mode="clip")
            done = stop

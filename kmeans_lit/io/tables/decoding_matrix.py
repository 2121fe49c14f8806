"""Rows that no cache holds, and that are decoded as they are read."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kmeans_lit.io.matrix import positions
from kmeans_lit.io.tables.shards import Shards
from kmeans_lit.tabular.decode import Decoder, in_pieces
from kmeans_lit.tabular.table import MEMORY_BYTES, CellBlock, Table

THREADS = 8  # they also wait for a store side by side
MOST_SHARES = 32  # of the memory for decoding
MOST_CURSORS = 256


class _Cursor:
    """A place in a group: the block last decoded, and those that follow it."""

    def __init__(self, blocks: Iterator[tuple[int, Table, CellBlock]]) -> None:
        self.blocks, self.top, self.rows = blocks, 0, np.empty(0)


class DecodingMatrix:
    """A group, which is one of Parquet's row groups or else a shard, can only be decoded from its start.

    So a read leaves a cursor in each group that it ends inside, from which the next read may go on.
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
                cursor = _Cursor(self._blocks(group, memory))
            self._fill(cursor, wanted[span], rows[span])
            if not scattered and wanted[span.stop - 1] + 1 < edges[group + 1]:
                cursors[group] = cursor

        with lock:
            for group in cursors.keys() - groups:
                del cursors[group]
            if len(groups) == 1 or not self.shards.tables[0].groups:
                list(map(fill, groups))
            else:
                with ThreadPoolExecutor(THREADS, "kmeans-lit-decoder") as pool:
                    list(pool.map(fill, groups))
        return rows

    def _blocks(self, group: int, memory: int) -> Iterator[tuple[int, Table, CellBlock]]:
        for top, table, block in self.shards.group_blocks(self.columns, group, memory):
            for piece in in_pieces([block], self.shards.scan.choice):
                yield top, table, piece
                top += len(piece)

    def _fill(self, cursor: _Cursor, wanted: np.ndarray, rows: np.ndarray) -> None:
        scan, done = self.shards.scan, 0
        while done < len(wanted):
            while wanted[done] >= cursor.top + len(cursor.rows):
                top, table, block = next(cursor.blocks)
                if wanted[done] < top + len(block):
                    decoder = Decoder(scan.choice, scan.classes if self.part == "labels" else ())
                    cursor.top, cursor.rows = top, decoder.decode(self.part, table, block.plain(self.columns))
            stop = int(np.searchsorted(wanted, cursor.top + len(cursor.rows)))
            cursor.rows.take(wanted[done:stop] - cursor.top, axis=0, out=rows[done:stop], mode="clip")
            done = stop

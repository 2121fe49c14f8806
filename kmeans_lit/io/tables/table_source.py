"""A scanned table as a `Source`. Whatever was not kept is read again from the shards."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.io.classes import ClassCoder
from kmeans_lit.io.matrix import Matrix, positions
from kmeans_lit.io.source import Source
from kmeans_lit.io.tables.decode import decode, part_layouts
from kmeans_lit.io.tables.scan import Scan
from kmeans_lit.io.tables.table import Block, Table, as_typed


def table_source(tables: Sequence[Table], scan: Scan, kept: dict[str, Matrix] | None) -> Source:
    """`kept` holds the decoded rows. Without it they are decoded as they are read."""
    shards, plan, first = Shards(tables, scan), scan.plan, tables[0]
    parts = kept or {part: DecodingMatrix(shards, part) for part in part_layouts(plan)}
    return Source(
        features=parts["features"],
        fingerprint=scan.fingerprint,
        columns=[first.column_name(column) for column in plan.features] if first.names and not plan.embedding else None,
        labels=parts.get("labels"),
        classes=scan.classes,
        weights=parts.get("weights"),
        left_out=plan.left_out,
        notes=list(scan.notes),
        carried=shards.carried,
        locate=shards.locate,
        seekable=kept is not None,
    )


@dataclass(frozen=True)
class Shards:
    tables: Sequence[Table]
    scan: Scan

    def blocks(self, columns: Sequence[int], start: int = 0) -> Iterator[tuple[int, Table, Block]]:
        """Yield the blocks from the one that holds row `start`, each after the position of its first row."""
        end = 0
        for table, rows in zip(self.tables, self.scan.rows, strict=True):
            top, end = end, end + rows
            if end <= start or not rows:
                continue
            for block in table.blocks(columns):
                if top + len(block) > start:
                    yield top, table, block if top + len(block) <= end else block.first(end - top)  # less any totals
                top += len(block)
                if top >= end:
                    break
            else:
                raise UserError(f"{table.name} became shorter while it was being read.")

    def carried(self) -> Iterator[dict[str, list[str]]]:
        if columns := self.scan.plan.carried:
            for _, table, block in self.blocks(columns):
                yield {table.column_name(column): as_typed(block.columns[column]) for column in columns}

    def locate(self, row: int, feature: int | None) -> str:
        plan = self.scan.plan
        top, table, block = next(self.blocks(plan.features[:1], row))
        place = block.places[row - top]
        if feature is None:
            return table.locate(place)
        if plan.embedding:
            return f"{table.locate(place, plan.features[0])}, element {feature}"
        return table.locate(place, plan.features[feature])


class DecodingMatrix:
    """Rows that are decoded as they are read. Going back means starting the shard again."""

    def __init__(self, shards: Shards, part: str) -> None:
        self.shards, self.part = shards, part
        width, self.dtype = part_layouts(shards.scan.plan)[part]
        self.shape = sum(shards.scan.rows), width
        self.cursors: dict[int, _Cursor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DecodingMatrix, (self.shards, self.part)

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        wanted = positions(starts, stops)
        rows = np.empty((len(wanted), self.shape[1]), self.dtype)
        # A forked worker must not share its parent's place in the file.
        cursor = self.cursors.setdefault(os.getpid(), _Cursor(self.shards, self.part))
        done = 0
        with cursor.lock:
            while done < len(wanted):
                top, block = cursor.block_with(int(wanted[done]))
                stop = int(np.searchsorted(wanted, top + len(block)))
                rows[done:stop] = block[wanted[done:stop] - top]
                done = stop
        return rows


class _Cursor:
    def __init__(self, shards: Shards, part: str) -> None:
        self.shards, self.part = shards, part
        self.lock = threading.Lock()
        self.blocks: Iterator[tuple[int, Table, Block]] | None = None
        self.top, self.rows = 0, np.empty(0)

    def block_with(self, row: int) -> tuple[int, np.ndarray]:
        scan = self.shards.scan
        if self.blocks is None or row < self.top:
            column = {"labels": scan.plan.label, "weights": scan.plan.weight}.get(self.part)
            self.blocks = self.shards.blocks(scan.plan.features if column is None else [column], row)
            self.top, self.rows = 0, np.empty(0)
        while row >= self.top + len(self.rows):
            top, table, block = next(self.blocks)
            if row < top + len(block):
                self.top, self.rows = top, decode(self.part, table, block, scan.plan, ClassCoder(scan.classes))
        return self.top, self.rows

"""The one pass that decodes a table's shards, checks every cell and hands the rows to a sink."""

import zlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.classes import ClassCoder
from kmeans_lit.io.fingerprint import digest
from kmeans_lit.io.matrix import ArrayMatrix, Matrix
from kmeans_lit.io.paths import listing
from kmeans_lit.io.tables.decode import decode, part_layouts
from kmeans_lit.io.tables.plan import Plan, is_numeric, make_plan, tally
from kmeans_lit.io.tables.table import Block, Table
from kmeans_lit.io.tables.totals import ColumnSums, data_blocks, inner_total_notes, without_sums
from kmeans_lit.progress import progress_bar


@dataclass(frozen=True)
class Scan:
    """What the pass found. It is kept in the cache as JSON."""

    plan: Plan
    rows: list[int]  # per shard
    classes: list[str]
    notes: list[str]
    fingerprint: str


class Sink(Protocol):
    def start(self, least_bytes: int) -> None:
        """Forget all rows, and expect this much or more."""

    def write(self, part: str, rows: np.ndarray) -> None: ...


class Overflow(Exception):
    """The rows are too many to keep in memory."""


class MemorySink:
    def __init__(self, capacity: float = np.inf) -> None:
        self.capacity = capacity

    def start(self, least_bytes: int) -> None:
        self.parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self.size = 0

    def write(self, part: str, rows: np.ndarray) -> None:
        self.size += rows.nbytes
        if self.size > self.capacity:
            raise Overflow
        self.parts[part].append(rows)

    def matrices(self) -> dict[str, Matrix]:
        return {part: ArrayMatrix(np.concatenate(blocks)) for part, blocks in self.parts.items()}


def scan(tables: list[Table], config: DataConfig, expected: list[str] | None, sink: Sink, progress: bool) -> Scan:
    _check_shards_agree(tables)
    leader, sample = _first_block(tables)
    leader_first = [leader, *(table for table in tables if table is not leader)]
    plan = make_plan(leader_first, sample, config, expected, {})
    result, tallies = _decode_all(tables, plan, sink, progress)
    if any(is_numeric(*counts) for counts in tallies.values()):  # a column of numbers that starts with none
        plan = make_plan(leader_first, sample, config, expected, tallies)
        result, _ = _decode_all(tables, plan, sink, progress)
    if not plan.features:
        left_out = listing([f"{name[:60]!r} ({reason})" for name, reason in plan.left_out.items()])
        raise UserError(
            f"{leader.name} has no numeric column to cluster. Left out: {left_out}. "
            "Check data.delimiter and data.encoding, or name the features in data.columns."
        )
    return result


def _check_shards_agree(tables: list[Table]) -> None:
    def describe(table: Table) -> str:
        return f"{table.name} has {len(table.types)} columns ({listing(table.names or ['no header'])})"

    for table in tables:
        if (table.names, len(table.types)) != (tables[0].names, len(tables[0].types)):
            raise UserError(f"{describe(table)}, but {describe(tables[0])}. All shards must have the same columns.")


def _first_block(tables: list[Table]) -> tuple[Table, Block]:
    for table in tables:
        for block, _ in data_blocks(table, range(len(table.types)), []):
            return table, block
    raise UserError(f"{tables[0].name} has no rows of data.")


def _decode_all(tables: list[Table], plan: Plan, sink: Sink, progress: bool) -> tuple[Scan, dict[int, np.ndarray]]:
    layouts = part_layouts(plan)
    known_rows = sum(table.rows or 0 for table in tables)
    sink.start(known_rows * sum(width * dtype.itemsize for width, dtype in layouts.values()))
    coder, checksums = ClassCoder(), dict.fromkeys(layouts, 0)
    tallies = {column: np.zeros(2, np.int64) for column in plan.watched}
    counts, notes, totals = [0] * len(tables), list[str](), list[str]()
    with progress_bar("Reading", known_rows or None, progress) as bar:
        for shard, table in enumerate(tables):
            notes += table.notes
            sums = ColumnSums(len(plan.features))
            for block, last in data_blocks(table, plan.needed + plan.watched, notes):
                features = decode("features", table, block, plan, coder)
                if table.may_end_in_totals:
                    if last:
                        kept = without_sums(table, block, features, sums, notes)
                        block, features = block.first(kept), features[:kept]
                    else:
                        sums.add(features)
                    totals = totals or inner_total_notes(table, block, plan.carried)
                for part in layouts if len(block) else ():
                    rows = features if part == "features" else decode(part, table, block, plan, coder)
                    checksums[part] = zlib.crc32(rows.data, checksums[part])
                    sink.write(part, rows)
                for column in plan.watched:
                    tallies[column] += tally(block.columns[column])
                counts[shard] += len(block)
                bar.update(len(block))
    classes = list(coder.codes)
    if len(notes) > 8:
        notes[6:] = [f"{len(notes) - 6:,} more such notes."]
    return Scan(plan, counts, classes, notes + totals + plan.notes, digest(sum(counts), checksums, classes)), tallies

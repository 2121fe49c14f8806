"""The one pass that decodes a table's shards, checks every cell and hands the rows to a sink."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.classes import ClassCoder
from kmeans_lit.io.fingerprint import digest
from kmeans_lit.io.matrix import ArrayMatrix, Matrix
from kmeans_lit.io.paths import listing
from kmeans_lit.io.tables.column_choice import ColumnChoice, Tallies, choose_columns, is_numeric, tally
from kmeans_lit.io.tables.decode import decode
from kmeans_lit.io.tables.summary_rows import data_blocks, data_rows
from kmeans_lit.io.tables.table import CellBlock, Table
from kmeans_lit.progress import progress_bar


@dataclass(frozen=True)
class Scan:
    """What the pass found. It is kept in the cache as JSON."""

    choice: ColumnChoice
    rows: list[int]  # per shard
    classes: list[str]
    notes: list[str]
    fingerprint: str


class Sink:
    """Takes the decoded rows. This one drops them."""

    # Per shard, the carried columns, if the sink keeps them too.
    cells: dict[int, list[CellBlock]] | None = None

    def start(self, least_bytes: int) -> None:
        """Forget all rows, and expect this much or more."""

    def write(self, shard: int, parts: dict[str, np.ndarray], carried: CellBlock) -> None: ...


class MemorySink(Sink):
    cells: dict[int, list[CellBlock]]

    def __init__(self, capacity: float = np.inf) -> None:
        self.capacity, self.cells = capacity, {}

    def start(self, least_bytes: int) -> None:
        self.blocks: list[dict[str, np.ndarray]] = []
        self.cells, self.size = defaultdict(list), 0

    def write(self, shard: int, parts: dict[str, np.ndarray], carried: CellBlock) -> None:
        self.size += sum(array.nbytes for array in (*parts.values(), *carried.columns.values(), carried.places))
        if self.size > self.capacity:
            raise MemoryError
        self.blocks.append(parts)
        self.cells[shard].append(carried)

    def matrices(self) -> dict[str, Matrix]:
        return {part: ArrayMatrix(np.concatenate([block[part] for block in self.blocks])) for part in self.blocks[0]}


def scan(tables: list[Table], config: DataConfig, expected: list[str] | None, sink: Sink, progress: bool) -> Scan:
    for table in tables:
        if (table.names, len(table.types)) != (tables[0].names, len(tables[0].types)):
            raise UserError(f"{_describe(table)}, but {_describe(tables[0])}. All shards must have the same columns.")
    leader, sample, blocks = _first_block(tables)
    leader_first = [leader, *(table for table in tables if table is not leader)]
    choice = choose_columns(leader_first, sample, config, expected, {})
    # Large Parquet starts again, which spares it the columns that are not needed.
    begun = {leader: blocks} if leader.may_hold_summaries or sink.cells is not None else {}
    result, tallies = _decode_all(tables, begun, choice, sink, progress)
    if any(is_numeric(*counts) for counts in tallies.values()):  # a column of numbers that starts with none
        choice = choose_columns(leader_first, sample, config, expected, tallies)
        result, _ = _decode_all(tables, {}, choice, sink, progress)
    if not choice.features:
        left_out = listing([f"{name[:60]!r} ({reason})" for name, reason in choice.left_out.items()])
        raise UserError(
            f"{leader.name} has no numeric column to cluster. Left out: {left_out}. "
            "Check data.delimiter and data.encoding, or name the features in data.columns."
        )
    return result


def _describe(table: Table) -> str:
    return f"{table.name} has {len(table.types)} columns ({listing(table.names or ['no header'])})"


def _first_block(tables: list[Table]) -> tuple[Table, CellBlock, Iterator[CellBlock]]:
    """Return the first shard with data, its first block, and all of its blocks."""
    for table in tables:
        blocks = table.blocks(range(len(table.types)))
        head = list(islice(blocks, 2 if table.may_hold_summaries else 1))
        for block, _ in data_blocks(table, iter(head), []):
            return table, block, chain(head, blocks)
    raise UserError(f"{tables[0].name} has no rows of data.")


def _decode_all(
    tables: list[Table], begun: dict[Table, Iterator[CellBlock]], choice: ColumnChoice, sink: Sink, progress: bool
) -> tuple[Scan, Tallies]:
    carried = [] if sink.cells is None else choice.carried
    columns = sorted({*carried, *choice.watched}.union(*(part.columns for part in choice.parts.values())))
    known_rows = sum(table.rows or 0 for table in tables)
    sink.start(known_rows * sum(part.width * part.dtype.itemsize for part in choice.parts.values()))
    coder, checksums = ClassCoder(), dict.fromkeys(choice.parts, 0)
    tallies = {column: np.zeros(2, np.int64) for column in choice.watched}
    counts, notes = [0] * len(tables), list[str]()
    with progress_bar("Reading", known_rows or None, progress) as bar:
        for shard, table in enumerate(tables):
            notes += table.notes
            for block, features in data_rows(table, begun.get(table) or table.blocks(columns), choice, notes):
                parts = {"features": features} | {
                    part: decode(part, table, block, choice, coder) for part in choice.parts if part != "features"
                }
                checksums = {part: zlib.crc32(rows.data, checksums[part]) for part, rows in parts.items()}
                sink.write(shard, parts, CellBlock({column: block.columns[column] for column in carried}, block.places))
                for column in choice.watched:
                    tallies[column] += tally(block.columns[column])
                counts[shard] += len(block)
                bar.update(len(block))
    if len(notes) > 8:
        notes[6:] = [f"{len(notes) - 6:,} more such notes."]
    classes = list(coder.codes)
    return Scan(choice, counts, classes, notes + choice.notes, digest(sum(counts), checksums, classes)), tallies

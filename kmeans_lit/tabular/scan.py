"""The one pass that decodes a table's shards, checks every cell and hands the rows to a store."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.progress import progress_bar
from kmeans_lit.tabular.cells import holds, is_number, tally
from kmeans_lit.tabular.census import SAMPLE_CELLS, Census, Doubt
from kmeans_lit.tabular.choice import ColumnChoice, choose_columns
from kmeans_lit.tabular.columns import Expected, commonest_spellings, unlabelled_note
from kmeans_lit.tabular.decode import Decoder, in_pieces
from kmeans_lit.tabular.summary_labels import find_labels
from kmeans_lit.tabular.summary_rows import SummaryFilter
from kmeans_lit.tabular.table import CellBlock, Table, common_type
from kmeans_lit.wording import counted, listing


@dataclass(frozen=True)
class Scan:
    """What the pass found. It is kept in the cache as JSON."""

    choice: ColumnChoice
    rows: list[int]  # per shard
    skipped: list[list[int]]  # per shard, the places of its summary rows
    classes: list[str]
    notes: list[str]


class RowStore:
    """Where a scan puts the decoded rows: memory, the cache, or their place in the file. This base drops them."""

    # Per shard, the blocks as they were read, if the store keeps them too.
    cells: dict[int, list[CellBlock]] | None = None

    @property
    def keeps_rows(self) -> bool:
        """If it is false, the scan may skip the features, which their first use will check anyway."""
        return True

    def start(self, choice: ColumnChoice, rows: int) -> None:
        """Forget all rows, and expect this many or more."""

    def write(self, shard: int, parts: dict[str, np.ndarray], cells: CellBlock) -> None: ...


def scan(tables: list[Table], config: DataConfig, expected: Expected, store: RowStore, progress: bool) -> Scan:
    """Choose the columns by the first rows, and decode all rows. Start again if later rows overturn the choice.

    A column that a guess is made about, or whose cells contradict one, gets a census and is then judged by that.
    """
    for table in tables:
        table.missing_values = config.missing_values
        if (table.names, len(table.types)) != (tables[0].names, len(tables[0].types)):
            raise UserError(f"{_describe(table)}, but {_describe(tables[0])}. All shards must have the same columns.")
    leader, head, blocks = _first_blocks(tables)
    leader_first, censuses = [leader, *(table for table in tables if table is not leader)], dict[int, Census]()
    choose = partial(choose_columns, leader_first, config=config, expected=expected, censuses=censuses)
    first, answer = _first_rows(leader, head), config.summary_rows or "ask"
    # Large Parquet starts again, which spares it the columns that are not needed.
    begun = {leader: blocks} if leader.may_hold_summaries or store.cells is not None else {}
    while True:
        try:
            decoder = Decoder(choice := choose(first))
            counting = _new_censuses(tables, choice.watched, censuses)
            result = _decode_all(tables, begun, decoder, {*censuses}, counting, answer, store, progress)
            censuses |= counting
            if (final := choose(first) if counting else choice).decoding == choice.decoding:
                break
        except Doubt as doubt:
            unknown = {column for column, cells in first.columns.items() if not tally(cells).any()}
            if not (counting := _new_censuses(tables, doubt.columns | unknown, censuses)):
                raise
            _count_all(tables, counting, progress)
            censuses |= counting
        begun = {}
    for table in tables:
        table.confirm(final)
    if not (choice := _with_categories(final, decoder, censuses)).features:
        categories = "set data.scale=auto to use categories and dates, " if choice.preparable else ""
        left_out = listing([f"{name[:60]!r} ({reason})" for name, reason in choice.left_out.items()])
        raise UserError(
            f"{leader.name} has no numeric column to cluster. Left out: {left_out}. "
            f"Check data.delimiter and data.encoding, {categories}or name the features in data.columns."
        )
    return replace(result, choice=choice, notes=result.notes + choice.notes)


def _new_censuses(tables: list[Table], columns: Iterable[int], known: dict[int, Census]) -> dict[int, Census]:
    """The type of any other column than one of text or numbers says what it is."""
    kinds = {at: common_type([table.types[at] for table in tables]) for at in columns if at not in known}
    return {at: Census(kind) for at, kind in kinds.items() if kind == pa.string() or is_number(kind)}


def _count_all(tables: list[Table], counting: dict[int, Census], progress: bool) -> None:
    blocks = (table.readable(block, counting) for table in tables for block in table.blocks(sorted(counting)))
    with progress_bar("Looking at all rows", None, progress) as bar:
        for block in blocks:
            for column, census in counting.items():
                census.add(block.columns[column])
            bar.update(len(block))


def _with_categories(choice: ColumnChoice, decoder: Decoder, censuses: dict[int, Census]) -> ColumnChoice:
    """Return the choice with the categories that were met in decoding."""
    readings = dict(choice.reading_of)
    for column, coder in decoder.coders.items():
        cells = censuses[column].sample().to_pylist() if column in censuses and not coder.closed else []
        readings[column] = readings[column]._replace(values=commonest_spellings(coder.values, cells), closed=True)
    return replace(choice, readings=list(readings.values()))


def _describe(table: Table) -> str:
    return f"{table.name} has {len(table.types)} columns ({listing(table.names or ['no header'])})"


def _first_blocks(tables: list[Table]) -> tuple[Table, CellBlock, Iterator[CellBlock]]:
    """Return the first shard with rows, its first block, and all of its blocks."""
    for table in tables:
        blocks = table.blocks(range(len(table.types)))
        if head := next(blocks, None):
            return table, head, chain([head], blocks)
    raise UserError(f"{tables[0].name} has no rows of data.")


def _first_rows(table: Table, head: CellBlock) -> CellBlock:
    """Return the first rows without those that may be summaries, which would blur what each column holds."""
    block = table.readable(head.part(0, SAMPLE_CELLS))
    labelled = list(find_labels(block, table.excluded, {})) if table.may_hold_summaries else []
    return block.where(~np.isin(np.arange(len(block)), labelled)) if len(labelled) < len(block) else block


def _decode_all(
    tables: list[Table], begun: dict[Table, Iterator[CellBlock]], decoder: Decoder,
    known: set[int], counting: dict[int, Census], answer: str, store: RowStore, progress: bool,
) -> Scan:  # fmt: skip
    choice, known_rows, unlabelled = decoder.choice, sum(table.rows or 0 for table in tables), Counter[str]()
    store.start(choice, known_rows)
    collects = any(not coder.closed for coder in decoder.coders.values())
    # Parquet knows its rows, so only the classes, the categories and the columns in doubt must be read now.
    skims = not store.keeps_rows and all(table.groups for table in tables) and not collects
    decoded = [part for part in choice.parts if part == "labels" or not skims]
    needed = sorted(set(counting).union(*(choice.parts[part].columns for part in decoded)))
    if not (choice.features or counting):  # the caller explains
        needed = []
    columns = needed if store.cells is None else range(len(tables[0].types))
    unproven = set() if choice.decimal else set(choice.scalars) - known - set(counting)
    counts, skipped = [0 if needed else table.rows or 0 for table in tables], [list[int]() for _ in tables]
    summaries, blanks = SummaryFilter(choice, answer), BlankRows()
    with progress_bar("Reading", known_rows or None, progress) as bar:
        for shard, table in enumerate(tables if needed else []):
            blocks = in_pieces(begun.get(table) or table.blocks(columns), choice)
            for stored, following in pairwise(chain(blocks, [None])):
                assert stored is not None
                block, parsed = table.readable(stored, needed if table.typed else None), {}
                if table.may_hold_summaries:
                    blanks.add(table, block)
                    rows, bad = decoder.parse("features", table, block)
                    keep = summaries.data(table, block, rows, bad, last=following is None)
                    skipped[shard] += block.places[~keep].tolist()
                    stored, block = stored.where(keep), block.where(keep)
                    parsed["features"] = (rows, bad) if keep.all() else (rows[keep], bad[keep])
                    if not len(block):
                        continue
                parts = {part: decoder.decode(part, table, block, parsed.get(part)) for part in decoded}
                if choice.label is not None and (absent := parts["labels"][:, 0] < 0).any():
                    unlabelled += _spellings(block.columns[choice.label].filter(absent))
                store.write(shard, parts, stored)
                for column, census in counting.items():
                    census.add(block.columns[column])
                _doubt_decimal_marks(table, block, unproven)
                counts[shard] += len(block)
                bar.update(len(block))
    notes = [note for table in tables for note in table.notes]
    if len(notes) > 8:
        notes[6:] = [f"{len(notes) - 6:,} more such notes."]
    notes += summaries.notes() + blanks.notes() + unlabelled_note(unlabelled)
    if needed and not sum(counts):
        raise UserError(f"{tables[0].name} has no rows of data.")
    classes = list(decoder.classes.codes)
    return Scan(choice, counts, skipped, classes, notes)


def _doubt_decimal_marks(table: Table, block: CellBlock, columns: set[int]) -> None:
    """Where the first rows show no decimal mark, a later 1.500 must not pass for 1.5, nor 1,500 for 1500."""
    marks = (b",", b".") if table.notation.semicolons else (b",",)
    for column in columns & block.columns.keys():
        if (cells := block.columns[column]).type == pa.string() and any(holds(cells, mark) for mark in marks):
            raise Doubt(f"The decimal mark of {table.name} is unclear. Give data.decimal.", [column])


def _spellings(cells: pa.Array) -> Counter[str]:
    """Count the cells that hold some text."""
    if cells.type != pa.string():
        return Counter()
    counted = pc.value_counts(pc.utf8_trim_whitespace(cells)).to_pylist()
    return Counter({one["values"]: one["counts"] for one in counted if one["values"]})


class BlankRows:
    """Counts the blank rows that a reader passed over, from the gaps between the line numbers of the others."""

    def __init__(self) -> None:
        self.count, self.first = 0, ""
        self.expected: dict[Table, int] = {}

    def add(self, table: Table, block: CellBlock) -> None:
        expected = np.append(self.expected.get(table, table.first_place), block.last_lines[:-1] + 1)
        gaps = block.places - expected
        if not self.count and gaps.any():
            self.first = table.locate(expected[gaps > 0][0])
        self.count += int(gaps.sum())
        self.expected[table] = block.last_lines[-1] + 1

    def notes(self) -> list[str]:
        rows = counted(self.count, "blank row")
        return [f"Skipped {rows} among the data, from {self.first} on."] if self.count else []

"""Recognize the rows of totals with which people end a table."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from kmeans_lit.io.classes import ClassCoder
from kmeans_lit.io.tables.column_choice import ColumnChoice
from kmeans_lit.io.tables.decode import decode
from kmeans_lit.io.tables.table import CellBlock, Table

SUM_LABEL = (
    "((grand|sub|overall|column)[ -]?)?"
    "(totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtsumme|gesamtergebnis|insgesamt|итого|всего"
    "|合计|总计|小计|合計|總計|総計|小計|합계)( (general|général|geral))?"
)
LABEL_END = "( ?\\(.*\\))? ?[:.\uff1a]?"
LABEL = re.compile(f"({SUM_LABEL}|((grand|overall|column)[ -]?)?(average|mean)){LABEL_END}", re.IGNORECASE)
KEPT = "but is taken as data. Remove any totals and subtotals from the file."
CLOSING_ROWS = 6  # a row of sums may have a mean, a count or a footnote below it


def data_blocks(table: Table, blocks: Iterator[CellBlock], notes: list[str]) -> Iterator[tuple[CellBlock, bool]]:
    """Yield the blocks without closing rows that are labelled as totals, each with whether it is the last."""
    block = next(blocks, None)
    while block is not None:
        following = next(blocks, None)
        while following is None and table.may_hold_summaries and len(block) and _ends_in_label(block):
            notes.append(f"Skipped {table.locate(block.places[-1])}, which is labelled as a total.")
            block = block.first(len(block) - 1)
        if len(block):
            yield block, following is None
        block = following


def _ends_in_label(block: CellBlock) -> bool:
    # A word that recurs in its column is a category, such as a rating of "average".
    labelled = (cells for cells in block.columns.values() if LABEL.fullmatch(cells[-1].as_py().strip()))
    return any(pc.sum(pc.equal(cells, cells[-1])).as_py() == 1 for cells in labelled)


def data_rows(
    table: Table, blocks: Iterator[CellBlock], choice: ColumnChoice, notes: list[str]
) -> Iterator[tuple[CellBlock, np.ndarray]]:
    """Yield the blocks with their features, less a last row that holds the column sums."""
    above, doubts = _ColumnSums(len(choice.features)), list[str]()
    for block, last in data_blocks(table, blocks, notes):
        rows = decode("features", table, block, choice, ClassCoder())
        if table.may_hold_summaries:
            closing = max(0, len(rows) - CLOSING_ROWS * last)
            above.add(rows[:closing])
            for row in range(closing, len(rows)):
                if (adds_up := above.add_up_to(rows[row])) and row + 1 < len(rows):
                    notes.append(f"{table.locate(block.places[row])} holds the sums of the rows above, {KEPT}")
                elif adds_up:
                    notes.append(f"Skipped {table.locate(block.places[row])}, which holds the column sums.")
                    block, rows = block.first(row), rows[:row]
                above.add(rows[row : row + 1])
            for cells in () if doubts else (block.columns[column] for column in choice.carried):
                labelled = pc.match_substring_regex(cells, f"^ *{SUM_LABEL}{LABEL_END} *$", ignore_case=True)
                if (row := pc.index(labelled, True).as_py()) >= 0:
                    doubts.append(f"{table.locate(block.places[row])} is labelled {cells[row].as_py()[:40]!r}, {KEPT}")
        if len(block):
            yield block, rows
    notes += doubts[:1]


class _ColumnSums:
    """The running sums of a shard's features, to tell whether its last row only adds up the others."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self.sums, self.largest = np.zeros(width), np.zeros(width)

    def add(self, rows: np.ndarray) -> None:
        rows = np.ascontiguousarray(np.where(np.isfinite(rows), rows, 0).T)  # NumPy reduces narrow rows slowly
        self.rows += rows.shape[1]
        with np.errstate(over="ignore", invalid="ignore"):
            self.sums += rows.sum(axis=1)
        self.largest = np.maximum(self.largest, np.abs(rows).max(axis=1, initial=0))

    def add_up_to(self, row: np.ndarray) -> bool:
        with np.errstate(over="ignore"):
            equal = np.isclose(row, self.sums, rtol=1e-3, atol=0) & (np.abs(row) > self.largest)  # totals get rounded
        if self.rows < 8:  # a few small numbers add up by chance
            return self.rows > 2 and len(row) > 1 and bool(equal.all())
        return bool(equal.any() and 2 * equal.sum() >= np.count_nonzero(~np.isnan(row)))

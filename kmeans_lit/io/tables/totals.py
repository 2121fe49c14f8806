"""Recognize the rows of totals with which people end a table."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from kmeans_lit.io.tables.table import Block, Table

SUM_LABEL = (
    "((grand|sub|overall|column)[ -]?)?"
    "(totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtsumme|gesamtergebnis|insgesamt|итого|всего"
    "|合计|总计|小计|合計|總計|総計|小計|합계)( (general|général|geral))?"
)
LABEL_END = "( ?\\(.*\\))? ?[:.\uff1a]?"
LABEL = re.compile(f"({SUM_LABEL}|((grand|overall|column)[ -]?)?(average|mean)){LABEL_END}", re.IGNORECASE)
CLOSING_ROWS = 6  # a row of sums may have a mean, a count or a footnote below it


def data_blocks(table: Table, columns: Sequence[int], notes: list[str]) -> Iterator[tuple[Block, bool]]:
    """Yield the blocks without closing rows that are labelled as totals, each with whether it is the last."""
    blocks = table.blocks(columns)
    block = next(blocks, None)
    while block is not None:
        following = next(blocks, None)
        while following is None and table.may_end_in_totals and len(block) and _ends_in_label(block):
            notes.append(f"Skipped {table.locate(block.places[-1])}, which is labelled as a total.")
            block = block.first(len(block) - 1)
        if len(block):
            yield block, following is None
        block = following


def _ends_in_label(block: Block) -> bool:
    for cells in block.columns.values():
        last = cells[-1]
        # A word that recurs in its column is a category, such as a rating of "average".
        if LABEL.fullmatch(last.as_py().strip()) and pc.sum(pc.equal(cells, last)).as_py() == 1:
            return True
    return False


def inner_total_notes(table: Table, block: Block, columns: Sequence[int]) -> list[str]:
    """Point at the first total that stays among the data. Only the user can tell a subtotal from a category."""
    for column in columns:
        cells = block.columns[column]
        row = pc.index(pc.match_substring_regex(cells, f"^ *{SUM_LABEL}{LABEL_END} *$", ignore_case=True), True).as_py()
        if row >= 0:
            return [_kept(table, block.places[row], f"is labelled {cells[row].as_py().strip()[:40]!r}")]
    return []


def without_sums(table: Table, block: Block, rows: np.ndarray, sums: "ColumnSums", notes: list[str]) -> int:
    """Return how many of the last block's rows are data: all, or all but a last one that holds the sums."""
    closing = max(0, len(rows) - CLOSING_ROWS)
    sums.add(rows[:closing])
    for row in range(closing, len(rows)):
        if sums.add_up_to(rows[row]):
            if row == len(rows) - 1:
                notes.append(f"Skipped {table.locate(block.places[row])}, which holds the column sums.")
                return row
            notes.append(_kept(table, block.places[row], "holds the sums of the rows above"))
        sums.add(rows[row : row + 1])
    return len(rows)


def _kept(table: Table, place: int, sign: str) -> str:
    return f"{table.locate(place)} {sign}, but is taken as data. Remove any totals and subtotals from the file."


class ColumnSums:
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

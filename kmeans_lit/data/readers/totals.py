"""Recognize the rows of totals with which people end a table."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from kmeans_lit.data.readers.table import Block, Table

LABEL = re.compile(
    r"((grand|sub|overall|column)[ -]?)?"
    r"(totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtsumme|gesamtergebnis|insgesamt|average|mean|итого|всего"
    r"|合计|总计|合計|總計|総計|합계)( (general|général|geral))?( ?\(.*\))? ?[:.\uff1a]?",
    re.IGNORECASE,
)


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

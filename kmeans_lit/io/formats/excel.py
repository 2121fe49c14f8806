"""One sheet of an .xlsx workbook, as a table of strings."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import openpyxl
import pyarrow as pa

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.tabular.cells import Notation, stated_notation
from kmeans_lit.tabular.layout import HEAD_ROWS, LaidOutTable, TextRow
from kmeans_lit.tabular.table import CellBlock
from kmeans_lit.wording import listing

CELLS_PER_BLOCK = 100_000


class SheetTable(LaidOutTable):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.name, self.path, self.unchanged = str(path), path.absolute(), FileStamps(path).reading
        self.notation = stated_notation(config.decimal) or Notation()
        with self._workbook() as book:
            titles = [sheet.title for sheet in book.worksheets]
            if not titles:
                raise UserError(
                    f"{self.name} has no sheet that can be read, as in a Strict Open XML workbook. "
                    "Save it as an ordinary Excel Workbook (.xlsx), or as CSV."
                )
            self.sheet = self._choose_sheet(book, titles, config.sheet)
            rows = list(islice(self._rows(book[self.sheet], (config.skip_rows or 0) + 1), HEAD_ROWS))
        if config.columns is None:
            self._refuse_unsaved_formulas()
        if not rows:
            raise UserError(f"Sheet '{self.sheet}' of {self.name} is empty. Choose with data.sheet: {listing(titles)}.")
        width = max(len(row.cells) for row in rows)
        self.read_header([_padded(row, width) for row in rows], config)
        if config.sheet is None and len(titles) > 1:
            others = listing([repr(title) for title in titles if title != self.sheet])
            self.notes = [f"Read sheet '{self.sheet}' of {self.name}, not {others}; see data.sheet.", *self.notes]

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        width = len(self.types)
        with self._workbook() as book:
            rows = self._rows(book[self.sheet], self.first_place)
            while block := [_padded(row, width) for row in islice(rows, 1 + CELLS_PER_BLOCK // width)]:
                if wide := next((row for row in block if len(row.cells) > width), None):
                    raise UserError(f"{self.locate(wide.line)} has a cell to the right of the table. Remove it.")
                cells = {column: pa.array([row.cells[column] for row in block]) for column in range(width)}
                yield CellBlock(cells, np.array([row.line for row in block]))

    @contextmanager
    def _workbook(self, values: bool = True) -> Iterator[Any]:
        try:
            with self.path.open("rb") as file:
                with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
                    book = openpyxl.load_workbook(file, read_only=True, data_only=values)
                with closing(book):
                    yield book
        except (BadZipFile, KeyError, SyntaxError, EOFError, zlib.error) as error:
            raise UserError(f"{self.name} is truncated, encrypted or not an .xlsx file. Save it again.") from error

    def _refuse_unsaved_formulas(self) -> None:
        """Libraries write formulas without their values, and those would pass for empty cells."""
        with self._workbook() as values, self._workbook(values=False) as formulas:
            heads = (chain.from_iterable(book[self.sheet].iter_rows(max_row=HEAD_ROWS)) for book in (values, formulas))
            for saved, cell in zip(*heads, strict=True):
                if cell.data_type == "f" and saved.value is None and saved.data_type == "n":
                    raise UserError(
                        f"Cell {cell.coordinate} of {self.name} has a formula with no saved value. Open the file in "
                        "Excel or LibreOffice and save it, or name other columns in data.columns."
                    )

    def _choose_sheet(self, book: Any, titles: list[str], wanted: Any) -> str:
        if wanted is None:
            shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            return next((sheet.title for sheet in shown if any(self._rows(sheet, 1))), titles[0])
        if isinstance(wanted, int) and 0 <= wanted < len(titles):
            return titles[wanted]
        if str(wanted) not in titles:
            raise UserError(f"data.sheet: {self.name} has no sheet {wanted!r}. It has: {listing(titles)}.")
        return str(wanted)

    def _rows(self, sheet: Any, first_line: int) -> Iterator[TextRow]:
        sheet.reset_dimensions()  # some programs state too few rows, which would cut the sheet short
        for line, values in enumerate(sheet.iter_rows(min_row=first_line, values_only=True), first_line):
            cells = [self._as_text(value) for value in values]
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield TextRow(line, cells)

    def _as_text(self, value: object) -> str:
        if isinstance(value, float):
            return repr(value).replace(".", self.notation.decimal)
        if isinstance(value, datetime) and value.time() == time():
            value = value.date()
        return "" if value is None else str(value)


def _padded(row: TextRow, width: int) -> TextRow:
    return TextRow(row.line, row.cells + [""] * (width - len(row.cells)))

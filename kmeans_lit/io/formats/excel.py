"""One sheet of an .xlsx workbook, as a table of strings."""

import warnings
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, time
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pyarrow as pa
from openpyxl.cell.read_only import EMPTY_CELL

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import parsing
from kmeans_lit.tabular.cells import Notation, stated_notation
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.layout import HEAD_ROWS, LaidOutTable
from kmeans_lit.tabular.splitting import TextRow
from kmeans_lit.tabular.table import CellBlock
from kmeans_lit.wording import listing

CELLS_PER_BLOCK = 100_000


class SheetTable(LaidOutTable):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.name, self.path, self.unchanged = str(path), path.absolute(), FileStamps(path).reading
        self.notation = stated_notation(config.decimal) or Notation()
        self.picks_columns = config.columns is not None
        self.unsaved: dict[int, str] = {}  # by column, the first formula that has no value
        with self._workbook() as book:
            titles = [sheet.title for sheet in book.worksheets]
            if not titles:
                raise UserError(
                    f"{self.name} has no sheet that can be read, as in a Strict Open XML workbook. "
                    "Save it as an ordinary Excel Workbook (.xlsx), or as CSV."
                )
            self.sheet = self._choose_sheet(book, titles, config.sheet)
            rows = list(islice(self._rows(book, (config.skip_rows or 0) + 1), HEAD_ROWS))
        if len(rows) < 2:  # the others may be nothing but formulas
            self._refuse_unsaved(None)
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
            rows = self._rows(book, self.first_place)
            while block := [_padded(row, width) for row in islice(rows, 1 + CELLS_PER_BLOCK // width)]:
                if wide := next((row for row in block if len(row.cells) > width), None):
                    raise UserError(f"{self.locate(wide.line)} has a cell to the right of the table. Remove it.")
                cells = {column: pa.array([row.cells[column] for row in block]) for column in range(width)}
                yield CellBlock(cells, np.array([row.line for row in block]))

    @contextmanager
    def _workbook(self, values: bool = True) -> Iterator[Any]:
        with self.path.open("rb") as file, parsing(self.name, "an unencrypted .xlsx file"):
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
                book = openpyxl.load_workbook(file, read_only=True, data_only=values)
            with closing(book):
                yield book

    def confirm(self, choice: ColumnChoice) -> None:
        used = {column for part in choice.parts.values() for column in part.columns}
        self._refuse_unsaved(used if self.picks_columns or choice.by_model else None)
        super().confirm(choice)

    def _refuse_unsaved(self, columns: Container[int] | None) -> None:
        """Libraries write formulas without their values, and those would pass for empty cells."""
        for column, coordinate in self.unsaved.items():
            if columns is None or column in columns:
                raise UserError(
                    f"Cell {coordinate} of {self.name} has a formula with no saved value. Open the file in "
                    "Excel or LibreOffice and save it, or name other columns in data.columns."
                )

    @cached_property
    def _formulas(self) -> set[str]:
        """Finding them takes a read of its own, which a sheet without valueless cells is spared."""
        with self._workbook(values=False) as book:
            return {cell.coordinate for row in _cells(book[self.sheet], 1) for cell in row if cell.data_type == "f"}

    def _choose_sheet(self, book: Any, titles: list[str], wanted: Any) -> str:
        if wanted is None:
            shown = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
            return next((sheet.title for sheet in shown if any(map(self._texts, _cells(sheet, 1)))), titles[0])
        if isinstance(wanted, int) and 0 <= wanted < len(titles):
            return titles[wanted]
        if str(wanted) not in titles:
            raise UserError(f"data.sheet: {self.name} has no sheet {wanted!r}. It has: {listing(titles)}.")
        return str(wanted)

    def _rows(self, book: Any, first_line: int) -> Iterator[TextRow]:
        for line, row in enumerate(_cells(book[self.sheet], first_line), first_line):
            for column, cell in enumerate(row):
                is_valueless = cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL
                if is_valueless and cell.coordinate in self._formulas:
                    self.unsaved.setdefault(column, cell.coordinate)
            if texts := self._texts(row):
                yield TextRow(line, texts)

    def _texts(self, row: tuple) -> list[str]:
        texts = [self._as_text(cell.value) for cell in row]
        while texts and not texts[-1].strip():
            texts.pop()
        return texts

    def _as_text(self, value: object) -> str:
        if isinstance(value, float):
            return repr(value).replace(".", self.notation.decimal)
        if isinstance(value, datetime) and value.time() == time():
            value = value.date()
        return "" if value is None else str(value)


def _cells(sheet: Any, first_line: int) -> Iterator[tuple]:
    sheet.reset_dimensions()  # some programs state too few rows, which would cut the sheet short
    return sheet.iter_rows(min_row=first_line)


def _padded(row: TextRow, width: int) -> TextRow:
    return TextRow(row.line, row.cells + [""] * (width - len(row.cells)))

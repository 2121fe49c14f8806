"""Delimited text, plain or gzipped, as a table of strings."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats.text import TextFileTable
from kmeans_lit.tabular.cells import holds, is_number_like
from kmeans_lit.tabular.layout import HEAD_CHARACTERS, HEAD_ROWS, LaidOutTable
from kmeans_lit.tabular.splitting import MAX_LINE_BYTES, SPACES, TextRow, ends_inside_vector, split_head, split_rows
from kmeans_lit.tabular.table import CellBlock
from kmeans_lit.wording import counted

BLOCK_BYTES = 2 << 20
USUAL_CELL_LINES = 100  # a piece that ends inside a taller cell is parsed more slowly
UNIT_SEPARATOR = "\x1f"  # in no real table


class TextTable(LaidOutTable, TextFileTable):
    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        self.delimiter, rows = split_head(self.name, self._read_head(config.skip_rows or 0), config)
        self.read_header(rows, config)

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        blocks = self._split_at_spaces() if self.delimiter == SPACES else self._split_at_delimiter()
        return filter(len, map(_without_blank_rows, blocks))

    def _lines(self, text: TextIO) -> Iterator[str]:
        while line := text.readline(MAX_LINE_BYTES + 1):
            if len(line) > MAX_LINE_BYTES:
                raise self._too_long()
            yield line

    def _read_head(self, skip: int) -> list[str]:
        lines, characters, filled, inside = [], 0, 0, False
        with self.file.text() as text:
            for line in islice(self._lines(text), skip, None):
                lines.append(line)
                characters += len(line)
                if inside := ends_inside_vector(line, inside) and characters < MAX_LINE_BYTES:
                    continue
                filled += bool(line.strip())
                if filled >= HEAD_ROWS or (filled >= 10 and characters > HEAD_CHARACTERS):
                    break
        return lines

    def _split_at_delimiter(self) -> Iterator[CellBlock]:
        """Arrow is fast. Python takes blank lines and stray quotes, and names a bad line."""
        with self.file.text(newline="") as text:
            rest = self._lines(text)
            first = 1 + sum(1 for _ in islice(text, self.first_place - 1))
            while piece := text.read(BLOCK_BYTES) + next(rest, ""):
                if '"' in piece and piece.count('"') % 2:  # it probably ends inside a cell
                    piece += "".join(_through_closing_quote(rest))
                block = self._parse_with_arrow(piece, first) or self._parse_with_python(piece, first, rest)
                self._refuse_swallowed_rows(block)
                first = int(block.last_lines[-1]) + 1
                yield block

    def _parse_with_arrow(self, piece: str, first: int) -> CellBlock | None:
        """Return None unless the piece is whole rows of the table's width."""
        content, names = pa.scalar(piece).as_buffer(), [str(column) for column in range(len(self.types))]
        try:
            table = read_csv(
                pa.BufferReader(content),
                ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
                ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False, newlines_in_values=True),
                ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns, breaks = [cells.combine_chunks() for cells in table.columns], np.zeros(len(table), np.int64)
        for cells in filter(_has_breaks, columns if '"' in piece else ()):
            breaks += pc.count_substring_regex(cells, r"\r\n|\r|\n").to_numpy()
        ends = np.cumsum(breaks + 1)
        if breaks[-1] and ends[-1] != piece.count("\n") + piece.count("\r") - piece.count("\r\n"):
            return None  # the last quote is still open
        return CellBlock(dict(enumerate(columns)), first - 1 + ends - breaks, first - 1 + ends)

    def _parse_with_python(self, piece: str, first: int, rest: Iterator[str]) -> CellBlock:
        """The last row of the piece may go on in the `rest` of the lines."""
        lines, rows = io.StringIO(piece, newline="").readlines(), list[TextRow]()

        def rest_of_row() -> Iterator[str]:
            room = MAX_LINE_BYTES
            for line in rest:
                if (room := room - len(line)) < 0:
                    break
                yield line
            place = self.locate(rows[-1].line + rows[-1].height if rows else first)
            raise UserError(f"{place} opens a quote that is never closed, or not within 2 MB. Close or remove it.")

        try:
            for row in split_rows(chain(lines, rest_of_row()), self.delimiter, first):
                rows.append(self._checked(row))
                if row.line + row.height >= first + len(lines):
                    break
        except csv.Error:
            raise self._too_long() from None
        places, cells, heights = zip(*rows, strict=True)
        columns = (pa.array(column, pa.string()) for column in zip(*cells, strict=True))
        return CellBlock(dict(enumerate(columns)), np.array(places), np.add(places, heights) - 1)

    def _checked(self, row: TextRow) -> TextRow:
        if len(row.cells) == len(self.types):
            return row
        if "".join(row.cells).strip(" \t\x1a"):
            raise self._ragged(row.line, len(row.cells))
        return row._replace(cells=[""] * len(self.types))

    def _refuse_swallowed_rows(self, block: CellBlock) -> None:
        """A stray quote makes one cell of all the rows up to the next quote."""
        tall = block.where(block.last_lines > block.places)
        for column, cells in tall.columns.items():
            for place, cell in zip(tall.places, cells.to_pylist() if _has_breaks(cells) else (), strict=False):
                rows = [line.split(self.delimiter) for line in islice(filter(str.strip, cell.splitlines()[1:]), 2)]
                if rows and all(len(row) == len(self.types) and any(map(is_number_like, row)) for row in rows):
                    cause = "opens a quote that takes in the rows below"
                    raise UserError(f"{self.locate(place, column)} {cause}. Close or remove it.")

    def _split_at_spaces(self) -> Iterator[CellBlock]:
        width = len(self.types)
        for places, lines in self.file.lines(self.first_place - 1, BLOCK_BYTES):
            if holds(texts := pc.ascii_trim_whitespace(lines), b'"'):
                marked = pc.replace_substring_regex(texts, r'(?:"([^"]*)"|(\S+))\s*', rf"{UNIT_SEPARATOR}\1\2")
                rows = pc.list_slice(pc.split_pattern(marked, UNIT_SEPARATOR), 1)
            else:
                rows = pc.ascii_split_whitespace(texts)
            widths = pc.list_value_length(rows).to_numpy()
            if len(wrong := np.flatnonzero(widths != width)):
                raise self._ragged(places[wrong[0]], int(widths[wrong[0]]))
            cells, firsts = rows.flatten(), np.arange(len(rows)) * width
            yield CellBlock({column: cells.take(firsts + column) for column in range(width)}, places)

    def _ragged(self, line: int, fields: int) -> UserError:
        return UserError(
            f"{self.locate(line)} has {counted(fields, 'field')}, but the table has {len(self.types):,}. "
            "Mend or remove that line, or check data.delimiter, data.skip_rows and data.encoding."
        )

    def _too_long(self) -> UserError:
        return UserError(
            f"{self.name} has a line over the limit of {MAX_LINE_BYTES >> 20} MB, or a quote that is never closed. "
            "Save such wide rows as .npy or Parquet."
        )


def _through_closing_quote(lines: Iterator[str]) -> Iterator[str]:
    for line in islice(lines, USUAL_CELL_LINES):
        yield line
        if line.count('"') % 2:
            return


def _has_breaks(cells: pa.Array) -> bool:
    return holds(cells, b"\n") or holds(cells, b"\r")


def _without_blank_rows(block: CellBlock) -> CellBlock:
    blank = np.ones(len(block), bool)
    for cells in block.columns.values():
        blank &= pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() == 0
        if not blank.any():
            return block
    return block.where(~blank)

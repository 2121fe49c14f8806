"""Delimited text, plain or gzipped, as a table of strings."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats.text import TextFileTable
from kmeans_lit.tabular.cells import holds, is_number_like
from kmeans_lit.tabular.layout import HEAD_CHARACTERS, HEAD_ROWS, LaidOutTable
from kmeans_lit.tabular.splitting import MAX_LINE_BYTES, SPACES, Lines, ends_inside_vector, split_head
from kmeans_lit.tabular.table import CellBlock
from kmeans_lit.wording import counted

BLOCK_BYTES = MAX_LINE_BYTES
UNIT_SEPARATOR = "\x1f"  # in no real table, so as a delimiter it leaves lines whole


class TextTable(LaidOutTable, TextFileTable):
    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        self.delimiter, rows = split_head(self.name, self._read_head(config.skip_rows or 0), config)
        self.read_header(rows, config)
        self.rows = None if rows[-1].line >= self.first_place else 0

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        if self.rows == 0:
            return
        try:
            for block in self._split_at_spaces() if self.delimiter == SPACES else self._split_at_delimiter():
                if len(block := _without_blank_rows(block)):
                    yield block
        except pa.ArrowInvalid as error:
            if "straddl" in str(error):
                raise self._too_long() from error
            if "UTF8" in str(error):
                raise self.file.not_text() from error
            raise UserError(f"{self.name} is not a readable table: {str(error)[:200]}") from error

    def _read_head(self, skip: int) -> Lines:
        lines: Lines = []
        characters, filled, inside = 0, 0, False
        with self.file.text() as file:
            for line, text in islice(enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1), skip, None):
                if len(text) > MAX_LINE_BYTES:
                    raise self._too_long()
                lines.append((line, text))
                characters += len(text)
                if inside := ends_inside_vector(text, inside) and characters < MAX_LINE_BYTES:
                    continue
                filled += bool(text.strip())
                if filled >= HEAD_ROWS or (filled >= 10 and characters > HEAD_CHARACTERS):
                    break
        return lines

    def _records(self, width: int, on_other_width: Callable[..., str], **dialect: Any) -> Iterator[pa.RecordBatch]:
        """Yield the records of data, with every field as a string. An empty line is a record of empty fields."""
        names = [str(column) for column in range(width)]
        # Arrow numbers the records only when it parses them on one thread.
        options = {"use_threads": False, "block_size": BLOCK_BYTES, "encoding": self.file.encoding}
        with self.file.binary() as file, _lending(on_other_width, file) as loan:
            yield from csv.open_csv(
                # With a buffer, Arrow copies what it reads, and so keeps no Python object but the file.
                pa.input_stream(pa.PythonFile(loan.pop(), "r"), buffer_size=1 << 16),
                csv.ReadOptions(skip_rows=self.first_place - 1, column_names=names, **options),
                csv.ParseOptions(ignore_empty_lines=False, invalid_row_handler=loan.pop(), **dialect),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )

    def _split_at_delimiter(self) -> Iterator[CellBlock]:
        blank: list[int] = []
        ragged: list[csv.InvalidRow] = []

        def set_aside(row: csv.InvalidRow) -> str:
            if not row.text.replace(self.delimiter, "").strip(" \t\x1a"):
                blank.append(row.number)
            elif not ragged:
                ragged.append(row)
            return "skip"

        dialect = {"delimiter": self.delimiter, "newlines_in_values": True}
        # Arrow counts records; line breaks inside quotes put the lines ahead of them.
        record, ahead = self.first_place, 0
        for batch in self._records(len(self.types), set_aside, **dialect):
            if not len(batch):
                continue
            records = np.setdiff1d(np.arange(record, record + len(batch) + len(blank)), blank, True)[: len(batch)]
            breaks = _line_breaks(batch)
            ends = records + ahead + np.cumsum(breaks)
            block = CellBlock(dict(enumerate(batch.columns)), ends - breaks, ends)
            self._refuse_swallowed_rows(block, breaks)
            if ragged and ragged[0].number <= records[-1]:
                ahead += breaks[records < ragged[0].number].sum()
                break
            record, ahead = records[-1] + 1, ahead + breaks.sum()
            blank[:] = [number for number in blank if number >= record]
            yield block
        if ragged:
            raise self._ragged(ragged[0].number + ahead, ragged[0].actual_columns)

    def _split_at_spaces(self) -> Iterator[CellBlock]:
        line, width = self.first_place, len(self.types)
        for batch in self._records(1, lambda _: "error", delimiter=UNIT_SEPARATOR, quote_char=False):
            texts = pc.ascii_trim_whitespace(batch.column(0))
            filled = pc.binary_length(texts).to_numpy() > 0
            texts, lines = texts.filter(filled), line + np.flatnonzero(filled)
            line += len(batch)
            if holds(texts, b'"'):
                marked = pc.replace_substring_regex(texts, r'(?:"([^"]*)"|(\S+))\s*', rf"{UNIT_SEPARATOR}\1\2")
                rows = pc.list_slice(pc.split_pattern(marked, UNIT_SEPARATOR), 1)
            else:
                rows = pc.ascii_split_whitespace(texts)
            widths = pc.list_value_length(rows).to_numpy()
            if len(wrong := np.flatnonzero(widths != width)):
                raise self._ragged(lines[wrong[0]], int(widths[wrong[0]]))
            cells, firsts = rows.flatten(), np.arange(len(rows)) * width
            yield CellBlock({column: cells.take(firsts + column) for column in range(width)}, lines)

    def _refuse_swallowed_rows(self, block: CellBlock, breaks: np.ndarray) -> None:
        """A stray quote makes one cell of the rows up to the next quote, and Arrow lets that pass."""
        if not breaks.any():
            return
        broken = block.where(breaks > 0)
        for column, cells in broken.columns.items():
            for line, cell in zip(broken.places, cells.to_pylist(), strict=True):
                rows = [text.split(self.delimiter) for text in cell.splitlines()[1:3]]
                if rows and all(len(row) == len(self.types) and any(map(is_number_like, row)) for row in rows):
                    raise UserError(
                        f"{self.locate(line, column)} opens a quote that takes in the rows below. Close or remove it."
                    )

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


class _Reader:
    """All that Arrow needs of a file."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.read = file.read

    def close(self) -> None: ...


@contextmanager
def _lending(callback: Callable, file: IO[bytes]) -> Iterator[list[Any]]:
    """Lend Arrow a callback and a file, and wait until it drops both. If it did so at exit, Python would abort."""
    loan, returned = [partial(callback), _Reader(file)], SimpleQueue[None]()
    for index in range(2):
        weakref.finalize(loan[index], returned.put, None)
    try:
        yield loan
    finally:
        loan.clear()
        with suppress(Empty):
            for _ in range(2):
                returned.get(timeout=0 if sys.is_finalizing() else 2)


def _line_breaks(batch: pa.RecordBatch) -> np.ndarray:
    breaks = np.zeros(len(batch), np.int64)
    for cells in batch.columns:
        if holds(cells, b"\n") or holds(cells, b"\r"):
            breaks += pc.count_substring_regex(cells, r"\r\n|\r|\n").to_numpy()
    return breaks


def _without_blank_rows(block: CellBlock) -> CellBlock:
    blank = np.ones(len(block), bool)
    for cells in block.columns.values():
        blank &= pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() == 0
        if not blank.any():
            return block
    return block.where(~blank)

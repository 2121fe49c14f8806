"""A file of text, plain or gzipped."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import Snapshot
from kmeans_lit.tabular.header import HEAD_CHARACTERS, HEAD_ROWS
from kmeans_lit.tabular.table import Table

BLOCK_CHARACTERS = 4 << 20
MOST_LINE_CHARACTERS = 64 << 20


class TextFile:
    def __init__(self, path: Path, encoding: str) -> None:
        self.name, self.path, self.gzipped = str(path), path.absolute(), path.suffix.lower() == ".gz"
        try:
            "".encode(encoding)  # refuses codecs that are not for text, too
        except LookupError:
            raise UserError(f"data.encoding={encoding} is unknown. Give one such as utf-8, cp1252 or utf-16.") from None
        self.encoding = codecs.lookup(encoding).name

    @contextmanager
    def binary(self) -> Iterator[Any]:
        """Yield the uncompressed bytes, and explain what goes wrong with them."""
        try:
            with self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if self.gzipped else file
        except UnicodeError as error:
            raise self.not_text() from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{self.name} is truncated or damaged ({error}). Copy or write it again.") from error

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        with self.binary() as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if self.encoding == "utf-8" else self.encoding)

    def head(self) -> list[str]:
        """Return the first lines that are not blank, or the start of a long one."""
        lines, size = list[str](), 0
        with self.text() as text:
            while len(lines) < HEAD_ROWS and (size < HEAD_CHARACTERS or len(lines) < 2):
                if not (line := text.readline(BLOCK_CHARACTERS)):
                    break
                lines += [line.removesuffix("\n")] * bool(line.strip())
                size += len(line)
        return lines

    def lines(self, skip: int = 0) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Yield the lines that are not blank, in blocks, with their numbers."""
        with self.text() as text:
            first = 1 + sum(1 for _ in islice(text, skip))
            while block := text.read(BLOCK_CHARACTERS):
                if len(rest := text.readline(MOST_LINE_CHARACTERS)) == MOST_LINE_CHARACTERS:
                    raise UserError(f"{self.name} has a line over the limit of 64 MB. Give each row a line of its own.")
                lines = (block + rest).removesuffix("\n").split("\n")
                if filled := [row for row, line in enumerate(lines) if line.strip(" \t\x1a")]:
                    yield first + np.array(filled), [lines[row] for row in filled]
                first += len(lines)

    def not_text(self) -> UserError:
        return UserError(
            f"{self.name} is not {self.encoding} text. Save it as UTF-8, or name its encoding, "
            "such as data.encoding=cp1252, data.encoding=utf-16 or data.encoding=gb18030. "
            "For raw numbers, give data.dtype and data.width."
        )


class TextFileTable(Table):
    place = "line"

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.name, self.file, self.snapshot = str(path), TextFile(path, config.encoding), Snapshot(path)

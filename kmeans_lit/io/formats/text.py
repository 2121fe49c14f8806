"""Files of text, plain or gzipped: how to tell what one holds, and the readers of word vectors and of ARFF."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import FORMATS, damaged, first_bytes
from kmeans_lit.tabular.layout import HEAD_CHARACTERS, HEAD_ROWS
from kmeans_lit.tabular.roles import check_width
from kmeans_lit.tabular.table import CellBlock, Table, distinct_names
from kmeans_lit.tabular.vectors import vectors

BLOCK_CHARACTERS = 4 << 20
MOST_LINE_CHARACTERS = 64 << 20

GZIP_MARK = b"\x1f\x8b"
WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
# Hive writes \x01 to \x03 as delimiters, and UTF-16 has single zeros.
BINARY = re.compile(rb"(?s)%PDF-|.*?\0{4}|(?=.*?\0).*?[\x01-\x08]|(?:[^\x04-\x08]*+[\x04-\x08]){8}")
PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan")
SUMMARY = re.compile(r"(sub)?totals?:?|sum|mean|average", re.IGNORECASE)
LEAST_LENGTH = 8  # shorter vectors, without a line of counts, are taken for a table with a column of names

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ATTRIBUTE = re.compile(rf"@attribute\s+({QUOTED}|[^\s{{]+)\s*(\{{|[a-z]+)", re.IGNORECASE)
VALUE = re.compile(rf"{QUOTED}|%.*|[^,\s%]+")
INSTANCE_WEIGHT = re.compile(r"[,\s]\s*\{([^{}'\"]*)\}\s*(%.*)?$")
NUMERIC = ("numeric", "real", "integer")
OTHERS = {"{": "nominal", "string": "text", "date": "dates or times"}
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.name, self.path, encoding = str(path), path.absolute(), encoding or "utf-8"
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
                gzipped = file.read(2) == GZIP_MARK  # whatever its name, since some stores unpack what they serve
                file.seek(0)
                yield gzip.GzipFile(fileobj=file) if gzipped else file
        except UnicodeError as error:
            raise self.not_text() from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise damaged(self.name, "a gzip file", error) from error

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[TextIO]:
        with self.binary() as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if self.encoding == "utf-8" else self.encoding, newline=newline)

    def head(self) -> list[str]:
        """Return the first lines that are not blank."""
        return next((lines[:HEAD_ROWS] for _, lines in self.lines(size=HEAD_CHARACTERS)), [])

    def lines(self, skip: int = 0, size: int | None = None) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Yield the lines that are not blank, in blocks of about `size` characters, with their numbers."""
        with self.text() as text:
            first = 1 + sum(1 for _ in islice(text, skip))
            while block := text.read(size or BLOCK_CHARACTERS):
                if len(rest := text.readline(MOST_LINE_CHARACTERS)) == MOST_LINE_CHARACTERS:
                    raise UserError(f"{self.name} has a line over the limit of 64 MB. Give each row a line of its own.")
                lines = (block + rest).removesuffix("\n").split("\n")
                if filled := [row for row, line in enumerate(lines) if line.strip(" \t\f\x1a")]:
                    yield first + np.array(filled), [lines[row] for row in filled]
                first += len(lines)

    def not_text(self) -> UserError:
        return UserError(
            f"{self.name} is not {self.encoding} text. Save it as UTF-8, or name its encoding, "
            "such as data.encoding=cp1252 (Western), cp1251 (Cyrillic), gb18030 (Chinese), cp932 (Japanese) or utf-16."
        )


class TextFileTable(Table):
    place = "line"

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.name, self.file, self.unchanged = str(path), TextFile(path, config.encoding), FileStamps(path).reading


def open_text(path: Path, config: DataConfig) -> Any:
    """Choose the reader by the file's first lines, unless an option says that it is delimited text."""
    from kmeans_lit.io.formats.delimited import TextTable

    file, start = TextFile(path, config.encoding), first_bytes(path)
    is_wide = start.startswith(WIDE_MARKS) or file.encoding.startswith(("utf-16", "utf-32"))
    if BINARY.match(start) and not is_wide:
        raise UserError(
            f"{path} is a binary file in a format that is not read, so it gives no rows. Export it as Parquet or CSV "
            "from the program that wrote it, or with pandas (read_spss, read_stata, read_sas, and then to_parquet). "
            "If it holds raw numbers, give data.dtype and data.width."
        )
    if (config.delimiter, config.header, config.skip_rows, config.decimal) == (None,) * 4:
        head = file.head()
        if head and all(re.match(r'\s*\{\s*".*\}\s*$', line) for line in head[:-1] or head):
            return FORMATS["jsonl"].open(path, config)
        if next((line for line in head if not line.startswith("%")), "").lower().startswith("@relation"):
            return ArffTable(path, config)
        picks_columns = any(isinstance(option, int) for option in (config.label, config.weight)) or config.columns
        if count_line(head) or (not picks_columns and _are_words(head)):
            return WordTable(path, config)
    return TextTable(path, config)


def count_line(head: list[str]) -> tuple[int, int] | None:
    """Return the numbers of words and of dimensions, if the first line gives them and the second bears them out."""
    counts = re.fullmatch(r"(\d{1,12}) (\d{1,6}) *", head[0]) if len(head) > 1 else None
    if counts and 1 < int(counts[2]) == vector_length(head[1]):
        return int(counts[1]), int(counts[2])
    return None


def vector_length(line: str) -> int:
    """Count the numbers at the end of a line, which has a word before them."""
    fields = line.rstrip(" \t").split(" ")[:0:-1]
    return next((count for count, field in enumerate(fields) if not PLAIN_NUMBER.fullmatch(field)), len(fields))


def _are_words(head: list[str]) -> bool:
    words = [line.partition(" ")[0] for line in head]
    if len(words) < 2 or 2 * sum(map(bool, map(PLAIN_NUMBER.fullmatch, words))) > len(words) or not all(words):
        return False
    lengths = set(map(vector_length, head))
    if len(lengths) > 1 or min(lengths) < 2 or 2 * len(set(words)) <= len(words) or words[0] == "#":
        return False
    if 10 * sum(line.rstrip().count(" ") > min(lengths) for line in head) > 2 * len(head):  # more columns than a word
        return False
    if any(word in ('"', ",", ".", "'") for word in words):
        return True
    # A table's names may be quoted, its header may be of years, and its last row may be a total.
    is_table = any(re.fullmatch(r'".+', word) for word in words) or "." not in head[0] or SUMMARY.fullmatch(words[-1])
    return min(lengths) >= LEAST_LENGTH and not is_table


class WordTable(TextFileTable):
    """A word and its numbers on each line. word2vec starts with a line of counts, and GloVe does not."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        self.take_schema(pa.schema({"word": pa.string(), "vector": pa.list_(pa.float64())}))
        self.saved_index, head = ["word"], self.file.head()
        self.rows, self.length = count_line(head) or (None, min(map(vector_length, head), default=0))
        if not self.length:
            raise UserError(f"{self.name} does not hold word vectors: a word and its numbers on each line.")

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        rows, counted = 0, self.rows is not None
        for places, lines in self.file.lines(skip=counted):
            # From the right, since some of GloVe's words hold spaces.
            fields = pc.split_pattern(pc.ascii_rtrim(lines, " \t"), " ", max_splits=self.length, reverse=True)
            words = pc.list_element(fields, 0)
            too_many = pc.match_substring_regex(words, r" [-+]?\d*\.\d+(e[-+]?\d+)?$")
            too_few = pc.less(pc.list_value_length(fields), 1 + self.length)
            if (row := pc.index(pc.or_(too_many, too_few), True).as_py()) >= 0:
                raise UserError(
                    f"{self.locate(places[row])} does not have a word and {self.length} numbers. "
                    "Mend the line, or copy the file again if it was cut short."
                )
            cells = {0: words}
            if 1 in columns:
                numbers = vectors(self, CellBlock({1: pc.list_slice(fields, 1)}, places), 1, self.length, "float64")
                cells[1] = pa.FixedSizeListArray.from_arrays(numbers.ravel(), self.length).cast(self.stored_types[1])
            rows += len(lines)
            yield CellBlock(cells, places)
        if counted and rows != self.rows:
            raise UserError(
                f"{self.name} has {rows:,} words, but its first line says {self.rows:,}. "
                "Copy it again or, if it was cut on purpose, correct that line."
            )


class ArffTable(TextFileTable):
    """Weka's ARFF: a line for each attribute, and then rows of values, each perhaps with a weight such as {5}."""

    typed = False

    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        names, self.excluded = list[str](), dict[int, str]()
        with self.file.text() as text:
            for place, line in enumerate(map(str.strip, text), 1):
                if line.lower().startswith("@data") and names:
                    self.first_place = place + 1
                    break
                if line and not line.lower().startswith(("%", "@relation")):
                    if not (found := ATTRIBUTE.match(line)) or (kind := found[2].lower()) not in (*NUMERIC, *OTHERS):
                        raise UserError(
                            f"{self.locate(place)} is not a numeric, nominal, string or date @attribute. "
                            "Mend it, or save the rows as CSV."
                        )
                    self.excluded |= {len(names): OTHERS[kind]} if kind in OTHERS else {}
                    names.append(_unquoted(found[1]))
            else:
                raise damaged(self.name, "ARFF", "it has no @data")
            if any(INSTANCE_WEIGHT.search(line) for line in text if "{" in line and not line.startswith("%")):
                self.weight, names = len(names), [*names, "instance weight"]
        check_width(self.name, len(names))
        self.names, self.stored_types = distinct_names(names), [pa.string()] * len(names)

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        for places, lines in self.file.lines(skip=self.first_place - 1):
            data = [row for row, line in enumerate(lines) if not line.lstrip().startswith("%")]
            if rows := [self._values(places[row], lines[row].strip()) for row in data]:
                cells = list(zip(*rows, strict=True))
                yield CellBlock({column: pa.array(cells[column], pa.string()) for column in columns}, places[data])

    def _values(self, place: int, line: str) -> list[str]:
        if line.startswith("{"):
            raise UserError(f"{self.locate(place)} is sparse ARFF. Save it dense, with Weka's SparseToNonSparse.")
        weights = []
        if self.weight is not None:
            found = INSTANCE_WEIGHT.search(line)
            line, weights = (line[: found.start()], [found[1]]) if found else (line, ["1"])
        values, width = line.split(","), len(self.types) - len(weights)
        if len(values) != width or re.search("['\"%]", line):
            values = [value for value in VALUE.findall(line) if not value.startswith("%")]
        if len(values) != width:
            raise UserError(f"{self.locate(place)} has {len(values)} values for {width} attributes. Mend or remove it.")
        return ["" if value == "?" else _unquoted(value) for value in map(str.strip, values + weights)]


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')) or not re.fullmatch(QUOTED, value):
        return value
    return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[1]), value[1:-1])

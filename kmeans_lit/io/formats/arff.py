"""Weka's ARFF: a line for each attribute, and then rows of values between commas."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats.text_file import TextFileTable
from kmeans_lit.io.matrix import check_width
from kmeans_lit.tabular.table import CellBlock, distinct_names

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ATTRIBUTE = re.compile(rf"@attribute\s+({QUOTED}|[^\s{{]+)\s*(\{{|[a-z]+)", re.IGNORECASE)
VALUE = re.compile(rf" *({QUOTED}|[^,\t%]*) *(,\t*|\t+|%.*|$)")
NUMERIC = ("numeric", "real", "integer")
OTHERS = {"{": "nominal", "string": "text", "date": "dates or times"}
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class ArffTable(TextFileTable):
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
                raise UserError(f"{self.name} is truncated or is not ARFF: it has no @data. Copy or write it again.")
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
        values = line.split(",")
        if re.search("['\"%\t]", line):
            values = []
            for found in VALUE.finditer(line):
                values.append(found[1])
                if not found[2] or found[2].startswith("%"):
                    break
        if len(values) != len(self.types):
            raise UserError(
                f"{self.locate(place)} has {len(values)} values for {len(self.types)} attributes. Mend or remove it."
            )
        return ["" if value == "?" else _unquoted(value) for value in map(str.strip, values)]


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')) or not re.fullmatch(QUOTED, value):
        return value
    return re.sub(r"\\(.)", lambda found: ESCAPES.get(found[1], found[1]), value[1:-1])

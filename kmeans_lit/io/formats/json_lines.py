"""JSON Lines: an object, or a list of numbers, on each line.

A key may first appear, or change its type, on any line. So the file is parsed for its schema before its rows.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats.text import TextFileTable
from kmeans_lit.tabular.roles import check_width
from kmeans_lit.tabular.table import CellBlock, Table, common_type, with_types

EXACT_FLOATS = 2**53
# Arrow takes some strings for times, and would write them back in another way.
TIMES_AS_TEXT = {pa.timestamp(unit): pa.string() for unit in ("s", "ms", "us", "ns")}


class JsonTable(TextFileTable):
    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        kinds: dict[str, set[pa.DataType]] = defaultdict(set)
        self.rows = 0
        for places, lines in self.file.lines():
            for name, cells in self._parse(places, lines, None).items():
                kinds[name].add(with_types(cells.type, TIMES_AS_TEXT))
            check_width(self.name, len(kinds))
            self.rows += len(lines)
        self.take_schema(pa.schema({name: common_type(sorted(seen, key=str)) for name, seen in kinds.items()}))

    @classmethod
    def unite(cls, tables: Sequence[Table]) -> None:
        """Keys come in any order, and a shard may lack some."""
        kinds: dict[str, list[pa.DataType]] = defaultdict(list)
        for table in tables:
            for name, kind in zip(table.stored_names, table.stored_types, strict=True):
                kinds[name].append(kind)
        schema = pa.schema({name: common_type(seen) for name, seen in kinds.items()})
        for table in tables:
            table.take_schema(schema)

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        schema = pa.schema({self.stored_names[column]: self.stored_types[column] for column in columns})
        for places, lines in self.file.lines():
            yield CellBlock(dict(zip(columns, self._parse(places, lines, schema).values(), strict=True)), places)

    def _parse(self, places: np.ndarray, lines: list[str], schema: pa.Schema | None) -> dict[str, pa.Array]:
        """Arrow is fast. Python takes a key of mixed types and integers of any size, and names a bad line."""
        if all(line.startswith("{") for line in lines):
            with suppress(pa.ArrowException):
                text = "\n".join(lines).encode()
                others = "infer" if schema is None else "ignore"
                table = pyarrow.json.read_json(
                    pa.BufferReader(text),
                    pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                    pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
                )
                table.validate(full=True)
                if len(table) == len(lines) and (schema is not None or not any(map(_may_be_rounded, table.columns))):
                    return {name: table[name].combine_chunks() for name in table.column_names}
        records = list(map(self._record, places.tolist(), lines))
        names = dict.fromkeys(name for record in records for name in record) if schema is None else schema.names
        try:
            return {
                name: _column([record.get(name) for record in records], schema and schema.field(name).type)
                for name in names
            }
        except (pa.ArrowException, UnicodeError, OverflowError) as error:
            raise UserError(
                f"{self.locate(places[0])} or one after it has a value unlike the others ({str(error)[:120]}). "
                "Give each key values of one kind."
            ) from error

    def _record(self, place: int, line: str) -> dict[str, Any]:
        try:
            record, cause = json.loads(line), ""
        except (ValueError, RecursionError) as error:
            record, cause = None, f" ({getattr(error, 'msg', 'nested too deeply')})"
        if isinstance(record, list) and not any(isinstance(value, dict | list) for value in record):
            return {"vector": record}
        if not isinstance(record, dict):
            raise UserError(
                f"{self.locate(place)} is not one whole JSON object{cause}. Mend the line if the file was cut short. "
                "Save a JSON document with an object on each line, such as by to_json(orient='records', lines=True)."
            )
        return record


def _column(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    if kind not in (None, pa.string()):
        return pa.array(values, kind)
    if kind is None:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
        if all(value is None or (type(value) is int and 0 <= value < 2**64) for value in values):
            return pa.array(values, pa.uint64())
    texts = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    return pa.array(texts, pa.string())


def _may_be_rounded(cells: pa.ChunkedArray) -> bool:
    """Arrow takes an integer beyond int64, such as a hash, for a float."""
    return cells.type == pa.float64() and bool(pc.any(pc.greater(pc.abs(cells), float(EXACT_FLOATS))).as_py())

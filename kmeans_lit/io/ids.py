"""`data.ids`: an identifier per row from a file or an array of its own, as the column `id`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats.text import TextFile
from kmeans_lit.io.matrix import Matrix, in_blocks
from kmeans_lit.io.source import OwnColumns
from kmeans_lit.tabular.table import side_by_side

NAME = "id"
ROWS_PER_BLOCK = 1 << 16

Ids = Callable[[], Iterator[pa.Array]]


def array_ids(vector: Matrix) -> Ids:
    if vector.dtype.kind not in "iufSU":
        raise UserError(f"data.ids holds {vector.dtype.name} values. Give numbers or strings.")
    if vector.dtype.kind != "S":
        return partial(_array_blocks, vector, None)
    try:
        for _ in _array_blocks(vector, pa.string()):
            pass
    except pa.ArrowInvalid:  # such as hashes
        return partial(_array_blocks, vector, pa.binary(vector.dtype.itemsize))
    return partial(_array_blocks, vector, pa.string())


def text_ids(path: Path, encoding: str | None, rows: int) -> Ids:
    file, stamps, lines, filled = TextFile(path, encoding), FileStamps(path), 0, 0
    with stamps.reading(), file.text() as text:
        for lines, line in enumerate(text, 1):
            filled = filled if line == "\n" else lines
    if not filled <= rows <= lines:  # empty lines at the end are no ids
        raise UserError(f"data.ids: {path} has {filled:,} lines. Give one per row, with no header: {rows:,}.")
    return partial(_text_blocks, file, stamps, rows)


def with_ids(own: OwnColumns | None, ids: Ids) -> OwnColumns:
    if own is None:
        return OwnColumns([NAME], [NAME], True, partial(_read_with_ids, ids, None))
    if NAME in own.names:
        raise UserError(f"The input has a column '{NAME}' of its own. Rename it, or leave data.ids out.")
    return OwnColumns([NAME, *own.names], [NAME, *own.identifying], own.typed, partial(_read_with_ids, ids, own))


def _read_with_ids(ids: Ids, own: OwnColumns | None, names: list[str]) -> Iterator[pa.RecordBatch]:
    others = [name for name in names if name != NAME]
    if own is None or not others:
        yield from (pa.record_batch({NAME: block}) for block in ids())
    else:
        for batch, block in side_by_side([own.read(others), ids()]):
            yield batch.append_column(NAME, block).select(names)


def _array_blocks(vector: Matrix, kind: pa.DataType | None) -> Iterator[pa.Array]:
    for block in in_blocks(vector, ROWS_PER_BLOCK):
        values = np.ascontiguousarray(block[:, 0], block.dtype.newbyteorder("="))
        yield pa.array(values.tolist() if kind == pa.string() else values, kind)  # or Arrow keeps the padding


def _text_blocks(file: TextFile, stamps: FileStamps, rows: int) -> Iterator[pa.Array]:
    with stamps.reading(), file.text() as text:
        for start in range(0, rows, ROWS_PER_BLOCK):
            with stamps.reading():
                ids = [line.removesuffix("\n") for line in islice(text, min(ROWS_PER_BLOCK, rows - start))]
            yield pa.array(ids, pa.string())

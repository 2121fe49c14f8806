"""Arrow data: Feather files, the streams that Hugging Face saves, and data frames in memory."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import parsing
from kmeans_lit.tabular.roles import check_width
from kmeans_lit.tabular.table import CellBlock, Table, as_plain, distinct_names, is_embedding

BLOCK_BYTES = 8 << 20
ROWS_PER_BLOCK = 1 << 16


class ArrowTable(Table):
    may_be_in_place = True

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.name, self.path, self.unchanged = str(path), path.absolute(), FileStamps(path).reading
        with path.open("rb") as file:
            signature = file.read(6)
        self.is_stream = signature != b"ARROW1"
        if signature.startswith(b"FEA1"):
            raise UserError(f"{path} is Feather of version 1. Read it with pyarrow.feather and write it again.")
        with self._open([]) as (_, reader):
            self.take_schema(reader.schema)

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        vectors, row = [column for column in columns if is_embedding(self.types[column])], 0
        # Arrow copies the columns that it is asked to pick, which hides where they lie.
        with self._open([] if vectors else sorted(columns)) as (file, reader):
            for batch in reader if self.is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                batch = batch.select([self.stored_names[column] for column in columns])
                batch.validate(full=True)  # a damaged offset would crash the process
                size = max(1, min(ROWS_PER_BLOCK, len(batch) * BLOCK_BYTES // max(1, batch.get_total_buffer_size())))
                for start in range(0, len(batch), size):
                    cells = dict(zip(columns, (part := batch[start : start + size]).columns, strict=True))
                    raw = {column: place for column in vectors if (place := file.find(cells[column]))}
                    yield CellBlock(cells, np.arange(row, row := row + len(part)), raw=raw)

    @contextmanager
    def _open(self, fields: list[int]) -> Iterator[tuple["_Watched", Any]]:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        with self.path.open("rb") as stream, parsing(self.name, "an Arrow file"):
            file = _Watched(stream)
            yield file, (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(file, options=options)


class _Watched(io.RawIOBase):
    """A file that remembers its last read. Uncompressed arrays point into those bytes, which tells their offset."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.offset, self.last = file, 0, b""
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        self.offset, self.last = self.file.tell(), b""
        self.last = self.file.read(max(0, min(size, self.size - self.offset)))  # a damaged length may be vast
        return self.last

    def find(self, cells: pa.Array) -> tuple[int, np.dtype, int] | None:
        """Return the offset, type and count of the lists' numbers, if they lie in the file as they are."""
        if pa.types.is_struct(cells.type):
            return None
        values = as_plain(cells).flatten()
        is_real = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
        if cells.null_count or values.null_count or not len(values) or not is_real:
            return None
        numbers = values.to_numpy()
        inside = numbers.ctypes.data - pa.py_buffer(self.last).address
        return (self.offset + inside, numbers.dtype, len(numbers)) if 0 <= inside < len(self.last) else None


class FrameTable(Table):
    name = "The data frame"

    def __init__(self, frame: Any) -> None:
        self.length, width = frame.shape
        check_width(self.name, width)
        if hasattr(frame, "iloc"):
            names, self.columns = list(frame.columns), [_to_arrow(name, series) for name, series in frame.items()]
        else:
            table = pa.table(frame)
            names, self.columns = table.column_names, table.columns
            self.saved_index = (table.schema.pandas_metadata or {}).get("index_columns", [])
        self.names = None if names == list(range(width)) else distinct_names([str(name) for name in names])
        self.stored_types = [cells.type for cells in self.columns]

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        for start in range(0, self.length, ROWS_PER_BLOCK):
            stop = min(self.length, start + ROWS_PER_BLOCK)
            cells = {column: self.columns[column][start:stop].combine_chunks() for column in columns}
            yield CellBlock(cells, np.arange(start, stop))


def _to_arrow(name: object, series: Any) -> pa.ChunkedArray:
    if series.dtype.kind == "c" or hasattr(series, "sparse"):
        raise UserError(f"Column '{name}' holds {series.dtype} values. Convert it to dense real numbers, or drop it.")
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # numbers mixed with words, which are then judged as a file's are
        cells = pa.array(series.astype(str), mask=series.isna().to_numpy())
    return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])

"""A pandas frame, or any frame that exports Arrow data, as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import check_width
from kmeans_lit.tabular.table import CellBlock, Table, distinct_names

ROWS_PER_BLOCK = 1 << 16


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

"""A pandas frame as a table."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import check_width
from kmeans_lit.io.tables.table import CellBlock, Table, distinct_names, plain_type

ROWS_PER_BLOCK = 1 << 16


class FrameTable(Table):
    name = "The data frame"

    def __init__(self, frame: Any) -> None:
        self.length, width = frame.shape
        check_width(self.name, width)
        numbered = list(frame.columns) == list(range(width))
        self.names = None if numbered else distinct_names([str(name) for name in frame.columns])
        self.columns = [_to_arrow(name, series) for name, series in frame.items()]
        self.types = [cells.type for cells in self.columns]

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        for start in range(0, self.length, ROWS_PER_BLOCK):
            stop = min(self.length, start + ROWS_PER_BLOCK)
            yield CellBlock({column: self.columns[column][start:stop] for column in columns}, np.arange(start, stop))


def _to_arrow(name: object, series: Any) -> pa.Array:
    if series.dtype.kind == "c" or hasattr(series, "sparse"):
        raise UserError(f"Column '{name}' holds {series.dtype} values. Convert it to dense real numbers, or drop it.")
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # numbers mixed with words, which are then judged as a file's are
        cells = pa.array(series.astype(str), mask=series.isna().to_numpy())
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    return cells.cast(plain_type(cells.type))

"""Vectors that lie in their files as they are, which need no cache."""

from collections.abc import Sequence

import numpy as np

from kmeans_lit.io.matrix import FileMatrix, Matrix, StackedMatrix
from kmeans_lit.io.remote.urls import is_streamed
from kmeans_lit.io.tables.scan import Sink
from kmeans_lit.tabular.column_choice import ColumnChoice
from kmeans_lit.tabular.table import CellBlock, Table


class NotInPlace(Exception):
    pass


class PlaceSink(Sink):
    """Notes where each block's numbers lie."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables

    def start(self, choice: ColumnChoice, rows: int) -> None:
        if not choice.embedding or choice.weight is not None:  # weights are read with every batch
            raise NotInPlace
        self.column, self.pieces = choice.features[0], list[Matrix]()

    def write(self, shard: int, parts: dict[str, np.ndarray], cells: CellBlock) -> None:
        offset, dtype, count = cells.raw.get(self.column, (0, np.dtype(bool), 0))
        if count != parts["features"].size:
            raise NotInPlace
        self.pieces.append(FileMatrix(self.tables[shard].path, parts["features"].shape, dtype, offset))

    def matrices(self) -> dict[str, Matrix]:
        return {"features": StackedMatrix(self.pieces, is_streamed(self.tables[0].path))}

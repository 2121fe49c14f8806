"""Open data that is already in memory."""

from typing import Any

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.arrays import array_source, to_numpy, with_side_arrays
from kmeans_lit.io.binary import check_real
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.source import Source

NAME = "The input"


def open_memory(data: Any, config: DataConfig, *, expected: list[str] | None = None) -> Source:
    """Open an array, a tensor, a list of rows or a data frame. `expected` are a model's feature names."""
    if hasattr(data, "columns") and hasattr(data, "iloc"):
        from kmeans_lit.io.tables.frame import open_frame

        return with_side_arrays(open_frame(data, config, expected), config)
    array = to_numpy(NAME, data)
    if array.dtype == object:
        try:
            array = array.astype(float)
        except (ValueError, TypeError) as error:
            raise UserError(f"{NAME} must hold only real numbers: {error}.") from error
    check_real(NAME, array.dtype)
    return with_side_arrays(array_source(NAME, Source(ArrayMatrix(array)), config), config)

"""The sums of a large input's columns, in one trip through its rows."""

import numpy as np

from kmeans_lit.kernels.cpu.jit import borrowing


@borrowing
def add_column_sums(rows: np.ndarray, origin: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> None:
    """Add each of N x D values, less its column's `origin`, to the float64 `sums`, and its square to `squares`."""
    for row in range(len(rows)):
        for column in range(len(origin)):
            gap = rows[row, column] - origin[column]
            sums[column] += gap
            squares[column] += gap * gap

"""Every row's distance to every center: by a product, and by differences where a product would lose its digits."""

from typing import Any

import numpy as np

from kmeans_lit.core.batch import as_tensor
from kmeans_lit.core.evaluate.nearest import sparse_squares
from kmeans_lit.estimator.inputs import float_type
from kmeans_lit.estimator.labeller import TILE_CELLS, Labeller, batches, spans
from kmeans_lit.kernels.sparse import SparseRows

CANCELLED = 1e-5  # a squared distance below this share of the row's squared length has lost five of its digits
SAFE_SQUARE = 1e30
LEAST_TILE_ROWS = 256  # so that a product's work outweighs reading the centers


def all_distances(labeller: Labeller, rows: np.ndarray) -> np.ndarray:
    """Return N x K distances: Euclidean, or 1 - cos. They are float32 only if both the rows and the centers are."""
    if isinstance(rows, SparseRows):
        return _from_sparse(labeller, rows)
    centers, offset = labeller.exact.state.centers.numpy(), labeller.quick.scaler.offset.numpy()
    (k, width), moved = centers.shape, centers - offset
    # [x, |x|^2, 1] . [-2c, 1, |c|^2] is the squared distance from x to c.
    targets = np.column_stack([-2 * moved, np.ones(k), _squared_lengths(moved)]).T
    longest_center = targets[-1].max()
    distances = np.empty((len(rows), k), np.result_type(float_type(rows), labeller.centers.dtype))
    size = min(len(rows), max(LEAST_TILE_ROWS, TILE_CELLS // max(k, width)))
    all_probes, all_squares = np.ones((size, width + 2)), np.empty((size, k))
    for span in spans(len(rows), size):
        points = labeller.exact.points(as_tensor(rows[span])).numpy() if labeller.cosine else rows[span]
        probes, squares = all_probes[: len(points)], all_squares[: len(points)]
        probes[:, width] = _squared_lengths(np.subtract(points, offset, out=probes[:, :width]))
        np.matmul(probes, targets, out=squares)
        least, longest = squares.min(), probes[:, width].max()
        if least <= CANCELLED * longest:
            _by_differences(squares, np.flatnonzero(squares <= CANCELLED * probes[:, width, None]), points, centers)
            least = squares.min()
        if labeller.cosine:
            squares[~points.any(1)] = 2
            np.minimum(squares / 2, 2, out=distances[span])
        else:  # roots are three times quicker in float32, if the squares are within its range
            in_range = least > 1 / SAFE_SQUARE and max(longest, longest_center) < SAFE_SQUARE
            np.sqrt(squares, out=distances[span], dtype=distances.dtype if in_range else np.float64)
    return distances


def _from_sparse(labeller: Labeller, rows: Any) -> np.ndarray:
    k, exact = len(labeller.centers), labeller.exact
    distances = np.empty((len(rows), k), np.result_type(float_type(rows), labeller.centers.dtype))
    for batch in batches(rows, more_cells=2 * k):
        squares = sparse_squares(exact, exact.points(batch.rows)).numpy()
        places = batch.positions().numpy()
        distances[places] = np.minimum(squares / 2, 2) if labeller.cosine else np.sqrt(squares, out=squares)
    return distances


def _by_differences(squares: np.ndarray, cells: np.ndarray, points: np.ndarray, centers: np.ndarray) -> None:
    for some in spans(len(cells), TILE_CELLS // centers.shape[1]):
        row, center = np.divmod(cells[some], len(centers))
        squares[row, center] = _squared_lengths(points[row] - centers[center])


def _squared_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)

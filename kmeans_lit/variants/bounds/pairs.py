"""Distances between chosen pairs of a point and a center, by differences, on the CPU."""

import numpy as np

from kmeans_lit.kernels.cpu.jit import compiled

ROUNDING = 1e-6  # of a squared distance in float32


@compiled()
def squares_between(points: np.ndarray, rows: np.ndarray, centers: np.ndarray, options: np.ndarray) -> np.ndarray:
    """Return the squared distances from each of points[rows] to its M x C `options` among the centers."""
    squares = np.empty(options.shape)
    for at in range(len(rows)):
        for slot in range(options.shape[1]):
            squares[at, slot] = _square(points[rows[at]], centers[options[at, slot]])
    return squares


@compiled()
def move_cheap_rows(
    points: np.ndarray, rows: np.ndarray, centers: np.ndarray, labels: np.ndarray,
    firsts: np.ndarray, targets: np.ndarray, counts: np.ndarray, losses: np.ndarray,
) -> None:  # fmt: skip
    """Relabel the rows that can make a move within its loss, until its count is used up.

    Cluster j has the moves from firsts[j] to firsts[j + 1].
    """
    for row in rows:
        source = labels[row]
        staying = _square(points[row], centers[source])
        for move in range(firsts[source], firsts[source + 1]):
            if counts[move] and _square(points[row], centers[targets[move]]) * (1 - ROUNDING) - staying <= losses[move]:
                labels[row], counts[move] = targets[move], counts[move] - 1
                break


@compiled()
def _square(point: np.ndarray, center: np.ndarray) -> float:
    total = point.dtype.type(0)
    for d in range(len(point)):
        total += (point[d] - center[d]) * (point[d] - center[d])
    return np.float64(total)

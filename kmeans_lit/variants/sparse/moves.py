"""Hartigan's method on sparse rows: move a row wherever that lowers the inertia, given that both centers follow it.

Among texts a row's pull on its own center outweighs its likeness to any other, so Lloyd's algorithm soon sticks. The
centers are kept as sums, of which a move changes only the row's own columns. So a pass has no K x D work.
"""

from typing import Any

import numpy as np

from kmeans_lit.kernels.cpu.jit import compiled
from kmeans_lit.kernels.sparse import SparseRows
from kmeans_lit.kernels.sparse.assigner import arrays_of, multiply

LEAST_GAIN = 1e-11  # of a row's weighted squared length. Less may be rounding.
LEAST_LEFT = 1e-6  # of a row's weight: with less in the other rows of its cluster, it stays


def move_rows(
    rows: SparseRows, weights: np.ndarray, labels: np.ndarray, k: int, cosine: bool, enough: float, most_passes: int
) -> int:
    """Change `labels` until a pass gains no more than `enough`. Return the passes that it took."""
    sums = np.zeros((rows.shape[1], k))
    return _move_rows(arrays_of(rows), weights, labels, sums, cosine, enough, most_passes)


@compiled()
def _move_rows(
    csr: Any, weights: np.ndarray, labels: np.ndarray, sums: np.ndarray, cosine: bool, enough: float, most_passes: int
) -> int:
    k = sums.shape[1]
    masses, norms, products, costs = np.zeros(k), np.zeros(k), np.empty(k), np.empty(k)
    for row in range(len(labels)):
        _shift(csr, row, weights[row], labels[row], sums, masses, norms)
    for done in range(most_passes):
        gained = 0.0
        for row in range(len(labels)):
            own, weight = labels[row], weights[row]
            left = masses[own] - weight
            if left <= LEAST_LEFT * weight:
                continue
            length = multiply(csr, row, sums, products)
            # What the row would add to each cluster's error, per unit of its weight.
            if cosine:
                for j in range(k):
                    costs[j] = _turning_cost(norms[j], products[j], length, weight)
            else:
                for j in range(k):
                    costs[j] = _joining_cost(norms[j], products[j], length, weight, masses[j])
            product = products[own] - weight * length
            norm = norms[own] - weight * (products[own] + product)
            costs[own] = stay = (
                _turning_cost(norm, product, length, weight)
                if cosine
                else _joining_cost(norm, product, length, weight, left)
            )
            bar, best = stay - LEAST_GAIN * length, own
            for j in range(k):
                if costs[j] < bar:
                    bar, best = costs[j], j
            if best != own:
                _shift(csr, row, -weight, own, sums, masses, norms)
                _shift(csr, row, weight, best, sums, masses, norms)
                labels[row], gained = best, gained + weight * (stay - bar)
        if gained <= enough:
            return done + 1
    return most_passes


@compiled(forceinline=True)
def _joining_cost(norm: float, product: float, length: float, weight: float, mass: float) -> float:
    """For a cluster of this `mass`, whose sum has the squared length `norm` and this `product` with the row."""
    return (length * mass * mass - 2 * product * mass + norm) / (mass * (mass + weight) + 1e-300)


@compiled(forceinline=True)
def _turning_cost(norm: float, product: float, length: float, weight: float) -> float:
    """Likewise under cosine, where a cluster's error is twice its mass less twice the length of its sum."""
    growth = 2 * product + weight * length
    return 2 - 2 * growth / (np.sqrt(abs(norm + weight * growth)) + np.sqrt(abs(norm)))


@compiled()
def _shift(
    csr: Any, row: int, weight: float, cluster: int, sums: np.ndarray, masses: np.ndarray, norms: np.ndarray
) -> None:
    values, columns, starts = csr
    masses[cluster] += weight
    for at in range(starts[row], starts[row + 1]):
        before, step = sums[columns[at], cluster], weight * values[at]
        sums[columns[at], cluster] = before + step
        norms[cluster] += step * (2 * before + step)

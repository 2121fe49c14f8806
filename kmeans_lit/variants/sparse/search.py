"""The start of a fit on sparse rows: the core's search on the sample, but with descents by Hartigan's method.

That moves a row wherever it lowers the inertia, given that both centers follow it. Among texts a row's pull on its own
center outweighs its likeness to any other, so Lloyd's algorithm soon sticks. The centers are kept as sums, of which a
move changes only the row's own columns. So a pass has no K x D work.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.local_search import LocalSearch, Solution
from kmeans_lit.core.init.seeding import SEEDING_ROWS, SEEDINGS, two_level_seeds
from kmeans_lit.core.init.start import FREE_WORK, LEAST_TWO_LEVEL_K, Sample
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.state import Purpose
from kmeans_lit.core.totals import means
from kmeans_lit.kernels.base import ERROR
from kmeans_lit.kernels.cpu.jit import compiled
from kmeans_lit.kernels.sparse import SparseRows, least_step_rows, nonzeros_per_row
from kmeans_lit.kernels.sparse.assigner import SparseAssigner, arrays_of, multiply

MOST_PASSES = 50  # of one descent
CELL_WORK = 64  # multiply-adds that take as long as a descent spends on each of K x D values
TOL = 1e-4
LEAST_GAIN = 1e-11  # of a row's weighted squared length. Less may be rounding.
LEAST_LEFT = 1e-6  # of a row's weight: with less in the other rows of its cluster, it stays


def search_sparse(sample: Sample, params: Hyperparameters) -> tuple[Tensor, bool]:
    """Return the first centers, and whether mini-batches can add little to them."""
    world, (rows, width) = sample.world, sample.points.shape
    centers, complete = world.broadcast(_search(sample, params) if world.is_leader else (torch.empty(0), False))
    # They take over from a search that ran out of passes, unless the rows are too few to pay for their steps.
    few = rows < least_step_rows(params.k, width, nonzeros_per_row(sample.points))
    return centers.to(sample.points), rows >= sample.drawn_from and (complete or few)


def _search(sample: Sample, params: Hyperparameters) -> tuple[Tensor, bool]:
    """Return the best centers found, and whether the search came to its end."""
    points, weights, k, cosine = sample.points.cpu(), sample.weights.cpu(), params.k, params.distance == "cosine"
    assert isinstance(points, SparseRows)
    rng, some = np.random.default_rng([params.seed, Purpose.SEEDING]), max(2048, SEEDING_ROWS * k)
    if params.init == "k-means++" and LEAST_TWO_LEVEL_K <= k <= len(points):
        seeds = two_level_seeds(points, weights, k, SparseAssigner, cosine, rng)
    else:
        seeds = SEEDINGS[str(params.init)](points[:some], weights[:some], k, rng)
    passes = FREE_WORK // ((points.csr.nnz + 8 * len(points)) * (k + 32))
    search = _RowSearch(points, weights / weights.mean(), SparseAssigner, cosine, rng, passes, TOL)
    return search.breathe(seeds).centers, search.passes > 0


class _RowSearch(LocalSearch):
    def descend(self, centers: Tensor, tol: float) -> Solution:
        rows, weights, k, kernel = self.rows, self.weights, len(centers), SparseAssigner(centers)
        assert isinstance(rows, SparseRows)
        labels, squares, _ = kernel.assign(rows, tally=False)
        enough = tol * float(squares.double() @ weights)
        sums = np.zeros((rows.shape[1], k))
        passes = _move_rows(arrays_of(rows), weights.numpy(), labels.numpy(), sums, self.cosine, enough)
        self.passes -= passes + 3  # with those that label and total the rows
        self.passes -= CELL_WORK * rows.shape[1] // (rows.csr.nnz + 8 * len(rows))
        centers = means(kernel.totals_of(rows, labels, weights), centers, self.cosine)
        totals = SparseAssigner(centers).assign(rows, weights).totals
        return Solution(float(totals[:, ERROR].sum()), centers, totals)


@compiled()
def _move_rows(csr: Any, weights: np.ndarray, labels: np.ndarray, sums: np.ndarray, cosine: bool, enough: float) -> int:
    """Change `labels` until a pass gains no more than `enough`, and return the passes. `sums` are D x K zeros."""
    k = sums.shape[1]
    masses, norms, products, costs = np.zeros(k), np.zeros(k), np.empty(k), np.empty(k)
    for row in range(len(labels)):
        _shift(csr, row, weights[row], labels[row], sums, masses, norms)
    for done in range(MOST_PASSES):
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
            if cosine:
                stay = _turning_cost(norm, product, length, weight)
            else:
                stay = _joining_cost(norm, product, length, weight, left)
            costs[own] = stay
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
    return MOST_PASSES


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

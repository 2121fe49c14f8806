"""The start of a fit on sparse rows: the same search on the sample, but with descents that move single rows."""

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.local_search import LocalSearch, Solution
from kmeans_lit.core.init.seeding import SEEDING_ROWS, SEEDINGS, two_level_seeds
from kmeans_lit.core.init.start import FREE_WORK, LEAST_TWO_LEVEL_K, Sample
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.sizes import least_step_rows
from kmeans_lit.core.totals import means
from kmeans_lit.kernels.base import ERROR
from kmeans_lit.kernels.sparse import SparseRows, nonzeros_per_row
from kmeans_lit.kernels.sparse.assigner import SparseAssigner
from kmeans_lit.variants.sparse.moves import move_rows

MOST_PASSES = 50  # of one descent
CELL_WORK = 64  # multiply-adds that take as long as a descent spends on each of K x D values
TOL = 1e-4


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
    rng, some = np.random.default_rng([params.seed, 1]), max(2048, SEEDING_ROWS * k)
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
        self.passes -= 3 + move_rows(rows, weights.numpy(), labels.numpy(), k, self.cosine, enough, MOST_PASSES)
        self.passes -= CELL_WORK * rows.shape[1] // (rows.csr.nnz + 8 * len(rows))
        centers = means(kernel.totals_of(rows, labels, weights), centers, self.cosine)
        totals = SparseAssigner(centers).assign(rows, weights).totals
        return Solution(float(totals[:, ERROR].sum()), centers, totals)

"""From a sample to the state that training starts in, with effort in proportion to the job."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.balance import Balanced, BalancedSchedule
from kmeans_lit.core.column import Column, binned, solved_centers
from kmeans_lit.core.devices import send
from kmeans_lit.core.init.local_search import LocalSearch
from kmeans_lit.core.init.seeding import SEEDING_ROWS, SEEDINGS, two_level_seeds
from kmeans_lit.core.init.small_search import polished, search_small
from kmeans_lit.core.lloyd import Lloyd, Refit, Textbook
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.routing import GIVEN_MISSES, TOLERATED_MISSES, first_router, pays_to_route
from kmeans_lit.core.schedule import Schedule
from kmeans_lit.core.state import Balance, Purpose, TrainingState
from kmeans_lit.core.stats import DatasetStats
from kmeans_lit.core.step import PointBatch
from kmeans_lit.core.subspace import choose_subspace
from kmeans_lit.kernels.base import Assigner
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.parallel.distributed import World

SAMPLE_BYTES = 2**26
LEAST_TWO_LEVEL_K = 128  # one level takes K^2 work
MOST_RELOCATED = 0.25  # of the centers, at once.
TRUSTED_ROWS = 64  # per cluster. With fewer, a search only learns the sample by heart.
# Work is counted in multiply-adds, and ranking a center for a row costs about as much as eight.
RANKING_WORK = 8
FREE_WORK = 2**33  # a fraction of a second, which any job can spare
CALL_WORK = 2**22  # the least that a pass costs, however small the sample
FULL_SEARCH = 60  # passes over the sample that a search needs
MOST_RESTARTS = 4
SAMPLE_BINS = 16  # per cluster, for a sample of one column. They cost a fraction of a percent of inertia.
SMALL_K = 16  # with more, one swap per run mends too little, and breathing takes over
SMALL_WORK = CALL_WORK  # in a pass. Below this, runs in lockstep outdo a kernel.
MOVING_WORK = 128  # weighing a row's move to a center
MOST_POLISHED = 2**27  # work in a sweep of single-row moves, which holds N x K


class Sample(NamedTuple):
    """What the first centers are chosen from. Every process holds the same."""

    points: Tensor  # M x D, in random order
    weights: Tensor  # M, float64, above 0
    drawn_from: int  # rows in the input
    kernel: type[Assigner]
    world: World

    @classmethod
    def of(cls, batch: PointBatch, drawn_from: int, dtype: torch.dtype) -> "Sample":
        """Leave out the points that have no weight, as a zero row has none under cosine."""
        points, weights = batch.points.to(dtype), batch.weights
        assert weights is not None
        if not (weighted := weights > 0).any():  # any direction will do, until the passes find rows
            points, weights = torch.eye(1, points.shape[1]).to(points), torch.ones_like(weights[:1])
        elif not weighted.all():
            points, weights = points[weighted], weights[weighted]
        return cls(points, weights, drawn_from - int((~weighted).sum()), batch.kernel, batch.world)


def default_sample_size(k: int, width: int) -> int:
    return max(4 * k, min(max(2**16, 256 * k), SAMPLE_BYTES // (4 * width)))


def is_small(rows: int, width: int, k: int) -> bool:
    return k <= SMALL_K and rows * k * (width + RANKING_WORK) <= SMALL_WORK


def is_column(width: int, params: Hyperparameters) -> bool:
    """Tell whether the centers can be solved for."""
    plain = params.algorithm == "minibatch" and params.distance == "euclidean" and not params.bounded
    return width == 1 and plain and not params.balance and isinstance(params.init, str)


def settles_at_start(rows: int, width: int, params: Hyperparameters) -> bool:
    """Tell whether no mini-batch steps follow, as when the search will have all of a small input."""
    if params.balance:
        return False
    if params.books:
        return is_column(width // (params.parts or 1), params)
    whole = rows <= (params.sample_size or default_sample_size(params.k, width))
    return is_column(width, params) or (whole and isinstance(params.init, str) and is_small(rows, width, params.k))


def choose_centers(sample: Sample, params: Hyperparameters) -> tuple[Tensor, bool]:
    """Return seeds or, where it is affordable, what a local search makes of them. Tell which."""
    solvable = is_column(sample.points.shape[1], params) and not is_sparse(sample.points)
    find = _solve_column if solvable else _seed_and_search
    found = find(sample, params) if sample.world.is_leader else torch.empty(0)
    if sample.world.size > 1:
        found = sample.world.broadcast(found.cpu()).to(sample.points)
    return found, solvable or _search_passes(sample, params) > 0


def choose_method(
    centers: Tensor, searched: bool, given: bool, sample: PointBatch, stats: DatasetStats, params: Hyperparameters
) -> TrainingState:
    """Return the state that a fit begins in."""
    (k, width), textbook, relocates = centers.shape, params.algorithm == "lloyd", params.relocate
    if relocates == "auto":  # the textbook algorithm only makes up for the far rows that k-means++ did not see
        relocates = params.balance or (not given and not (textbook and params.init == "random"))
    state = TrainingState(centers, Lloyd(), params.distance == "cosine", params.seed, params.tol)
    state.max_relocations = 1 + int(MOST_RELOCATED * k) if relocates and k > 1 else 0
    misses, solved = TOLERATED_MISSES, not given and stats.nonzeros is None and is_column(len(stats.mean), params)
    if textbook:
        state.method = Textbook(width=len(stats.mean))
    elif params.balance:
        state.balance, state.shuffled = Balance(), True
        state.method = Balanced.starting(state, BalancedSchedule(k, len(sample.points), searched), stats.shuffled)
    elif given and not relocates:  # the noise of mini-batches would let clusters trade places
        state.method, misses = Refit(given=centers), GIVEN_MISSES
    elif searched and len(sample.points) >= stats.count:  # a search on all the rows leaves them nothing to do
        state.method = Lloyd()
    elif solved and stats.whole_pass:
        state.method, state.shuffled = Column(), stats.shuffled
    else:
        state.method = MiniBatch.starting(state, Schedule(k, len(sample.points), searched), stats.shuffled)
        state.shuffled = True
    exact = textbook or solved or params.routing == "off"
    if not exact and sample.kernel.follows_routes(k, width) and pays_to_route(k, width):
        state.router = first_router(centers, sample.share(), misses, state.rng(Purpose.ROUTING))
    if isinstance(state.method, MiniBatch) and params.routing == "auto":
        state.method.subspace = choose_subspace(centers, state.routes, sample.share())
    return state


def _search_passes(sample: Sample, params: Hyperparameters) -> int:
    """Return the passes over the sample that a search may take, or 0 where a whole one would be too dear."""
    (rows, width), k = sample.points.shape, params.k
    row_work = k * (width + RANKING_WORK)
    pass_work = 0 if pays_to_route(k, width) else sample.drawn_from * row_work  # what a search may cost too
    passes = max(FREE_WORK, pass_work) // (rows * row_work + CALL_WORK)
    trusted = rows >= min(sample.drawn_from, TRUSTED_ROWS * k)
    return passes if passes >= FULL_SEARCH and trusted and params.algorithm != "lloyd" else 0


def _solve_column(sample: Sample, params: Hyperparameters) -> Tensor:
    points, k = sample.points, params.k
    kept = torch.stack([points.T.double(), sample.weights[None]])
    if 2 * SAMPLE_BINS * k < len(points) < sample.drawn_from:  # it only gives a start
        kept = binned(kept, SAMPLE_BINS * k)
    return send(solved_centers(kept[0], kept[1], k)[0].to(points.dtype), points.device)


def _seed_and_search(sample: Sample, params: Hyperparameters) -> Tensor:
    points, weights, drawn_from, kernel, _ = sample
    k, rng = params.k, np.random.default_rng([params.seed, Purpose.SEEDING])
    # k-means++ costs about as much as ten passes over the rows it looks at.
    rows = max(SEEDING_ROWS * k, min(TRUSTED_ROWS * k + 2048, FREE_WORK // (k * (points.shape[1] + RANKING_WORK))))
    seeds = partial(SEEDINGS[str(params.init)], points[:rows], weights[:rows], k, rng)
    passes, cosine = _search_passes(sample, params), params.distance == "cosine"
    if not passes and params.init == "k-means++" and LEAST_TWO_LEVEL_K <= k <= len(points):
        # Relocation makes up for plainer seeds, if it has enough rows to judge by.
        mended = params.algorithm == "minibatch" and params.relocate is not False and drawn_from >= SEEDING_ROWS * k
        return two_level_seeds(points, weights, k, kernel, cosine, rng, most_trials=2 if mended else math.inf)
    if not passes:
        return seeds()
    if len(points) >= drawn_from and is_small(len(points), points.shape[1], k):
        found = search_small(points, weights, k, str(params.init), cosine, rng, passes)
        if found is not None:
            return found
    search = LocalSearch(points, weights, kernel, cosine, rng, passes, min(1e-3, max(1e-4, 0.1 / passes)))
    best = search.breathe(seeds())
    if len(points) < drawn_from:
        return best.centers
    for _ in range(MOST_RESTARTS):
        if search.passes > passes // 2:
            best = min(best, search.breathe(seeds()), key=lambda solution: solution.inertia)
    centers = search.descend(best.centers, 0).centers
    if len(points) * k * (points.shape[1] + MOVING_WORK) > MOST_POLISHED:
        return centers
    return polished(points, weights, centers, kernel(centers).assign(points, tally=False).labels, cosine)

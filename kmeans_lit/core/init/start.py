"""From a sample to the state that training starts in, with effort in proportion to the job."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.local_search import LocalSearch
from kmeans_lit.core.init.seeding import SEEDING_ROWS, SEEDINGS, two_level_seeds
from kmeans_lit.core.init.small_search import polished, search_small
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.routing import pays_to_route
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.window import first_window
from kmeans_lit.kernels.base import Assigner
from kmeans_lit.parallel.distributed import World

SAMPLE_BYTES = 2**26
# core/window.py explains the figures.
LEAST_TWO_LEVEL_K = 128  # one level is 0.1% better after one epoch at most, and quadratic in K
MOST_MOVED = 0.25  # of the centers, at once. 0.02: +1.4% after one epoch
TRUSTED_ROWS = 64  # per cluster. With fewer, a search only learns the sample by heart.
# Work is counted in multiply-adds, and ranking a center for a row costs about as much as eight.
RANKING_WORK = 8
FREE_WORK = 2**33  # a fraction of a second, which any job can spare. With no search: +0.4% to +1.0%
CALL_WORK = 2**22  # the least that a pass costs, however small the sample
FULL_SEARCH = 60  # passes over the sample that a search needs. 2: +0.04%
MOST_RESTARTS = 4  # 0: +0.2% on a small table
SMALL_K = 16  # with more, one swap per run mends too little, and breathing takes over
SMALL_WORK = CALL_WORK  # in a pass. Below this, runs in lockstep outdo a kernel.
MOVING_WORK = 128  # weighing a row's move to a center
MOST_POLISHED = 2**27  # work in a sweep of single-row moves, which holds N x K


class Sample(NamedTuple):
    points: Tensor  # M x D, in random order
    weights: Tensor  # M, float64, above 0
    drawn_from: int  # rows in the input


def default_sample_size(k: int, width: int) -> int:
    return max(4 * k, min(max(2**16, 256 * k), SAMPLE_BYTES // (4 * width)))


def is_small(rows: int, width: int, k: int) -> bool:
    return k <= SMALL_K and rows * k * (width + RANKING_WORK) <= SMALL_WORK


def settles_at_start(rows: int, width: int, params: Hyperparameters) -> bool:
    """Tell whether the search will have all of a small input, so that no mini-batch steps follow."""
    whole = rows <= (params.sample_size or default_sample_size(params.k, width))
    return whole and isinstance(params.init, str) and not params.books and is_small(rows, width, params.k)


def initial_state(
    sample: Sample, params: Hyperparameters, given: Tensor | None, kernel: type[Assigner], world: World
) -> TrainingState:
    """Every process holds the same sample, and gets the same state."""
    k, cosine, searched = params.k, params.distance == "cosine", given is None and _search_passes(sample, params) > 0
    if given is not None:
        centers = given
    elif params.init == "k-means++" and LEAST_TWO_LEVEL_K <= k <= len(sample.points) and not searched:
        centers = two_level_seeds(sample.points, sample.weights, k, kernel, cosine, params.seed, world)
    else:
        found = _seed_and_search(sample, params, kernel).cpu() if world.is_leader else torch.empty(0)
        centers = world.broadcast(found).to(sample.points)
    lloyd, whole = params.algorithm == "lloyd", len(sample.points) >= sample.drawn_from
    relocates = params.relocate
    if relocates == "auto":  # Lloyd's algorithm only makes up for the far rows that k-means++ did not see
        relocates = given is None and not (lloyd and params.init == "random")
    if lloyd:
        phase = Phase.LLOYD
    elif given is not None and not relocates:  # the noise of exploring would let clusters trade places
        phase = Phase.FINISH if whole else Phase.STREAM
    else:
        phase = Phase.FINISH if whole and searched else Phase.EXPLORE
    return TrainingState(
        centers,
        phase,
        cosine,
        params.seed,
        most_moves=relocates * (1 + int(MOST_MOVED * k)),
        window=first_window(k, sample.drawn_from),
        searched=searched,
        probes=2 * (not lloyd and params.routing == "auto" and pays_to_route(k, sample.points.shape[1])),
    )


def _search_passes(sample: Sample, params: Hyperparameters) -> int:
    """Return the passes over the sample that a search may take, or 0 where a whole one would be too dear."""
    (rows, width), k = sample.points.shape, params.k
    row_work = k * (width + RANKING_WORK)
    pass_work = 0 if pays_to_route(k, width) else sample.drawn_from * row_work  # what a search may cost too
    passes = max(FREE_WORK, pass_work) // (rows * row_work + CALL_WORK)
    trusted = rows >= min(sample.drawn_from, TRUSTED_ROWS * k)
    return passes if passes >= FULL_SEARCH and trusted and params.algorithm != "lloyd" else 0


def _seed_and_search(sample: Sample, params: Hyperparameters, kernel: type[Assigner]) -> Tensor:
    (points, weights, drawn_from), k, rng = sample, params.k, np.random.default_rng([params.seed, 1])
    # k-means++ costs about as much as ten passes over the rows it looks at.
    rows = max(SEEDING_ROWS * k, min(TRUSTED_ROWS * k + 2048, FREE_WORK // (k * (points.shape[1] + RANKING_WORK))))
    seeds = partial(SEEDINGS[str(params.init)], points[:rows], weights[:rows], k, rng)
    if not (passes := _search_passes(sample, params)):
        return seeds()
    cosine = params.distance == "cosine"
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

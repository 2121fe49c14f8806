"""From a sample to the state that training starts in, with effort in proportion to the job."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kmeans_lit.core.search import Search
from kmeans_lit.core.seeding import greedy_kmeans_plus_plus, random_rows
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.kernels.base import Assigner

SEEDINGS = {"k-means++": greedy_kmeans_plus_plus, "random": random_rows}
SAMPLE_BYTES = 2**26
SEEDING_ROWS = 12  # per cluster, where more would be dear
TRUSTED_ROWS = 64  # per cluster. With fewer, a search only learns the sample by heart.
REMEMBERED_ROWS = 32  # per cluster. With fewer, a center is mostly noise.
# Work is counted in multiply-adds, and ranking a center for a row costs about as much as eight.
RANKING_WORK = 8
FREE_WORK = 2**33  # a fraction of a second, which any job can spare
CALL_WORK = 2**22  # the least that a pass costs, however small the sample
FULL_SEARCH = 60  # passes over the sample that a search needs
MOST_RESTARTS = 4


class Sample(NamedTuple):
    points: Tensor  # M x D, float32, in random order
    weights: Tensor  # M, float64, above 0
    drawn_from: int  # rows in the input


def default_sample_size(k: int, width: int) -> int:
    return max(4 * k, min(max(2**16, 256 * k), SAMPLE_BYTES // (4 * width)))


def initial_state(
    sample: Sample, k: int, init: str | Tensor, lloyd: bool, cosine: bool, kernel: type[Assigner], seed: int
) -> TrainingState:
    """Seed the centers and, unless they are given or the algorithm is Lloyd's, improve them where that is cheap."""
    points, weights, drawn_from = sample
    rng = np.random.default_rng([seed, 1])
    row_work = k * (points.shape[1] + RANKING_WORK)
    # k-means++ costs about as much as ten passes over the rows it looks at.
    seeding_rows = max(SEEDING_ROWS * k, min(TRUSTED_ROWS * k + 2048, FREE_WORK // row_work))

    def seed_centers() -> Tensor:
        if isinstance(init, Tensor):
            return init
        return SEEDINGS[init](points[:seeding_rows], weights[:seeding_rows], k, rng)

    centers = seed_centers()
    if lloyd:
        return TrainingState(centers, Phase.LLOYD, cosine, seed)
    state = TrainingState(centers, Phase.EXPLORE, cosine, seed)
    state.window = min(1, max(state.window, REMEMBERED_ROWS * k / drawn_from))
    if isinstance(init, Tensor):
        return state
    whole = len(points) >= drawn_from
    passes = max(FREE_WORK, drawn_from * row_work) // (len(points) * row_work + CALL_WORK)
    if passes >= FULL_SEARCH and (whole or len(points) >= TRUSTED_ROWS * k):
        search = Search(points, weights, kernel, cosine, rng, passes, tol=min(1e-3, max(1e-4, 0.1 / passes)))
        best = search.breathe(centers)
        for _ in range(MOST_RESTARTS if whole else 0):
            if search.passes > passes // 2:
                best = min(best, search.breathe(seed_centers()), key=lambda solution: solution.inertia)
        state.centers, state.searched = best.centers, True
        if whole:
            state.centers, state.phase = search.descend(best.centers, 0).centers, Phase.FINISH
    state.update(kernel(state.centers, state.axes).assign(points, weights).totals)
    return state

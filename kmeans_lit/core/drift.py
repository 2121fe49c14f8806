"""Old batches may fade only while new ones are like them. A false alarm costs little: the fit just stops forgetting."""

import math

from torch import Tensor

from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.totals import joined, mean_and_variance
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT

ALARM = 16  # a squared z-score, which a steady stream passes in fewer than one of 10,000 batches
LAG = 0.1  # the share of a batch's error that may come from centers lagging behind its rows, beyond chance


def drifts(state: TrainingState, halves: Tensor, rows: float) -> bool:
    """Tell whether a batch of so many `rows`, with these totals, is unlike the rows before it."""
    new = joined(halves)
    old = new.new_zeros(new.shape) if state.recent is None else joined(state.recent)
    if not state.passes and not (old + new)[:, WEIGHT].all():  # the first rows had too little variety to seed from
        return True
    weight, old_weight, error = float(new[:, WEIGHT].sum()), float(old[:, WEIGHT].sum()), float(new[:, ERROR].sum())
    if not (weight and old_weight):
        return False
    fresh = old_weight / (old_weight + weight)  # the rest of a difference is the old rows' own noise

    # Over all rows: the mean and the spread.
    (mean, variance), (new_mean, new_variance) = (mean_and_variance(part, state.centers) for part in (old, new))
    shift = float((new_mean - mean).square().sum())
    if fresh * rows * max(shift * variance, (new_variance + shift - variance) ** 2 / 8) > ALARM * variance**2:
        return True

    # Inside the clusters, which may be far smaller: the rows pull the centers all one way, or each a long way.
    met = new[:, WEIGHT] > 0
    new, weights, old_weights = new[met], new[met, WEIGHT], old[met, WEIGHT]
    pulls = new[:, :-EXTRAS] - weights[:, None] * state.centers.to(new)[met]
    lag = float((pulls.square().sum(1) / weights).sum())
    by_chance = float(new[:, ERROR] @ (weight / rows * (1 / weights + 1 / old_weights)).clamp(max=1))
    return fresh * rows * float(pulls.sum(0).square().sum()) > ALARM * weight * error or lag > by_chance + LAG * error


def stop_fading(state: TrainingState) -> None:
    """Where the rows come again, whole passes are blind to their order. Otherwise all that were seen must count."""
    state.phase, state.last_inertia = Phase.STREAM if state.pass_weight == math.inf else Phase.FINISH, math.inf
    if state.recent is not None:
        state.recent *= (state.seen / state.recent[..., WEIGHT].sum()).nan_to_num()

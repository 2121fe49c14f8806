"""How fast old batches fade. A short window lets centers travel, and a long one takes the noise out.

A window is the share of a pass over which a batch's pull fades by a factor of e. Figures beside the constants of
core/ are changes in inertia and passes, from scripts/benchmarks/schedule.py.
"""

from torch import Tensor

from kmeans_lit.core.state import TrainingState

FIRST_ROWS = 16  # per cluster, in the first window. 4: +0.04%; 64: -0.04% in 19% more passes
SHORTEST = 0.005  # 0.25: +0.3% on heavy tails, where centers have far to go
WIDENING = 1.6  # per pass. 1.2: -0.01% in 60% more passes; 4: +0.1% on heavy tails
STEADY = 0.25  # where widening ends. After one epoch, 0.05: +1.8%; 1: +0.3%
LAST_WIDENING = 2  # 1: +0.7% after one epoch


def first_window(k: int, rows: int) -> float:
    return min(1, max(SHORTEST, FIRST_ROWS * k / max(1, rows)))


def widen(state: TrainingState, stalled: bool) -> bool:
    """Widen the window after a pass, and tell whether it was still short."""
    if short := state.window < STEADY:
        state.window = STEADY if stalled else min(STEADY, WIDENING * state.window)
    return short


def widen_for_last_pass(state: TrainingState) -> None:
    """No whole pass will follow to take the noise out."""
    state.window = min(1, max(STEADY, LAST_WIDENING * state.window))


def fade(state: TrainingState, weight: Tensor) -> Tensor:
    """Return the factor by which old totals fade beside a new `weight`. A stream's window is a share of its past."""
    span = (max(STEADY, state.window) * (state.seen + weight)).clamp(1e-300, state.window * state.pass_weight)
    return (-weight / span).exp()

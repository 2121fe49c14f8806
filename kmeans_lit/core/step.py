"""A step: total a batch by cluster in all processes, and let the centers follow."""

from operator import is_not

import torch
from torch import Tensor

from kmeans_lit.core.drift import drifts, stop_fading
from kmeans_lit.core.farthest import find_farthest, merge_farthest, no_farthest
from kmeans_lit.core.relocation import make_moves, plan_moves
from kmeans_lit.core.routing import CHECKED_ROWS, needs_regrouping, regroup, routes_of
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.totals import joined, means, residuals
from kmeans_lit.core.window import fade
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT, Assigner, Routes
from kmeans_lit.kernels.priced import PricedAssigner
from kmeans_lit.parallel.distributed import World

DRIFT_ROUNDS = 12  # of relocation in one step; each can double the centers that the new rows have
DRIFT_COST_RATIO = 1.5  # a summary overstates what losing a center costs. 1: up to 5% more inertia; 2.5: twice the time


class Stepper:
    """Steps a state. It holds only what can be made again: a buffer, the routes and an assigner."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._buffer: Tensor | None = None
        self._assigner: Assigner | None = None
        self._made_from: tuple[object, ...] = (None, None, None)
        self._labels = torch.empty(0)
        self._routes: Routes | None = None
        self._routed: tuple[Tensor | None, Tensor | None] = None, None  # the groups and anchors behind them

    def step(
        self, state: TrainingState, points: Tensor, weights: Tensor | None, kernel: type[Assigner], votes: Tensor
    ) -> Tensor:
        """Take in this process's share of a batch. `votes` ride in the all-reduce, and their sum is returned."""
        if needs_regrouping(state):
            regroup(state, points, weights, kernel, self.world)
        count = votes.new_full((), len(points))
        totals, farthest, votes, count = self.total(state, points, weights, kernel, votes, count)
        state.totals = totals.clone() if state.totals is None else state.totals.add_(totals)
        state.farthest = farthest if state.farthest is None else merge_farthest(state.farthest, farthest)
        state.steps += 1
        if state.phase == Phase.EXPLORE and not state.shuffled and drifts(state, totals, count):
            stop_fading(state)
        if state.phase == Phase.EXPLORE:
            follow(state, totals)
        elif state.phase == Phase.STREAM:
            past, state.seen = state.recent, state.seen + totals[..., WEIGHT].sum()
            follow_all(state, totals.clone() if past is None else past + totals)
            if state.most_moves and (not totals.is_cpu or totals[..., ERROR].sum().isfinite()):
                self.relocate(state, past, points, weights, kernel)
        return votes

    def try_on(self, state: TrainingState, points: Tensor, weights: Tensor, kernel: type[Assigner]) -> Tensor:
        """Return the totals of a sample that all processes hold. Lloyd's only gauge the precision, so few rows do."""
        share = self.world.share(min(len(points), CHECKED_ROWS) if state.phase == Phase.LLOYD else len(points))
        if state.probes:
            regroup(state, points[share], weights[share], kernel, self.world)
        return self.total(state, points[share], weights[share], kernel)[0]

    def total(
        self, state: TrainingState, points: Tensor, weights: Tensor | None, kernel: type[Assigner], *riders: Tensor
    ) -> list[Tensor]:
        """Return all processes' totals, which the next call overwrites, their farthest rows, and the `riders`' sums."""
        if self._routed[0] is not state.groups or self._routed[1] is not state.anchors:
            self._routes, self._routed = routes_of(state), (state.groups, state.anchors)
        wanted = kernel, state.measured, state.axes
        if self._assigner is None or any(map(is_not, wanted, self._made_from)):
            self._assigner, self._made_from = _assigner_for(state, kernel, self._routes), wanted
        if self._buffer is not None and self._buffer.shape[-1] != points.shape[1] + EXTRAS:  # narrowed otherwise
            self._buffer = None
        assignment = self._assigner.assign(points, weights, out=self._buffer)
        self._labels = assignment.labels
        totals = self._buffer = assignment.totals
        farthest = totals.new_zeros(
            self.world.size, *(no_farthest(totals) if state.farthest is None else state.farthest).shape
        )
        # Lloyd needs far rows only while some cluster has none. On a GPU, finding that out costs more than they do.
        met = totals[..., WEIGHT] if state.totals is None else totals[..., WEIGHT] + state.totals[..., WEIGHT]
        if state.axes is not None or state.most_moves or not (met.is_cpu and met.all()):
            find_farthest(points, weights, assignment, farthest[self.world.rank])
        totals, farthest, *sums = self.world.all_reduce(totals, farthest, *riders)
        return [totals, merge_farthest(farthest[0], farthest[1:].flatten(0, 1)), *sums]

    def residuals(self, points: Tensor) -> Tensor:
        """Return the last step's `points`, less the centers that it gave them to."""
        assert self._assigner is not None
        return residuals(points, self._assigner.centers, self._labels[len(self._labels) - len(points) :])

    def relocate(
        self, state: TrainingState, past: Tensor | None, points: Tensor, weights: Tensor | None, kernel: type[Assigner]
    ) -> None:
        """Fit the centers to this batch and to all before it, for which the means of the `past` halves stand in."""
        assert state.recent is not None
        past = state.recent[:0] if past is None else past
        stand_ins, masses = means(past, state.centers[: len(past), None], cosine=False), past[..., WEIGHT]
        share = self.world.share(masses.numel())
        weights = torch.cat([masses.flatten()[share], past.new_ones(len(points)) if weights is None else weights])
        points = torch.cat([stand_ins.flatten(0, 1)[share], points.to(state.centers)])
        for left in reversed(range(DRIFT_ROUNDS)):
            totals, farthest = self.total(state, points, weights, kernel)
            moves = plan_moves(state, totals, farthest, DRIFT_COST_RATIO)
            follow_all(state, totals.clone())
            if not (left and len(moves.moved)):
                break
            state.centers = make_moves(state, state.centers, moves)


def _assigner_for(state: TrainingState, kernel: type[Assigner], routes: Routes | None) -> Assigner:
    if state.prices is not None:
        return PricedAssigner(kernel, state.centers, state.prices)
    return kernel(state.measured, state.axes, routes)


def follow(state: TrainingState, totals: Tensor) -> None:
    """Move the centers to the means of recent totals, in which these are the newest part and the others fade."""
    weight, recent = totals[..., WEIGHT].sum(), state.recent
    follow_all(
        state, totals.clone() if recent is None else torch.addcmul(totals, recent, fade(state, weight), out=recent)
    )
    state.seen = state.seen + weight


def follow_all(state: TrainingState, halves: Tensor) -> None:
    state.recent, state.centers = halves, means(joined(halves), state.centers, state.cosine)
    state.turn_axes(halves)

"""The state of a fit, and how a step and the end of a pass change it. docs/algorithm.md tells the whole story."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.farthest import DISTANCE, find_farthest, merge_farthest, no_farthest, refill
from kmeans_lit.core.relocation import best_splits, plan_moves
from kmeans_lit.core.totals import means, squared_shifts
from kmeans_lit.distributed import World
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, Assigner, totals_device

EXTRA_COST, COOLING = 1.5, 0.85  # after pass n, moves may cost up to 1 + EXTRA_COST x COOLING^n times their gain
EXPLORING_TOL = 10  # times `tol`: the gain per pass below which exact passes take over


class Phase(StrEnum):
    EXPLORE = "explore"  # every batch moves the centers
    FINISH = "finish"  # exact passes
    LLOYD = "lloyd"  # exact passes and nothing else: the textbook algorithm


@dataclass
class TrainingState:
    """The same in every process after every step, so that any one of them can save it."""

    centers: Tensor  # K x D, float32
    phase: Phase
    cosine: bool
    seed: int
    window: float = 0.25  # the share of a pass over which a batch's pull on the centers fades by a factor of e
    searched: bool = False  # a search on the sample has already tried the bold moves
    axes: Tensor | None = None  # K x D: across which each cluster would be split
    recent: Tensor | None = None  # fading totals of the recent batches
    seen: Tensor | float = 0.0  # the weight of all that `recent` has taken in
    totals: Tensor | None = None  # of this pass so far
    farthest: Tensor | None = None  # likewise
    passes: int = 0
    steps: int = 0  # into this pass
    pass_weight: float = math.inf
    last_inertia: float = math.inf  # of the pass before, in this phase
    variance: float = 0.0  # of the rows, which makes `tol` free of their units under Lloyd
    stopped: str | None = None

    def __post_init__(self) -> None:
        self.phase = Phase(self.phase)
        if self.axes is None and self.phase != Phase.LLOYD:
            self.axes = self._random_axes(len(self.centers))

    def to(self, device: torch.device) -> "TrainingState":
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(totals_device(device) if value.dtype == torch.float64 else device))
        return self

    def drop_pass(self) -> None:
        self.totals, self.farthest, self.steps = None, None, 0

    def revive(self) -> None:
        """Move centers that have never had a row onto farthest, for a stream in which no pass ends to do it."""
        assert self.recent is not None and self.farthest is not None
        places = self.farthest[self.farthest[:, DISTANCE] > 0, :-EXTRAS]
        unused = (self.recent[..., WEIGHT].sum(1) == 0).nonzero()[: len(places), 0].tolist()
        self._place(unused, places[: len(unused)].float().to(self.centers.device))

    def step(
        self, points: Tensor, weights: Tensor | None, kernel: type[Assigner], world: World, flags: Tensor
    ) -> Tensor:
        """Take in this process's share of a batch. `flags` ride in the one all-reduce, and their sum is returned."""
        assignment = kernel(self.centers, self.axes).assign(points, weights)
        totals = assignment.totals
        if self.totals is None or self.farthest is None:
            self.totals, self.farthest = torch.zeros_like(totals), no_farthest(totals)
        farthest = totals.new_zeros(world.size, *self.farthest.shape)
        # Lloyd needs farthest only while some cluster has no row. On a GPU, finding that out costs more than they do.
        if (
            self.phase != Phase.LLOYD
            or not totals.is_cpu
            or not (self.totals[..., WEIGHT] + totals[..., WEIGHT]).sum(1).all()
        ):
            farthest[world.rank] = find_farthest(points, weights, assignment)
        totals, farthest, flags = world.all_reduce(totals, farthest, flags)
        self.totals = self.totals + totals
        self.farthest = merge_farthest(self.farthest, farthest.flatten(0, 1))
        self.steps += 1
        if self.phase == Phase.EXPLORE:
            self.update(totals)
        return flags

    def is_finite(self) -> bool:
        return self.totals is None or bool(self.totals[..., ERROR].sum().isfinite())

    def update(self, totals: Tensor) -> None:
        """Move the centers to the means of a recent in which `totals` are the newest part."""
        weight = totals[..., WEIGHT].sum()
        self.seen = self.seen + weight
        span = self.window * self.seen.clamp(min=1e-300, max=self.pass_weight)
        self.recent = totals.clone() if self.recent is None else totals.addcmul(self.recent, (-weight / span).exp())
        if self.phase == Phase.EXPLORE:
            self.centers = means(self.recent.sum(1), self.centers, self.cosine)
        self._turn_axes(self.recent)

    def end_pass(self, tol: float, passes_left: float) -> float:
        """Update from the whole pass, mend what it shows to be wrong, and decide whether to go on.

        Returns the inertia that the pass met on its way.
        """
        halves, farthest = self.totals, self.farthest
        assert halves is not None and farthest is not None
        self.drop_pass()
        self.pass_weight, inertia = float(halves[..., WEIGHT].sum()), float(halves[..., ERROR].sum())
        empty = (halves[..., WEIGHT].sum(1) == 0).nonzero()[:, 0].tolist()
        if self.phase == Phase.LLOYD:
            self._end_lloyd_pass(halves[:, 0], farthest, empty, tol)
        else:
            self._end_minibatch_pass(halves, farthest, empty, inertia, tol, passes_left)
        self.passes += 1
        return inertia

    def _end_lloyd_pass(self, totals: Tensor, farthest: Tensor, empty: list[int], tol: float) -> None:
        before = self.centers
        if not self.passes:
            self.variance = _variance(totals, before)
        refill(totals, empty, farthest, self.cosine)
        self.centers = means(totals, before, self.cosine)
        shift = float(squared_shifts(before, self.centers, totals).sum())
        # The same assignments give the same sums, so centers that stand still tell what N labels would.
        if not empty and shift <= tol * self.variance:
            self.stopped = "centers moved less than tol" if shift else "assignments unchanged"

    def _end_minibatch_pass(
        self, halves: Tensor, farthest: Tensor, empty: list[int], inertia: float, tol: float, passes_left: float
    ) -> None:
        totals, before, explored = halves.sum(1), self.centers, self.phase == Phase.EXPLORE
        progress, self.last_inertia = self.last_inertia - inertia, inertia
        # Bold moves take a few passes to pay off.
        temperature = (explored and not self.searched) * COOLING**self.passes * min(1, max(0, passes_left - 2) / 4)
        pairs, gains = best_splits(before, halves, farthest, self.cosine)
        given_up, split = plan_moves(before, gains, totals[:, UTILITY], 1 + EXTRA_COST * temperature)
        saved = float(gains[split].sum() - totals[given_up, UTILITY].sum())

        stalled = progress <= max(EXPLORING_TOL * tol, 1e-4) * inertia and not (split and temperature > 0.2)
        if explored and self.passes and (stalled or passes_left <= 1):
            self.phase, self.last_inertia = Phase.FINISH, math.inf
        if self.phase == Phase.FINISH:
            self.centers, self.recent = means(totals, before, self.cosine), halves
            self._turn_axes(halves)
            # Reassigning the rows gains about as much again as moving the centers did.
            gain = 2 * float(totals[:, WEIGHT] @ squared_shifts(before, self.centers, totals)) + abs(saved)
            if not empty and (gain <= tol * inertia or (progress <= 0 and not explored)):
                self.stopped = "a pass gains less than tol" if gain else "assignments unchanged"
                return

        filled = refill(totals, sorted(set(empty) - set(given_up)), farthest, self.cosine)
        places = [pairs[split, 0], pairs[split, 1], means(totals[filled], before[filled], self.cosine)]
        self._place(given_up + split + filled, torch.cat(places))

    def _place(self, moved: list[int], places: Tensor) -> None:
        """Put centers in new places, where they start with no recent."""
        assert self.axes is not None and self.recent is not None
        self.centers = self.centers.clone()
        self.centers[moved], self.axes[moved], self.recent[moved] = places, self._random_axes(len(moved)), 0

    def _turn_axes(self, halves: Tensor) -> None:
        """Point each axis from one half's mean to the other's: a step of 2-means inside every cluster."""
        assert self.axes is not None
        weights = halves[..., WEIGHT, None]
        half_means = halves[..., :-EXTRAS] / weights
        axes = (half_means[:, 1] - half_means[:, 0]).float().to(self.axes.device)
        self.axes = torch.where((weights > 1e-290).all(1).to(axes.device), axes, self.axes)

    def _random_axes(self, count: int) -> Tensor:
        rng = np.random.default_rng([self.seed, 2, self.passes])
        return torch.from_numpy(rng.standard_normal((count, self.centers.shape[1]), np.float32)).to(self.centers.device)


def _variance(totals: Tensor, centers: Tensor) -> float:
    """Return the rows' variance, averaged over the columns, from totals that were measured against `centers`."""
    weights, sums = totals[:, WEIGHT, None], totals[:, :-EXTRAS]
    centers = centers.to(totals.device).double()
    offsets = centers - sums.sum(0) / weights.sum()
    # |row - mean|^2 = |row - center|^2 + 2 (row - center) . offset + |offset|^2
    spread = totals[:, ERROR].sum() + ((2 * (sums - weights * centers) + weights * offsets) * offsets).sum()
    return float(spread / weights.sum() / centers.shape[1])

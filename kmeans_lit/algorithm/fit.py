"""The state of a fit, and how a step and the end of a pass change it. docs/algorithm.md tells the whole story."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.algorithm.relocation import best_splits, plan_moves
from kmeans_lit.algorithm.strays import DISTANCE, farthest_of, find_strays, no_strays, refill
from kmeans_lit.algorithm.totals import means, squared_shifts
from kmeans_lit.distributed import World
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, Assigner, totals_device

BOLDNESS, COOLING = 1.5, 0.85  # after pass n, moves may cost up to 1 + BOLDNESS x COOLING^n times their gain
EXPLORING_TOL = 10  # times `tol`: the gain per pass below which exact passes take over


class Phase(StrEnum):
    EXPLORE = "explore"  # every batch moves the centers
    FINISH = "finish"  # exact passes
    LLOYD = "lloyd"  # exact passes and nothing else: the textbook algorithm


@dataclass
class Fit:
    """The same in every process after every step, so that any one of them can save it."""

    centers: Tensor  # K x D, float32
    phase: Phase
    cosine: bool
    seed: int
    recall: float = 0.25  # the share of a pass over which a batch's pull on the centers fades by a factor of e
    searched: bool = False  # a search on the sample has already tried the bold moves
    axes: Tensor | None = None  # K x D: across which each cluster would be split
    memory: Tensor | None = None  # fading totals of the recent batches
    seen: Tensor | float = 0.0  # the weight of all that `memory` has taken in
    totals: Tensor | None = None  # of this pass so far
    strays: Tensor | None = None  # likewise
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

    def state(self) -> dict[str, Any]:
        fields = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in vars(self).items()}
        return fields | {"phase": self.phase.value}

    def to(self, device: torch.device) -> "Fit":
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value.to(totals_device(device) if value.dtype == torch.float64 else device))
        return self

    def reopen(self) -> None:
        """Get ready for other data, keeping the centers and what they remember."""
        self.drop_pass()
        self.passes, self.last_inertia, self.stopped = 0, math.inf, None
        self.phase = Phase.LLOYD if self.phase == Phase.LLOYD else Phase.EXPLORE

    def drop_pass(self) -> None:
        self.totals, self.strays, self.steps = None, None, 0

    def revive(self) -> None:
        """Move centers that have never had a row onto strays, for a stream in which no pass ends to do it."""
        assert self.memory is not None and self.strays is not None
        places = self.strays[self.strays[:, DISTANCE] > 0, :-EXTRAS]
        unused = (self.memory[..., WEIGHT].sum(1) == 0).nonzero()[: len(places), 0].tolist()
        self._place(unused, places[: len(unused)].float().to(self.centers.device))

    def step(
        self, points: Tensor, weights: Tensor | None, kernel: type[Assigner], world: World, flags: Tensor
    ) -> Tensor:
        """Take in this process's share of a batch. `flags` ride in the one all-reduce, and their sum is returned."""
        assignment = kernel(self.centers, self.axes).assign(points, weights)
        totals = assignment.totals
        if self.totals is None or self.strays is None:
            self.totals, self.strays = torch.zeros_like(totals), no_strays(totals)
        strays = totals.new_zeros(world.size, *self.strays.shape)
        # Lloyd needs strays only while some cluster has no row. On a GPU, finding that out costs more than they do.
        if (
            self.phase != Phase.LLOYD
            or not totals.is_cpu
            or not (self.totals[..., WEIGHT] + totals[..., WEIGHT]).sum(1).all()
        ):
            strays[world.rank] = find_strays(points, weights, assignment)
        totals, strays, flags = world.all_reduce(totals, strays, flags)
        self.totals = self.totals + totals
        self.strays = farthest_of(self.strays, strays.flatten(0, 1))
        self.steps += 1
        if self.phase == Phase.EXPLORE:
            self.remember(totals)
        return flags

    def is_finite(self) -> bool:
        return self.totals is None or bool(self.totals[..., ERROR].sum().isfinite())

    def remember(self, totals: Tensor) -> None:
        """Move the centers to the means of a memory in which `totals` are the newest part."""
        weight = totals[..., WEIGHT].sum()
        self.seen = self.seen + weight
        span = self.recall * self.seen.clamp(min=1e-300, max=self.pass_weight)
        self.memory = totals.clone() if self.memory is None else totals.addcmul(self.memory, (-weight / span).exp())
        if self.phase == Phase.EXPLORE:
            self.centers = means(self.memory.sum(1), self.centers, self.cosine)
        self._turn_axes(self.memory)

    def end_pass(self, tol: float, passes_left: float) -> float:
        """Update from the whole pass, mend what it shows to be wrong, and decide whether to go on.

        Returns the inertia that the pass met on its way.
        """
        halves, strays = self.totals, self.strays
        assert halves is not None and strays is not None
        self.drop_pass()
        self.pass_weight, inertia = float(halves[..., WEIGHT].sum()), float(halves[..., ERROR].sum())
        empty = (halves[..., WEIGHT].sum(1) == 0).nonzero()[:, 0].tolist()
        if self.phase == Phase.LLOYD:
            self._end_lloyd_pass(halves[:, 0], strays, empty, tol)
        else:
            self._end_minibatch_pass(halves, strays, empty, inertia, tol, passes_left)
        self.passes += 1
        return inertia

    def _end_lloyd_pass(self, totals: Tensor, strays: Tensor, empty: list[int], tol: float) -> None:
        before = self.centers
        if not self.passes:
            self.variance = _variance(totals, before)
        refill(totals, empty, strays, self.cosine)
        self.centers = means(totals, before, self.cosine)
        shift = float(squared_shifts(before, self.centers, totals).sum())
        # The same assignments give the same sums, so centers that stand still tell what N labels would.
        if not empty and shift <= tol * self.variance:
            self.stopped = "centers moved less than tol" if shift else "assignments unchanged"

    def _end_minibatch_pass(
        self, halves: Tensor, strays: Tensor, empty: list[int], inertia: float, tol: float, passes_left: float
    ) -> None:
        totals, before, explored = halves.sum(1), self.centers, self.phase == Phase.EXPLORE
        progress, self.last_inertia = self.last_inertia - inertia, inertia
        # Bold moves take a few passes to pay off.
        daring = (explored and not self.searched) * COOLING**self.passes * min(1, max(0, passes_left - 2) / 4)
        pairs, gains = best_splits(before, halves, strays, self.cosine)
        given_up, split = plan_moves(before, gains, totals[:, UTILITY], 1 + BOLDNESS * daring)
        saved = float(gains[split].sum() - totals[given_up, UTILITY].sum())

        stalled = progress <= max(EXPLORING_TOL * tol, 1e-4) * inertia and not (split and daring > 0.2)
        if explored and self.passes and (stalled or passes_left <= 1):
            self.phase, self.last_inertia = Phase.FINISH, math.inf
        if self.phase == Phase.FINISH:
            self.centers, self.memory = means(totals, before, self.cosine), halves
            self._turn_axes(halves)
            # Reassigning the rows gains about as much again as moving the centers did.
            gain = 2 * float(totals[:, WEIGHT] @ squared_shifts(before, self.centers, totals)) + abs(saved)
            if not empty and (gain <= tol * inertia or (progress <= 0 and not explored)):
                self.stopped = "a pass gains less than tol" if gain else "assignments unchanged"
                return

        filled = refill(totals, sorted(set(empty) - set(given_up)), strays, self.cosine)
        places = [pairs[split, 0], pairs[split, 1], means(totals[filled], before[filled], self.cosine)]
        self._place(given_up + split + filled, torch.cat(places))

    def _place(self, moved: list[int], places: Tensor) -> None:
        """Put centers in new places, where they start with no memory."""
        assert self.axes is not None and self.memory is not None
        self.centers = self.centers.clone()
        self.centers[moved], self.axes[moved], self.memory[moved] = places, self._random_axes(len(moved)), 0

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

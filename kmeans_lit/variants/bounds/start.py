"""Centers that suit the bounds, found on the sample."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.balance import LEAST_STEPS, Balanced, BalancedSchedule
from kmeans_lit.core.init.seeding import random_rows
from kmeans_lit.core.routing import places_in_clusters
from kmeans_lit.core.schedule import STEPS_PER_WINDOW, Budget, window_rows
from kmeans_lit.core.state import Balance, Purpose, TrainingState
from kmeans_lit.core.step import PointBatch
from kmeans_lit.core.totals import means
from kmeans_lit.kernels.base import EXTRAS, WEIGHT
from kmeans_lit.kernels.sparse import row_keys
from kmeans_lit.variants.bounds.flow import Bounds, Flow, cheapest_flow

FIRM = Balance(weight=100, price_step=0.5, fading=0)  # firmer than `model.balance`, since here labels obey prices
PASSES, LEAST_BATCH = 12, 512  # of the mini-batch steps
MILD = 0.1  # with a larger share of the rows out of bounds, a flow takes long to drag the centers to them
# Work is counted in the sample's rows, so that a seed fixes the result. A small sample gets more starts and flows.
FREE_ROWS = 2**16
MOST_STARTS, TRIAL_FLOWS, LEAST_FLOWS = 6, 2, 6


class Placement(NamedTuple):
    inertia: float  # within the bounds, or infinite until a flow has told it
    centers: Tensor
    prices: np.ndarray
    labels: np.ndarray  # of the sample


class SampleSearch:
    """Moves the centers of a `state` until they suit the `bounds` on a `sample`, which one process has whole."""

    def __init__(self, state: TrainingState, sample: PointBatch, bounds: Bounds) -> None:
        assert sample.weights is not None
        self.state, self.sample, self.bounds, self.rng = state, sample, bounds, state.rng(Purpose.VARIANT)
        self.points, self.weights = sample.points.cpu(), sample.weights.cpu().numpy()
        self.effort = FREE_ROWS // len(self.points)

    def best(self) -> Placement:
        """Try each start with a few flows, and descend from the best."""
        centers, flows = self.state.centers, max(LEAST_FLOWS, 3 * self.effort)
        if not self.state.max_relocations:
            return self._descend(self._start_at(centers), max(LEAST_FLOWS, 8 * self.effort))
        # Under cosine a zero row has no weight, and can be no center.
        if self.weights.all() and (dealt := self._on_copies(len(centers))) is not None:
            return self._descend(dealt, flows) if dealt.inertia else dealt
        if len(starts := list(self._starts(centers))) > 1:
            starts = [self._descend(start, TRIAL_FLOWS) for start in starts]
        return self._descend(min(starts, key=lambda start: start.inertia), flows)

    def priced(self) -> Placement:
        """Find the prices for the centers as they are."""
        return self._descend(self._start_at(self.state.centers), LEAST_FLOWS, move=False)

    def _on_copies(self, k: int) -> Placement | None:
        """If there are at most K distinct rows, share the centers among them, and deal each row's copies to its own.

        Nearest centers cannot split copies, and flows would take many rounds to drag enough centers to them.
        """
        numbers, kinds = dict[bytes, int](), np.empty(len(self.points), np.int64)
        for row, key in enumerate(row_keys(self.points, range(len(kinds)))):
            kinds[row] = numbers.setdefault(key, len(numbers))
            if len(numbers) > k:
                return None
        copies, places = np.bincount(kinds)[kinds], places_in_clusters(kinds)
        # Each row that can fill a cluster gets a center. Each further one goes where there are most copies per center.
        crowding = np.where((places == 0) & (copies >= self.bounds.least), np.inf, copies / places.clip(1))
        chosen = np.argsort(-crowding, kind="stable")[:k]
        chosen = chosen[kinds[chosen].argsort(kind="stable")]
        centers = self.sample.points[torch.from_numpy(chosen)]
        shares = np.bincount(kinds[chosen], minlength=len(numbers))
        labels = (shares.cumsum() - shares)[kinds] + places % shares[kinds].clip(1)
        if not shares.all():
            labels = np.where(shares[kinds], labels, self._start_at(centers).labels)
        sizes = np.bincount(labels, minlength=k)
        perfect = shares.all() and self.bounds.least <= sizes.min() and sizes.max() <= self.bounds.most
        return Placement(0.0 if perfect else math.inf, centers, np.zeros(k), labels)

    def _starts(self, centers: Tensor) -> Iterator[Placement]:
        unbounded, points = self._start_at(centers), self.sample.points
        sizes = np.bincount(unbounded.labels, minlength=len(centers))
        if abs(sizes - sizes.clip(*self.bounds)).sum() <= MILD * len(points):
            yield unbounded
        yield self._start_at(self._after_steps(centers))
        for _ in range(1, min(self.effort, MOST_STARTS)):  # rows drawn evenly lie where the centers are needed
            drawn = random_rows(points, points.new_ones(len(points), dtype=torch.float64), len(centers), self.rng)
            yield self._start_at(self._after_steps(drawn))

    def _start_at(self, centers: Tensor) -> Placement:
        labels = self.sample.kernel(centers).assign(self.sample.points, tally=False).labels
        return Placement(math.inf, centers, np.zeros(len(centers)), labels.cpu().numpy())

    def _after_steps(self, centers: Tensor) -> Tensor:
        """Take the steps of `model.balance`, which near the bounds sooner than flows do. Sizes ignore the weights."""
        rows, k = len(self.points), len(centers)
        balance = replace(FIRM, least=self.bounds.least * k / rows, most=self.bounds.most * k / rows)
        state = replace(self.state, centers=centers.clone(), balance=balance, tol=0)  # so the plan outlasts the steps
        method = state.method = Balanced.starting(state, BalancedSchedule(k, rows, searched=False), shuffled=True)
        parts = self.sample.points.split(max(LEAST_BATCH, int(window_rows(rows, k) / STEPS_PER_WINDOW)))
        steps = max(LEAST_STEPS, PASSES * len(parts))
        for step in range(steps):
            batch, state.steps = replace(self.sample, points=parts[step % len(parts)], weights=None), step + 1
            method.update(state, batch, method.measure(state, batch), Budget(len(parts), steps_left=steps - step - 1))
        return state.centers

    def _descend(self, start: Placement, flows: int, move: bool = True) -> Placement:
        """Run Lloyd's algorithm, with a flow in place of the nearest centers. Each starts from the one before."""
        (last, centers, prices, labels), count = start, len(self.points)
        for _ in range(flows):
            flow = cheapest_flow(self.points, np.ones(count, np.int64), centers, prices, [labels], self.bounds)
            prices, labels, weights = flow.prices, flow.labels(count), self.weights[flow.rows]
            inertia = float(weights @ flow.squares)
            if move:
                centers = means(self._totals(flow, weights), centers, self.state.cosine)
            if last - inertia <= max(self.state.tol, 1e-6) * inertia:
                break
            last = inertia
        return Placement(inertia, centers, prices, labels)

    def _totals(self, flow: Flow, weights: np.ndarray) -> Tensor:
        """Return the clusters' sums and weights, in a unit that keeps them within the range of float32."""
        points = self.points.numpy()
        members = flow.matrix((weights / (weights.max() or 1)).astype(points.dtype), len(points))
        totals = np.zeros((len(flow.prices), points.shape[1] + EXTRAS))
        totals[:, :-EXTRAS], totals[:, WEIGHT] = members @ points, members.sum(1)
        return torch.from_numpy(totals)

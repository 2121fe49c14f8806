"""Centers that suit the bounds, found on the sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.local_search import LocalSearch, Solution
from kmeans_lit.core.init.seeding import random_rows
from kmeans_lit.core.routing import places_in_clusters
from kmeans_lit.core.totals import means
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, Assignment
from kmeans_lit.kernels.sparse import row_keys
from kmeans_lit.variants.bounds.flow import Bounds, cheapest_flow

# Work is counted in rows that go through a flow, so that a seed fixes the result.
FREE_ROWS = 2**20
LEAST_ROUNDS = 6  # after which a round gains about 0.1%
RESIZING_ROUNDS = 12
LOPSIDED = 2.5  # a cluster this many times the size of another is better off with both centers
MILD = 0.1  # with a larger share of the rows out of bounds, a flow takes long to drag the centers to them
RESTARTS = 9


class Balanced(NamedTuple):
    inertia: float
    centers: Tensor
    prices: np.ndarray
    labels: np.ndarray


@dataclass
class FlowKernel:
    """Takes a kernel's place in Lloyd's algorithm on the sample. Each flow starts from the one before."""

    points: Tensor  # on the host
    bounds: Bounds
    centers: Tensor
    labels: np.ndarray
    prices: np.ndarray

    def __call__(self, centers: Tensor) -> Any:
        self.centers = centers
        return self

    def assign(self, rows: Tensor, weights: Tensor) -> Assignment:
        """The `rows` are the points, wherever the search keeps them. The totals have no utility."""
        count, points, k = len(rows), self.points.numpy(), len(self.centers)
        flow = cheapest_flow(
            self.points, np.ones(count, np.int64), self.centers, self.prices, [self.labels], self.bounds
        )
        self.labels, self.prices = flow.labels(count), flow.prices
        shares = weights.cpu().numpy()[flow.rows]
        unit = shares.max() or 1  # which keeps the sums within the range of float32
        members = flow.matrix((shares / unit).astype(points.dtype), count)
        totals = np.zeros((k, points.shape[1] + EXTRAS))
        totals[:, :-EXTRAS], totals[:, WEIGHT] = members @ points, members.sum(1)
        totals[:, ERROR] = np.bincount(flow.clusters, shares / unit * flow.squares, k)
        squares = np.bincount(flow.rows, flow.squares, count)
        return Assignment(*(torch.from_numpy(part).to(rows.device) for part in (self.labels, squares, unit * totals)))


@dataclass
class Balancer:
    search: LocalSearch  # has the sample, and descends without bounds
    bounds: Bounds

    def __post_init__(self) -> None:
        self.host = self.search.rows.cpu()
        self.rounds = max(LEAST_ROUNDS, FREE_ROWS // len(self.host))

    def balance(self, centers: Tensor, relocate: bool) -> Balanced:
        """Descend from as many starts as the work allows, and return the best."""
        all_directed = self.search.weights.all()  # under cosine a zero row has no weight, and can be no center
        if relocate and all_directed and (found := self._on_copies(len(centers))) is not None:
            return found
        starts = self._starts(centers) if relocate else iter([centers])
        best = self._descend(next(starts))
        while self.rounds >= LEAST_ROUNDS and (start := next(starts, None)) is not None:
            best = min(best, self._descend(start), key=lambda found: found.inertia)
        return best

    def price(self, centers: Tensor) -> Balanced:
        """Leave the centers where they are."""
        flows = self._flows(centers)
        inertia = self._lloyd(lambda moved: flows, centers).inertia
        return Balanced(inertia, centers, flows.prices, flows.labels)

    def _on_copies(self, k: int) -> Balanced | None:
        """If there are at most K distinct rows, share the centers among them, and deal each row's copies to its own.

        Nearest centers cannot split copies, and flows would take many rounds to drag enough centers to them.
        """
        numbers, kinds = dict[bytes, int](), np.empty(len(self.host), np.int64)
        for row, key in enumerate(row_keys(self.host, range(len(kinds)))):
            kinds[row] = numbers.setdefault(key, len(numbers))
            if len(numbers) > k:
                return None
        copies, places = np.bincount(kinds)[kinds], places_in_clusters(kinds)
        # Each row that can fill a cluster gets a center. Each further one goes where there are most copies per center.
        crowding = np.where((places == 0) & (copies >= self.bounds.least), np.inf, copies / places.clip(1))
        chosen = np.argsort(-crowding, kind="stable")[:k]
        chosen = chosen[kinds[chosen].argsort(kind="stable")]
        centers, shares = self.search.rows[torch.from_numpy(chosen)], np.bincount(kinds[chosen], minlength=len(numbers))
        labels = (shares.cumsum() - shares)[kinds] + places % shares[kinds].clip(1)
        if not shares.all():
            return self._descend(centers, np.where(shares[kinds], labels, self._labels(centers).cpu().numpy()))
        sizes = np.bincount(labels)
        if self.bounds.least <= sizes.min() and sizes.max() <= self.bounds.most:
            return Balanced(0.0, centers, np.zeros(k), labels)
        return self._descend(centers, labels)

    def _starts(self, centers: Tensor) -> Iterator[Tensor]:
        search = self.search
        sizes = self._sizes(centers)
        mild = float((sizes - sizes.clamp(*self.bounds)).abs().sum()) <= MILD * len(self.host)
        resized = self._resize(centers)
        if mild and resized is not centers:  # resizing may have cost more than it gained, so try both
            self.rounds = max(self.rounds, 2 * LEAST_ROUNDS)
            yield centers
        yield resized
        for _ in range(0 if mild else RESTARTS):  # rows drawn evenly lie where the centers are needed
            yield random_rows(search.rows, torch.ones_like(search.weights), len(centers), search.rng)

    def _descend(self, centers: Tensor, labels: np.ndarray | None = None) -> Balanced:
        """Run Lloyd's algorithm, with a flow in place of the nearest centers."""
        flows = self._flows(centers, labels)
        inertia, centers, totals = self._lloyd(flows, centers)
        return Balanced(inertia, means(totals, centers, self.search.cosine), flows.prices, flows.labels)

    def _flows(self, centers: Tensor, labels: np.ndarray | None = None) -> FlowKernel:
        labels = self._labels(centers).cpu().numpy() if labels is None else labels
        return FlowKernel(self.host, self.bounds, centers, labels, np.zeros(len(centers)))

    def _lloyd(self, kernel: Callable[[Tensor], Any], centers: Tensor) -> Solution:
        allowed = max(LEAST_ROUNDS, self.rounds // 2)
        search = replace(self.search, kernel=kernel, passes=allowed)
        found = search.descend(centers, search.tol)
        self.rounds -= allowed - search.passes
        return found

    def _resize(self, centers: Tensor) -> Tensor:
        """Take centers from small clusters to large ones, without prices, which is far quicker than a flow."""
        (least, most), search = self.bounds, self.search
        for _ in range(RESIZING_ROUNDS):
            search.passes = 3
            found = search.descend(centers, 0)
            sizes, utility = self._sizes(found.centers), found.totals[:, UTILITY].cpu()
            # A cluster that has to take in other rows loses most of its use anyway.
            spare = (LOPSIDED * sizes < sizes.max()).nonzero()[:, 0]
            costs = utility * (sizes / least).clamp(max=1)
            small = spare[costs[spare].argsort(stable=True)][: 1 + len(sizes) // 4]
            large = sizes.argsort(descending=True, stable=True)[: len(small)]
            pays = (sizes[large] > LOPSIDED * sizes[small]) & ((sizes[large] > most) | (sizes[small] < least))
            if not pays.any():
                break
            moved, hosts = (clusters[pays].to(centers.device) for clusters in (small, large))
            centers = found.centers.index_put((moved,), search.beside(found, hosts))
        return centers

    def _labels(self, centers: Tensor) -> Tensor:
        return self.search.kernel(centers).assign(self.search.rows, tally=False).labels

    def _sizes(self, centers: Tensor) -> Tensor:
        return self._labels(centers).cpu().bincount(minlength=len(centers))

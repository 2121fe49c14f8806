"""Centers that suit the bounds, found on the sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.local_search import LocalSearch
from kmeans_lit.core.init.seeding import random_rows
from kmeans_lit.core.totals import means
from kmeans_lit.kernels.base import EXTRAS, UTILITY, WEIGHT
from kmeans_lit.variants.bounds.flow import Bounds, Flow, cheapest_flow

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
    flow: Flow


@dataclass
class Balancer:
    search: LocalSearch  # has the sample, and descends without bounds
    bounds: Bounds

    def __post_init__(self) -> None:
        self.host, self.weights = self.search.rows.cpu(), self.search.weights.cpu().numpy()
        self.rounds = max(LEAST_ROUNDS, FREE_ROWS // len(self.host))

    def balance(self, centers: Tensor, relocate: bool) -> Balanced:
        """Descend from as many starts as the work allows, and return the best."""
        starts = self._starts(centers) if relocate else iter([centers])
        best = self._descend(next(starts))
        while self.rounds >= LEAST_ROUNDS and (start := next(starts, None)) is not None:
            best = min(best, self._descend(start), key=lambda found: found.inertia)
        return best

    def price(self, centers: Tensor) -> Balanced:
        """Leave the centers where they are."""
        return self._descend(centers, moving=False)

    def _starts(self, centers: Tensor) -> Iterator[Tensor]:
        search = self.search
        sizes = self._sizes(centers)
        mild = float((sizes - sizes.clamp(*self.bounds)).abs().sum()) <= MILD * len(self.host)
        if (resized := self._resize(centers)) is not centers and mild:  # resizing may have cost more than it gained
            self.rounds = max(self.rounds, 2 * LEAST_ROUNDS)
        if mild or resized is centers:
            yield centers
        if resized is not centers:
            yield resized
        for _ in range(0 if mild else RESTARTS):  # rows drawn evenly lie where the centers are needed
            yield random_rows(search.rows, torch.ones_like(search.weights), len(centers), search.rng)

    def _descend(self, centers: Tensor, moving: bool = True) -> Balanced:
        """Run Lloyd's algorithm, with a flow in place of the nearest centers."""
        (count, width), last = self.host.shape, math.inf
        labels, prices = self._labels(centers).cpu().numpy(), np.zeros(len(centers))
        for _ in range(max(LEAST_ROUNDS, self.rounds // 2)):
            flow = cheapest_flow(self.host, np.ones(count, np.int64), centers, prices, [labels], self.bounds)
            labels, prices, weights = flow.labels(count), flow.prices, self.weights[flow.rows]
            inertia, self.rounds = float(weights @ flow.squares), self.rounds - 1
            totals = torch.zeros(len(centers), width + EXTRAS, dtype=torch.float64)
            shares = flow.matrix((weights / (weights.max() or 1)).astype(self.host.numpy().dtype), count)
            totals[:, :width], totals[:, WEIGHT] = map(torch.from_numpy, (shares @ self.host.numpy(), shares.sum(1)))
            centers = means(totals, centers, self.search.cosine) if moving else centers
            if last - inertia <= self.search.tol * inertia:
                break
            last = inertia
        return Balanced(inertia, centers, flow)

    def _resize(self, centers: Tensor) -> Tensor:
        """Take centers from small clusters to large ones, without prices, which is far quicker than a flow."""
        (least, most), search = self.bounds, self.search
        for _ in range(RESIZING_ROUNDS):
            search.passes = 3
            found = search.descend(centers, 0)
            sizes, utility = self._sizes(found.centers), found.totals[:, UTILITY].cpu()
            # A cluster that has to take in other rows loses most of its use anyway.
            spare = (LOPSIDED * sizes < sizes.max()).nonzero()[:, 0]
            small = spare[(utility * (sizes / least).clamp(max=1))[spare].argsort(stable=True)][: 1 + len(sizes) // 4]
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

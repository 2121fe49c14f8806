"""Local search on a sample, after Fritzke's Breathing k-means (arXiv 2006.15666)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import picked, send
from kmeans_lit.core.relocation import expendable
from kmeans_lit.core.totals import lloyd_iterations
from kmeans_lit.kernels.base import ERROR, UTILITY, WEIGHT, Assigner


class Solution(NamedTuple):
    inertia: float
    centers: Tensor
    totals: Tensor  # K x (D + EXTRAS), of these very centers


@dataclass
class LocalSearch:
    rows: Tensor
    weights: Tensor
    kernel: Callable[[Tensor], Assigner]  # prepares it for some centers
    cosine: bool
    rng: np.random.Generator
    passes: int  # over the sample, still to be spent. Work is counted, not timed, so that a seed fixes the result.
    tol: float

    def descend(self, centers: Tensor, tol: float) -> Solution:
        """Run Lloyd's algorithm until a pass gains less than `tol` of the inertia."""
        last, iterations = math.inf, lloyd_iterations(self.rows, self.weights, centers, self.kernel, self.cosine)
        while True:
            totals, means = next(iterations)
            inertia = float(totals[:, ERROR].sum())
            self.passes -= 1
            if last - inertia <= tol * inertia or self.passes <= 0:
                return Solution(inertia, centers, totals)
            last, centers = inertia, means

    def breathe(self, centers: Tensor) -> Solution:
        """Add centers where the error is high and drop as many of low utility, fewer each time that fails to pay."""
        k = len(centers)
        best = current = self.descend(centers, self.tol)
        depth = min(max(4, k // 6), k, len(self.rows) - k) if k > 1 else 0
        while depth > 0 and self.passes > 0 and best.inertia > 0:
            worst = current.totals[:, ERROR].argsort(descending=True, stable=True)[:depth]
            grown = self.descend(torch.cat([current.centers, self.beside(current, worst)]), 3 * self.tol)
            least_useful = grown.totals[:, UTILITY].argsort(stable=True)[: 2 * depth]  # as many again may be spared
            kept = torch.ones(k + depth, dtype=torch.bool)
            kept[expendable(grown.centers, least_useful)[:depth]] = False
            current = self.descend(picked(grown.centers, kept), self.tol)
            if current.inertia >= best.inertia * (1 - self.tol):
                depth = depth * 3 // 4
            best = min(best, current, key=lambda solution: solution.inertia)
        return best

    def beside(self, solution: Solution, clusters: Tensor) -> Tensor:
        """Return a new center close to each of these clusters', so that the next pass splits them."""
        count, width = len(clusters), solution.centers.shape[1]
        spread = (solution.totals[clusters, ERROR] / solution.totals[clusters, WEIGHT] / width).nan_to_num().sqrt()
        nudges = 0.1 * spread[:, None] * send(torch.from_numpy(self.rng.standard_normal((count, width))), spread.device)
        return solution.centers[clusters] + nudges.to(solution.centers)

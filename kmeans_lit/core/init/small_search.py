"""The search for a small input, where calling a kernel costs more than the pass that it makes.

Several runs of Lloyd's algorithm go in lockstep, so that one matrix product measures them all. This is NumPy on the
host, whose calls cost a fraction of torch's and which has nothing to compile. Centers are runs x K x D.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kmeans_lit.core.devices import one_blas_thread, read, send
from kmeans_lit.core.init.hartigan import Partition

TILE_CELLS = 2**17  # distances that stay in cache
SEEDING_ROWS = 1024  # that k-means++ looks at. Swaps find the far rows among the others.
HOPELESS = 20  # passes. A run ends when so many, gaining as its last did, would not catch up with the best.
MOST_PASSES = 100
OVERSHOOT = 1.8  # times the step to the mean. Anything below 2 still lowers the inertia.
CREEPING = 0.1  # of the inertia. After a pass that gains more, the means are likely to be the end of the way.
TRUSTED_ROUNDINGS = 1e4
RUNS = 8  # in a round
TOL, FINE_TOL = 3e-4, 1e-5  # of the inertia: a run ends when a pass gains less, and a finalist likewise
CLOSE = 1e-3  # of the inertia. Runs this close agree, and a round that gains less has failed.
PATIENCE = (4, 3, 1)  # rounds in a row that may fail, if none, one or more of the restarts agree with the best
FINALISTS = 3
LAST_SWEEPS = 4  # of single-row moves, after another search

by_inertia = attrgetter("inertia")


class Run(NamedTuple):
    inertia: float
    centers: np.ndarray  # K x D


class LockstepRuns:
    def __init__(self, rows: np.ndarray, weights: np.ndarray, cosine: bool, rng: np.random.Generator) -> None:
        self.rows, self.weights, self.cosine, self.rng = rows, weights.astype(rows.dtype), cosine, rng
        self.least_mass = 1e-13 * weights.sum()  # what rounding may leave in an empty cluster
        self.passes = 0  # of single runs, so far
        # [-2c, |c|^2, 1] . [x, 1, |x|^2] is the squared distance from c to x.
        self.targets = np.ones((rows.shape[1] + 2, len(rows)), rows.dtype)
        self.targets[:-2], self.targets[-1] = rows.T, np.einsum("ij,ij->i", rows, rows)
        self.terms = np.column_stack([rows * weights[:, None], weights])
        # Products round the inertia by a share of the rows' sum of squares, so they cannot measure one below this.
        self.blur = TRUSTED_ROUNDINGS * float(np.finfo(rows.dtype).eps * (self.targets[-1] @ self.weights))

    def random_seeds(self, runs: int, k: int) -> np.ndarray:
        keys = self.rng.exponential(size=(runs, len(self.rows))) / self.weights
        return self.rows[keys.argpartition(k - 1)[:, :k]]

    def greedy_seeds(self, runs: int, k: int) -> np.ndarray:
        """Seed by greedy k-means++."""
        centers = [self.rows[self._draw(self.weights[None], runs)[0]]]
        nearest = self.distances(centers[0], SEEDING_ROWS)
        for _ in range(1, k):
            chosen, nearest = self._one_more(nearest, runs, 2 + int(math.log(k)))
            centers.append(chosen)
        return np.stack(centers, 1)

    def swaps(self, runs: int, centers: np.ndarray) -> np.ndarray:
        """Return copies of K x D `centers`. In each, one center, likely of low utility, has gone to a far row."""
        k, distances = len(centers), self.distances(centers)
        labels, nearest = distances.argmin(0), distances.min(0)
        distances[labels, np.arange(len(labels))] = np.inf
        utility = np.bincount(labels, (distances.min(0) - nearest) * self.weights, k)
        dropped = utility.argsort(kind="stable")[(k * self.rng.random(runs) ** 2).astype(int)]
        swapped = np.tile(centers, (runs, 1, 1))
        swapped[np.arange(runs), dropped] = self._one_more(nearest[None], runs, 2)[0]
        return swapped

    def descend(self, centers: np.ndarray, tol: float, best: float | None = None) -> list[Run]:
        """Run until a pass gains less than `tol` of the inertia. With a `best` to beat, the runs also race."""
        ended: list[Run] = []
        members = np.zeros((*centers.shape[:2], len(self.rows)), bool)
        totals = np.zeros((*centers.shape[:2], self.terms.shape[1]))
        for left in reversed(range(MOST_PASSES)):
            self.passes += len(centers)
            before, (inertias, members) = members, self._assign(centers)
            totals += self._changes(before, members)
            masses = np.linalg.norm(totals[..., :-1], axis=2, keepdims=True) if self.cosine else totals[..., -1:]
            means = np.divide(totals[..., :-1], masses, out=centers.astype(float), where=masses > self.least_mass)
            steps = means - centers
            gains = (steps * steps * masses).sum((1, 2))
            inertias -= gains
            going = (gains > tol * inertias) & (inertias > self.blur)
            if best is not None:
                best = min(best, inertias.min())
                going &= HOPELESS * gains > inertias - best
            if not (left and going.all()):
                going &= left > 0
                ended += map(Run, inertias[~going].tolist(), means[~going])
                if not going.any():
                    break
                members, totals = members[going], totals[going]
            steps[gains > CREEPING * inertias] = 0
            centers = (means + (OVERSHOOT - 1) * steps)[going]
            if self.cosine:
                centers /= np.linalg.norm(centers, axis=2, keepdims=True)
        return ended

    def distances(self, centers: np.ndarray, rows: int | None = None) -> np.ndarray:
        """Return the squared distances to the first `rows`, in place of the centers' last axis."""
        flat = centers.reshape(-1, centers.shape[-1])
        probes = np.empty((len(flat), len(self.targets)), self.targets.dtype)
        probes[:, :-2], probes[:, -2], probes[:, -1] = -2 * flat, (flat * flat).sum(1), 1
        return (probes @ self.targets[:, :rows]).reshape(*centers.shape[:-1], -1)

    def _assign(self, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inertias, and runs x K x N flags for the clusters' rows. A row that ties is in both."""
        inertias, members = np.empty(len(centers)), np.empty((*centers.shape[:2], len(self.rows)), bool)
        size = max(1, TILE_CELLS // members[0].size)
        for some in (slice(at, at + size) for at in range(0, len(centers), size)):
            distances = self.distances(centers[some])
            nearest = distances.min(1)
            inertias[some] = nearest @ self.weights
            np.equal(distances, nearest[:, None], out=members[some])
        return inertias, members

    def _changes(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return what the rows that came and went add to the clusters' sums and weights. Soon they are few."""
        runs, k, count = after.shape
        changed = np.flatnonzero(before != after)
        bounds = changed.searchsorted(np.arange(runs * k + 1) * count)
        signs = csr_array((2.0 * after.take(changed) - 1, changed % count, bounds), (runs * k, count))
        return (signs @ self.terms).reshape(runs, k, -1)

    def _one_more(self, nearest: np.ndarray, runs: int, trials: int) -> tuple[np.ndarray, np.ndarray]:
        """Return for each run the best of a few rows drawn by their squared distances, and the distances after it.

        `nearest` has a line of them for each run, or one for all.
        """
        each, weights = np.arange(runs), self.weights[: nearest.shape[1]]
        drawn = self._draw(np.maximum(nearest, 0) * weights, runs * trials // len(nearest))
        candidates = self.rows[drawn.reshape(runs, trials)]
        distances = self.distances(candidates, len(weights))
        best = (np.minimum(distances, nearest[:, None], out=distances) @ weights).argmin(1)
        return candidates[each, best], distances[each, best]

    def _draw(self, masses: np.ndarray, count: int) -> np.ndarray:
        """Draw `count` positions by each line of `masses`."""
        edges = masses.astype(float).cumsum(1)
        marks = self.rng.random((len(edges), count)) * edges[:, -1:]
        return np.array([line[:-1].searchsorted(some, "right") for line, some in zip(edges, marks, strict=True)])


def search_small(
    points: Tensor, weights: Tensor, k: int, init: str, cosine: bool, rng: np.random.Generator, passes: int
) -> Tensor | None:
    """Return the best centers found in about so many `passes`, or None if products cannot measure their inertia."""
    rows, masses = _as_float64(*read(points, weights))
    with _plain_numpy():
        for dtype in (np.float32, np.float64):
            runs = LockstepRuns(rows.astype(dtype), masses, cosine, rng)
            seeds = runs.random_seeds if init == "random" else runs.greedy_seeds
            found = _swap_until_settled(runs, seeds(RUNS, k), passes)
            if found[0].inertia > runs.blur:
                finalists = runs.descend(_finalists(found, k / len(rows)), FINE_TOL)
                labels = (runs.distances(run.centers).argmin(0) for run in finalists)
                best = min((Partition(rows, masses, some, k, cosine).polish(1) for some in labels), key=by_inertia)
                return _like(points, best.polish().centers(found[0].centers))
    return None


def polished(points: Tensor, weights: Tensor, centers: Tensor, labels: Tensor, cosine: bool) -> Tensor:
    """Return the centers after single rows have moved from their `labels`."""
    points, weights, before, labels = read(points, weights, centers, labels)
    with _plain_numpy():
        partition = Partition(*_as_float64(points, weights), labels.long().numpy(), len(centers), cosine)
        return _like(centers, partition.polish(LAST_SWEEPS).centers(before.numpy()))


def _swap_until_settled(runs: LockstepRuns, seeds: np.ndarray, passes: int) -> list[Run]:
    """Return all runs, the best first. After the first round, each starts from the best with one center swapped."""
    restarts = runs.descend(seeds, TOL, math.inf)
    found, failures = sorted(restarts, key=by_inertia), 0
    while seeds.shape[1] > 1 and runs.passes < passes and (best := found[0]).inertia > runs.blur:
        agreeing = sum(run.inertia <= best.inertia * (1 + CLOSE) for run in restarts)
        if failures >= PATIENCE[min(agreeing, 2)]:
            break
        swapped = runs.swaps(RUNS // 2 if agreeing > RUNS // 2 else RUNS, best.centers)
        found = sorted(found + runs.descend(swapped, TOL, best.inertia), key=by_inertia)
        failures = 0 if found[0].inertia < best.inertia * (1 - CLOSE) else failures + 1
    return found


def _finalists(found: list[Run], row_share: float) -> np.ndarray:
    """Polishing can gain about a row's share of its cluster, so small clusters widen the field."""
    finalists = found[:1]
    for run in found:
        if finalists[-1].inertia * (1 + FINE_TOL) < run.inertia < found[0].inertia * (1 + CLOSE + row_share):
            finalists.append(run)
    return np.stack([run.centers for run in finalists[:FINALISTS]])


def _as_float64(points: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return points.double().numpy(), (weights / weights.max()).numpy()


def _like(other: Tensor, centers: np.ndarray) -> Tensor:
    return send(torch.from_numpy(centers).to(other.dtype), other.device)


@contextmanager
def _plain_numpy() -> Iterator[None]:
    """NumPy's own threads would fight torch's for the cores. An overflow shows as an inertia that is not trusted."""
    with one_blas_thread(), np.errstate(all="ignore"):
        yield

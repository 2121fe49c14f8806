"""Many runs of Lloyd's algorithm side by side, where calling a kernel would cost more than the pass that it makes.

There are T tables of N x D rows, and centers are runs x K x D. All runs share one table, or each has its own.
The arrays are torch's on a GPU, and NumPy's on the host, whose calls cost a fraction and which has nothing to compile.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from kmeans_lit.core.devices import one_blas_thread, send
from kmeans_lit.core.init.seeding import draw, greedy_seeds

TILE_CELLS = 2**17  # distances that stay in cache
DENSE_CELLS = 2**11  # K x N, up to which summing all rows costs less than finding those that moved
ROUGH_TOL, LAST_TOL = 2e-3, 1e-7  # of the inertia, that a pass of one of many problems must gain
HOPELESS = 20  # passes. A run ends when so many, gaining as its last did, would not catch up with the best.
MOST_PASSES = 100
OVERSHOOT = 1.8  # times the step to the mean. Anything below 2 still lowers the inertia.
CREEPING = 0.1  # of the inertia. After a pass that gains more, the means are likely to be the end of the way.
TRUSTED_ROUNDINGS = 1e4

Array = Any


def native(tensor: Tensor) -> Array:
    return tensor.numpy() if tensor.is_cpu else tensor


@contextmanager
def plain_numpy() -> Iterator[None]:
    """NumPy's own threads would fight torch's for the cores. An overflow shows as an inertia that is not trusted."""
    with one_blas_thread(), np.errstate(all="ignore"):
        yield


class Lockstep:
    def __init__(self, rows: Array, weights: Array, cosine: bool, rng: Any) -> None:
        """The T x N `weights` are float64, and at most 1. Distances are measured in the type of the `rows`."""
        self.xp = xp = torch if isinstance(rows, Tensor) else np
        self.rows, self.weights, self.cosine, self.rng = rows, xp.asarray(weights, dtype=rows.dtype), cosine, rng
        self.least_mass = 1e-13 * rows.shape[1]  # what rounding may leave in an empty cluster
        self.passes = 0  # of single runs, so far
        # [-2c, |c|^2, 1] . [x, 1, |x|^2] is the squared distance from c to x.
        self.targets = xp.ones((len(rows), rows.shape[2] + 2, rows.shape[1]), dtype=rows.dtype, device=rows.device)
        self.targets[:, :-2], self.targets[:, -1] = rows.mT, xp.einsum("tnd,tnd->tn", rows, rows)
        self.terms = xp.concatenate([rows * weights[..., None], weights[..., None]], 2)
        # Products round the inertia by a share of the rows' sum of squares, so they cannot measure one below this.
        self.blur = TRUSTED_ROUNDINGS * xp.finfo(rows.dtype).eps * (self.targets[:, -1] * self.weights).sum(1)

    def seeds(self, runs: int, k: int, count: int | None = None) -> Array:
        """Seed by greedy k-means++, among the first `count` rows."""
        tables = self._range(runs) % len(self.rows)

        def measure(places: Tensor) -> Tensor:
            return torch.as_tensor(self.distances(self.rows[tables[:, None], native(places)], tables, count))

        weights = torch.as_tensor(self.weights[tables, :count])
        places = greedy_seeds(measure, weights, [k] * runs, [0], math.inf, self.rng)
        return self.rows[tables[:, None], native(places)]

    def swaps(self, centers: Array, copies: int) -> Array:
        """Return `copies` of each table's `centers`. In each, one center, likely of low utility, is on a far row."""
        xp, distances, k = self.xp, self.distances(centers), centers.shape[1]
        nearest = xp.amin(distances, 1)[:, None]
        members, weights = distances == nearest, self.weights[:, None]
        distances[members] = math.inf
        utility = (members * ((xp.amin(distances, 1)[:, None] - nearest) * weights)).sum(2)
        runs, ranks = self._range(len(centers) * copies), k * self.rng.random((len(centers), copies)) ** 2
        tables, ranks = runs // copies, native(send(torch.from_numpy(ranks).long(), torch.device(centers.device)))
        drawn = native(draw(torch.as_tensor(nearest.clip(0) * weights)[:, 0], 2 * copies, self.rng))
        rivals = self.rows[self._range(len(centers))[:, None], drawn]
        better = (xp.minimum(self.distances(rivals), nearest) * weights).sum(2).reshape(-1, 2).argmin(1)
        swapped, dropped = centers[tables], xp.argsort(utility, stable=True)[tables, ranks.flatten()]
        swapped[runs, dropped] = xp.asarray(rivals.reshape(len(runs), 2, -1)[runs, better], dtype=centers.dtype)
        return swapped

    def descend(self, centers: Array, tol: float, best: Array = None, overshoot: float = OVERSHOOT) -> Array:
        """Run until a pass gains less than `tol` of the inertia. Return the inertias, and the centers in float64.

        With each table's `best` to beat, the runs also race.
        """
        xp, runs, centers = self.xp, self._range(len(centers)), self.xp.asarray(centers, dtype=self.xp.float64)
        found, reached, members, totals = xp.empty_like(centers), xp.empty_like(centers[:, 0, 0]), None, 0
        for _ in range(MOST_PASSES):
            tables, self.passes = runs % len(self.rows), self.passes + len(runs)
            before, (inertias, members) = members, self._assign(centers, tables)
            totals = self._totals(totals, before, members, tables)
            masses = xp.linalg.norm(totals[..., :-1], axis=2, keepdims=True) if self.cosine else totals[..., -1:]
            means = xp.where(masses > self.least_mass, totals[..., :-1] / masses, centers)
            steps = means - centers
            gains = (steps * steps * masses).sum((1, 2))
            inertias -= gains
            found[runs], reached[runs] = means, inertias
            going = (gains > tol * inertias) & (inertias > self.blur[tables])
            if best is not None:
                best = xp.minimum(best, inertias.min()) if len(self.rows) == 1 else best
                going &= HOPELESS * gains > inertias - best[tables]
            centers = means + steps * (gains <= CREEPING * inertias)[:, None, None] * (overshoot - 1)
            if self.cosine:
                centers /= xp.linalg.norm(centers, axis=2, keepdims=True)
            if not len(kept := xp.where(going)[0]):
                break
            if len(kept) < len(runs):
                runs, centers, members, totals = runs[kept], centers[kept], members[kept], totals[kept]
        return reached, found

    def distances(self, centers: Array, tables: Array = slice(None), count: int | None = None) -> Array:
        """Return the squared distances to the first `count` rows of these `tables`, in place of the last axis."""
        targets = self.targets if len(self.rows) == 1 else self.targets[tables]
        flat = centers.reshape(len(targets), -1, centers.shape[-1])
        probes = self.xp.ones((*flat.shape[:2], targets.shape[1]), dtype=targets.dtype, device=targets.device)
        probes[..., :-2], probes[..., -2] = -2 * flat, (flat * flat).sum(2)
        return (probes @ targets[..., :count]).reshape(*centers.shape[:-1], -1)

    def _assign(self, centers: Array, tables: Array) -> tuple[Array, Array]:
        """Return the inertias, and runs x K x N flags for the clusters' rows. A row that ties is in both."""
        xp, shape = self.xp, (*centers.shape[:2], self.rows.shape[1])
        inertias, members = xp.empty_like(centers[:, 0, 0]), xp.empty(shape, dtype=xp.bool, device=centers.device)
        size = max(1, TILE_CELLS // math.prod(shape[1:])) if xp is np else len(centers)
        for some in (slice(at, at + size) for at in range(0, len(centers), size)):
            distances = self.distances(centers[some], tables[some])
            nearest = xp.amin(distances, 1)
            inertias[some] = xp.linalg.vecdot(nearest, self.weights[tables[some]])
            members[some] = distances == nearest[:, None]
        return inertias, members

    def _totals(self, totals: Array, before: Array, members: Array, tables: Array) -> Array:
        """Return the clusters' sums and weights. Of many rows, the host adds only those that came and went."""
        if self.xp is torch or members[0].size <= DENSE_CELLS:
            return self.xp.asarray(members, dtype=self.xp.float64) @ self.terms[tables]
        (runs, k, count), terms = members.shape, self.terms.reshape(-1, self.terms.shape[2])
        changed = np.flatnonzero(members if before is None else before != members)
        bounds = changed.searchsorted(np.arange(runs * k + 1) * count)
        rows = changed + (tables.repeat(k) - np.arange(runs * k)).repeat(np.diff(bounds)) * count
        signs = csr_array((2.0 * members.take(changed) - 1, rows, bounds), (runs * k, len(terms)))
        return totals + (signs @ terms).reshape(runs, k, -1)

    def _range(self, count: int) -> Array:
        return self.xp.arange(count, device=self.rows.device)


class SameDraws:
    """A random generator that gives every problem the same numbers, so that none depends on its place in the batch."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def random(self, shape: tuple[int, int]) -> np.ndarray:
        return np.tile(self.rng.random(shape[1]), (shape[0], 1))


def side_by_side(rows: Tensor, weights: Tensor, k: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return P x K x D centers of float64 rows, and whether products could measure each problem's inertia."""
    with plain_numpy():
        shares = native(weights)[:, None]
        origins = torch.as_tensor(shares @ native(rows) / shares.sum(2)[..., None])
        runs = Lockstep(native((rows - origins) * (weights > 0)[..., None]), native(weights), False, SameDraws(seed))
        inertias, centers = runs.descend(runs.seeds(len(rows), k), ROUGH_TOL)
        after, swapped = runs.descend(runs.swaps(centers, 1), ROUGH_TOL, inertias)
        better = runs.xp.where((after < inertias)[:, None, None], swapped, centers)
        inertias, centers = runs.descend(better, LAST_TOL, overshoot=1)
        return torch.as_tensor(centers) + origins, torch.as_tensor(inertias > runs.blur)

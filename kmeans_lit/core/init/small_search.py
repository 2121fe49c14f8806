"""The search for a small input, where calling a kernel costs more than the pass that it makes. It runs on the host."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.init.hartigan import Partition
from kmeans_lit.core.init.lockstep_runs import LockstepRuns, Run
from kmeans_lit.core.threads import one_blas_thread
from kmeans_lit.core.transfers import read, send

RUNS = 8  # in a round
TOL, FINE_TOL = 3e-4, 1e-5  # of the inertia: a run ends when a pass gains less, and a finalist likewise
CLOSE = 1e-3  # of the inertia. Runs this close agree, and a round that gains less has failed.
PATIENCE = (4, 3, 1)  # rounds in a row that may fail, if none, one or more of the restarts agree with the best
FINALISTS = 3
LAST_SWEEPS = 4  # of single-row moves, after another search

by_inertia = attrgetter("inertia")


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

"""The search for a small input: restarts and swaps in lockstep, and then single-row moves. It runs on the host."""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import read, send
from kmeans_lit.core.init.hartigan import Partition
from kmeans_lit.core.init.lockstep import Lockstep, plain_numpy

SEEDING_ROWS = 1024  # that k-means++ looks at. Swaps find the far rows among the others.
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


def search_small(
    points: Tensor, weights: Tensor, k: int, init: str, cosine: bool, rng: np.random.Generator, passes: int
) -> Tensor | None:
    """Return the best centers found in about so many `passes`, or None if products cannot measure their inertia."""
    rows, masses = _as_float64(*read(points, weights))
    with plain_numpy():
        for dtype in (np.float32, np.float64):
            runs = Lockstep(rows.astype(dtype)[None], masses[None], cosine, rng)
            if init == "random":
                seeds = rows[(rng.exponential(size=(RUNS, len(rows))) / masses).argpartition(k - 1)[:, :k]]
            else:
                seeds = runs.seeds(RUNS, k, SEEDING_ROWS)
            found = _swap_until_settled(runs, seeds, passes)
            if found[0].inertia > runs.blur[0]:
                labels = runs.distances(runs.descend(_finalists(found, k / len(rows)), FINE_TOL)[1]).argmin(1)
                best = min((Partition(rows, masses, some, k, cosine).polish(1) for some in labels), key=by_inertia)
                return _like(points, best.polish().centers(found[0].centers))
    return None


def polished(points: Tensor, weights: Tensor, centers: Tensor, labels: Tensor, cosine: bool) -> Tensor:
    """Return the centers after single rows have moved from their `labels`."""
    points, weights, before, labels = read(points, weights, centers, labels)
    with plain_numpy():
        partition = Partition(*_as_float64(points, weights), labels.long().numpy(), len(centers), cosine)
        return _like(centers, partition.polish(LAST_SWEEPS).centers(before.numpy()))


def _swap_until_settled(runs: Lockstep, seeds: np.ndarray, passes: int) -> list[Run]:
    """Return all runs, the best first. After the first round, each starts from the best with one center swapped."""
    restarts = _race(runs, seeds, math.inf)
    found, failures = sorted(restarts, key=by_inertia), 0
    while seeds.shape[1] > 1 and runs.passes < passes and (best := found[0]).inertia > runs.blur[0]:
        agreeing = sum(run.inertia <= best.inertia * (1 + CLOSE) for run in restarts)
        if failures >= PATIENCE[min(agreeing, 2)]:
            break
        swapped = runs.swaps(best.centers[None], RUNS // 2 if agreeing > RUNS // 2 else RUNS)
        found = sorted(found + _race(runs, swapped, best.inertia), key=by_inertia)
        failures = 0 if found[0].inertia < best.inertia * (1 - CLOSE) else failures + 1
    return found


def _race(runs: Lockstep, starts: np.ndarray, best: float) -> list[Run]:
    return list(map(Run, *runs.descend(starts, TOL, np.array([best]))))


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

"""What each constant of the schedule is worth: the inertia and the passes with other values, over those with its own.

python scripts/benchmarks/schedule.py [CONSTANT ...]
"""

import sys
from functools import cache
from importlib import import_module
from typing import Any
from unittest import mock

import numpy as np
from workloads import WORKLOADS, contexts, mixture, patches

from kmeans_lit import KMeans

# Each is rows, K, the seeds and the most passes.
CASES = {
    "heavy_tails": (*WORKLOADS["heavy_tails"], 4, 300),
    "patches": (*WORKLOADS["patches"], 2, 300),
    "one epoch": (patches, 256, 3, 1),
    "contexts": (lambda: contexts()[:125_000], 2048, 1, 300),
    "one of contexts": (lambda: contexts()[:125_000], 2048, 1, 1),
    "tokens": (*WORKLOADS["tokens"], 1, 300),
    "one of tokens": (*WORKLOADS["tokens"], 1, 1),
    "small": (lambda: mixture(3000, 4, 60), 40, 6, 300),
    "sampled": (lambda: mixture(100_000, 4, 60), 20, 6, 300),
}
TRIED: dict[str, tuple[tuple[Any, ...], tuple[str, ...]]] = {
    "core.window.FIRST_ROWS": ((4, 64), ("contexts",)),
    "core.window.SHORTEST": ((0.25,), ("heavy_tails",)),
    "core.window.WIDENING": ((1.2, 4), ("heavy_tails", "patches")),
    "core.window.STEADY": ((0.05, 1), ("patches", "one epoch")),
    "core.window.LAST_WIDENING": ((1,), ("one of contexts",)),
    "core.passes.EXTRA_COST": ((0, 3), ("patches", "contexts")),
    "core.passes.COOLING": ((0.6, 0.95), ("patches", "contexts")),
    "core.passes.HOT": ((1,), ("tokens",)),
    "core.passes.EXPLORING_TOL": ((1, 100), ("contexts",)),
    "core.start.MOST_MOVED": ((0.02,), ("contexts", "one of contexts")),
    "core.start.LEAST_TWO_LEVEL_K": ((10**9,), ("one epoch", "one of contexts")),
    "core.start.FREE_WORK": ((2**20,), ("small", "sampled")),
    "core.start.FULL_SEARCH": ((2,), ("patches",)),
    "core.start.MOST_RESTARTS": ((0,), ("small",)),
    "core.seeding.SEEDING_ROWS": ((4,), ("one of tokens",)),
    "core.seeding.ROUNDS": ((0, 10), ("one of contexts",)),
    "core.routing.MOST_SCORED": ((0.2,), ("tokens",)),
    "core.routing.TOLERATED_MISSES": ((0.002, 0.1), ("contexts",)),
    "data.batch_plan.STEP_ROWS": ((256,), ("heavy_tails",)),
    "data.batch_plan.LEAST_STEPS": ((2,), ("one of tokens",)),
}


def measure(case: str) -> np.ndarray:
    load, k, seeds, limit = CASES[case]
    rows = load()
    fits = [KMeans(k, max_iter=limit, random_state=seed).fit(rows) for seed in range(seeds)]
    return np.mean([(fit.inertia_, fit.n_iter_) for fit in fits], axis=0)


if __name__ == "__main__":
    usual = cache(measure)
    for path, (values, cases) in TRIED.items():
        module, _, name = path.rpartition(".")
        for value in values if name in sys.argv or len(sys.argv) == 1 else ():
            for case in cases:
                before = usual(case)
                with mock.patch.object(import_module(f"kmeans_lit.{module}"), name, value):
                    inertia, passes = measure(case) / before - 1
                print(f"{f'{name}={value}':32}{case:16} inertia {inertia:+7.2%}, passes {passes:+5.0%}", flush=True)

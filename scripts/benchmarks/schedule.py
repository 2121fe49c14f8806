"""What each constant of the schedule is worth: the inertia and the passes with other values, over those with its own.

python scripts/benchmarks/schedule.py [CONSTANT ...]
"""

import sys
from functools import cache
from unittest import mock

import numpy as np
from workloads import WORKLOADS, contexts, mixture, patches

from kmeans_lit import KMeans

# Each is rows, K, the seeds and the most passes.
CASES = {
    "patches": (patches, 256, 2, 300),
    "one of patches": (patches, 256, 3, 1),
    "contexts": (lambda: contexts()[:125_000], 2048, 1, 300),
    "one of contexts": (lambda: contexts()[:125_000], 2048, 1, 1),
    "tokens": (*WORKLOADS["tokens"], 1, 300),
    "one of tokens": (*WORKLOADS["tokens"], 1, 1),
    "few rows": (lambda: contexts()[:3000], 1024, 3, 300),
    "small": (lambda: mixture(3000, 4, 60), 40, 6, 300),
    "sampled": (lambda: mixture(100_000, 4, 60), 20, 6, 300),
}
TRIED = {
    "core.schedule.WINDOW": ((0.6, 2.4), ("tokens", "one of tokens", "patches")),
    "core.schedule.COLDEST": ((0.02, 0.5), ("tokens", "patches")),
    "core.schedule.MEMORY_PASSES": ((0.25, 1), ("contexts", "one of contexts")),
    "core.schedule.MEMORY_ROWS": ((0,), ("few rows",)),
    "core.schedule.RELOCATION_INTERVAL": ((2,), ("tokens", "one of tokens")),
    "core.schedule.PLANNED_PASSES": ((4, 14), ("tokens", "contexts")),
    "core.schedule.LEAST_WINDOWS": ((0,), ("few rows",)),
    "data.batch_plan.STEPS_PER_WINDOW": ((1, 6), ("tokens", "one of tokens")),
    "core.init.start.LEAST_TWO_LEVEL_K": ((10**9,), ("one of patches", "one of contexts")),
    "core.init.start.FREE_WORK": ((2**20,), ("small", "sampled")),
    "core.init.start.FULL_SEARCH": ((2,), ("patches",)),
    "core.init.start.MOST_RESTARTS": ((0,), ("small",)),
    "core.init.seeding.ITERATIONS": ((1, 10), ("one of contexts",)),
    "core.init.seeding.SKETCH_WIDTH": ((10**9,), ("one of contexts", "one of tokens")),
    "core.routing.MOST_SCORED": ((0,), ("contexts",)),
}


def measure(case: str) -> np.ndarray:
    load, k, seeds, limit = CASES[case]
    rows = load()
    fits = [KMeans(k, max_iter=limit, random_state=seed).fit(rows) for seed in range(seeds)]
    return np.mean([(fit.inertia_, fit.n_iter_) for fit in fits], axis=0)


if __name__ == "__main__":
    usual = cache(measure)
    for path, (values, cases) in TRIED.items():
        name = path.rpartition(".")[2]
        for value in values if name in sys.argv or len(sys.argv) == 1 else ():
            for case in cases:
                before = usual(case)
                with mock.patch(f"kmeans_lit.{path}", value):
                    inertia, passes = measure(case) / before - 1
                print(f"{f'{name}={value}':32}{case:16} inertia {inertia:+7.2%}, passes {passes:+5.0%}", flush=True)

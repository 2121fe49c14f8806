"""One pass over a stream that is sorted, drifts or is steady, beside MiniBatchKMeans.partial_fit on the same chunks."""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.datasets import make_blobs
from workloads import exact_inertia, pixels

from kmeans_lit import KMeans

ROWS, WIDTH, CHUNK, SEEDS = 100_000, 16, 1000, 3


def streams() -> dict[str, tuple[np.ndarray, int]]:
    rng, clock = np.random.default_rng(0), np.linspace(0, 1, ROWS)[:, None]
    blobs, cloud = make_blobs(ROWS, WIDTH, centers=50, shuffle=False, random_state=0)[0], rng.normal(size=(ROWS, WIDTH))
    return {
        "blobs, sorted by cluster": (blobs, 50),
        "blobs, all drifting": (rng.permutation(blobs) + 10 * clock, 100),
        "one cloud, drifting": (cloud + 20 * clock, 20),
        "pixels, in the photos' order": (pixels(), 64),
        "one cloud, shrinking": (cloud * (3 - 2.8 * clock), 50),
        "blobs, steady": (rng.permutation(blobs), 100),
    }


def one_pass(estimator: Callable[..., Any], rows: np.ndarray, k: int, seed: int) -> float:
    model = estimator(k, random_state=seed)
    for start in range(0, len(rows), CHUNK):
        model.partial_fit(rows[start : start + CHUNK])
    return exact_inertia(rows, model.cluster_centers_)[0]


if __name__ == "__main__":
    print(f"{'Inertia over a whole fit':40}{'kmeans_lit':>12}{'MiniBatchKMeans':>17}")
    for name, (rows, k) in streams().items():
        whole = exact_inertia(rows, KMeans(k, random_state=0).fit(rows).cluster_centers_)[0]
        ours, theirs = (
            statistics.median(one_pass(estimator, rows, k, seed) for seed in range(SEEDS)) / whole
            for estimator in (KMeans, MiniBatchKMeans)
        )
        print(f"{f'{name}, K={k}':40}{ours:12.3f}{theirs:17.3f}", flush=True)

"""One Lloyd pass, beside scikit-learn's and faiss's, with equal threads.

Every library starts from the same centers and uses all rows. A pass is the difference between a long and a short
fit, over the difference in passes, so that set-up cancels; each fit is the best of a few, taken in turns.
"""

import time
from collections.abc import Callable

import faiss
import numpy as np
import sklearn.cluster
import torch
from fitters import warn_of_slow_blas
from threadpoolctl import threadpool_limits

from kmeans_lit import KMeans

# Rows, columns, K and passes.
SHAPES = [
    (1_000_000, 3, 8, 60),
    (1_000_000, 3, 64, 40),
    (500_000, 20, 16, 40),
    (500_000, 20, 100, 30),
    (200_000, 128, 1024, 8),
    (50_000, 768, 1024, 5),
]
SHORT, REPEATS = 1, 3


def ours(rows: np.ndarray, start: np.ndarray, passes: int) -> int:
    return KMeans(len(start), init=start, algorithm="lloyd", max_iter=passes, tol=0).fit(rows).n_iter_


def scikit_learn(rows: np.ndarray, start: np.ndarray, passes: int) -> int:
    return sklearn.cluster.KMeans(len(start), init=start, max_iter=passes, tol=0).fit(rows).n_iter_


def with_faiss(rows: np.ndarray, start: np.ndarray, passes: int) -> int:
    model = faiss.Kmeans(rows.shape[1], len(start), niter=passes, max_points_per_centroid=len(rows))
    model.train(rows, init_centroids=start)
    return len(model.obj)


def milliseconds_per_pass(fits: list[Callable], rows: np.ndarray, k: int, long: int) -> list[float]:
    best = np.full((len(fits), 2), np.inf)
    passes = np.zeros_like(best)
    for _ in range(REPEATS):
        for library, fit in enumerate(fits):
            for length, asked in enumerate((SHORT, SHORT + long)):
                began = time.perf_counter()
                passes[library, length] = fit(rows, rows[:k].copy(), asked)
                best[library, length] = min(best[library, length], time.perf_counter() - began)
    return (1000 * np.diff(best) / np.diff(passes))[:, 0].tolist()


def main() -> None:
    warn_of_slow_blas()
    threads = torch.get_num_threads()
    faiss.omp_set_num_threads(threads)
    print(f"{threads} threads, ms per pass{'kmeans_lit':>18}{'scikit-learn':>14}{'faiss':>9}{'speed-up':>10}")
    with threadpool_limits(threads):
        for count, width, k, long in SHAPES:
            rows = np.random.default_rng(0).standard_normal((count, width), np.float32)
            mine, *peers = milliseconds_per_pass([ours, scikit_learn, with_faiss], rows, k, long)
            shape = f"{count:,} x {width}, K={k}"
            print(f"{shape:30}{mine:10.1f}{peers[0]:14.1f}{peers[1]:9.1f}{min(peers) / mine:9.2f}x", flush=True)


if __name__ == "__main__":
    main()

"""The recall of an IVF index from balanced centers, beside e-means's balanced ones and faiss's own.

python scripts/benchmarks/indexes.py [contexts:1024 contexts:4096 patches:1024 ...]
"""

import sys
import time
from collections.abc import Callable

import faiss
import numpy as np
from faiss.contrib.e_means import NumpyEmeansBalanced
from workloads import WORKLOADS

from kmeans_lit import KMeans

ROWS, QUERIES, NEIGHBORS = 100_000, 16_000, 10
SCANNED = 200, 500, 1500


def plain_faiss(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
    model = faiss.Kmeans(rows.shape[1], k, seed=seed, min_points_per_centroid=1)
    model.train(rows)
    return model.centroids


# Each with the number of seeds that it gets.
FITS: dict[str, tuple[Callable[[np.ndarray, int, int], np.ndarray], int]] = {
    "balanced": (lambda rows, k, seed: KMeans(k, balance=True, random_state=seed).fit(rows).cluster_centers_, 3),
    "unbalanced": (lambda rows, k, seed: KMeans(k, random_state=seed).fit(rows).cluster_centers_, 1),
    "e-means": (lambda rows, k, seed: NumpyEmeansBalanced(rows.shape[1], k, seed=seed).train(rows)[0], 1),
    "faiss": (plain_faiss, 1),
}


def judge(centers: np.ndarray, rows: np.ndarray, queries: np.ndarray, neighbors: np.ndarray) -> list[float]:
    """Return the imbalance, and the recall at each number of rows that the mean query scans.

    An IVFFlat index finds a neighbor exactly if it probes that neighbor's list. Recall is interpolated between nprobes.
    """
    quantizer, k = faiss.IndexFlatL2(rows.shape[1]), len(centers)
    quantizer.add(centers)
    lists = quantizer.assign(rows, 1)[:, 0]
    sizes, probed = np.bincount(lists, minlength=k), quantizer.assign(queries, min(k, 128))
    scanned = sizes[probed].mean(0).cumsum()
    recalls = (probed[:, :, None] == lists[neighbors][:, None]).mean((0, 2)).cumsum()
    return [k * np.square(sizes / len(rows)).sum(), *np.interp(SCANNED, [0, *scanned], [0, *recalls])]


def main() -> None:
    for case in sys.argv[1:] or ["contexts:1024", "contexts:4096", "patches:1024", "tokens:512"]:
        name, k = case.split(":")
        whole = np.random.default_rng(0).permutation(WORKLOADS[name][0]())
        queries, rows = np.split(whole[: QUERIES + ROWS], [min(QUERIES, len(whole) // 7)])
        neighbors = faiss.knn(queries, rows, NEIGHBORS)[1]
        KMeans(int(k), max_iter=1).fit(rows)  # loads the kernels
        for label, (fit, seeds) in FITS.items():
            figures = []
            for seed in range(seeds):
                began = time.perf_counter()
                centers = fit(rows, int(k), seed)
                figures.append([time.perf_counter() - began, *judge(centers, rows, queries, neighbors)])
            seconds, imbalance, *recalls = np.mean(figures, 0)
            found = ", ".join(f"{recall:.4f} at {count}" for recall, count in zip(recalls, SCANNED, strict=True))
            print(f"{case}, {label}: {seconds:.2f} s, imbalance {imbalance:.2f}, recall {found}", flush=True)


if __name__ == "__main__":
    main()

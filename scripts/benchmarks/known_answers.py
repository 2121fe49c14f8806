"""How often the defaults find the known answer: on `blobs`, on iris, and on the SIPU sets if their folder is given.

The folder holds NAME.data.gz and NAME.labels0.gz, from the repository gagolews/clustering-data-v1.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sklearn.cluster
from fitters import bkmeans, ours
from scipy.spatial.distance import cdist
from workloads import exact_inertia

from kmeans_lit.config import DataConfig, TrainConfig
from kmeans_lit.io import open_builtin
from kmeans_lit.runs.jobs import train

# The lowest inertia that scikit-learn with restarts or Breathing k-means reached.
BEST_KNOWN = {
    "s1": 8.91762e12,
    "s3": 1.68898e13,
    "a1": 1.21463e10,
    "a3": 2.89384e10,
    "unbalance": 2.14492e11,
    "r15": 108.619,
    "birch1": 9.27735e13,
}


def on_blobs() -> None:
    rows, fit = open_builtin(DataConfig("blobs")).features.read(np.array([0]), np.array([400])), ours()
    best = sklearn.cluster.KMeans(4, n_init=100, random_state=0).fit(rows).inertia_
    worst = max(exact_inertia(rows, fit(rows, 4, seed))[0] for seed in range(100))
    print(f"blobs, K=4, 100 seeds: the worst inertia is {worst / best:.6f} of the best known", flush=True)


def on_iris() -> None:
    accuracies = []
    for seed in range(200):
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            data, quiet = DataConfig("iris", holdout=0.3), {"enable_progress_bar": False}
            accuracies.append(train(TrainConfig(k=3, seed=seed, out=out, data=data, trainer=quiet))["accuracy"])
    print(f"iris, 30% held out, 200 seeds: mean accuracy {statistics.mean(accuracies):.2%}", flush=True)


def on_sipu(folder: Path) -> None:
    for name, best in BEST_KNOWN.items():
        rows, truth = (np.loadtxt(folder / f"{name}.{part}.gz") for part in ("data", "labels0"))
        means = np.stack([rows[truth == cluster].mean(0) for cluster in np.unique(truth)])
        fits = {"kmeans_lit": ours(), "bkmeans": bkmeans()} if name == "birch1" else {"kmeans_lit": ours()}
        for method, fit in fits.items():
            found, worst, seconds = 0, 0.0, []
            for seed in range(10):
                began = time.perf_counter()
                centers = fit(rows, len(means), seed)
                seconds.append(time.perf_counter() - began)
                gaps = cdist(centers, means)
                found += len(set(gaps.argmin(0))) == len(set(gaps.argmin(1))) == len(means)
                worst = max(worst, exact_inertia(rows, centers)[0] / best)
            print(
                f"{name:10}{method:11} every cluster in {found} of 10 seeds, worst inertia {worst:.5f}, "
                f"{statistics.median(seconds):.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    on_blobs()
    if len(sys.argv) > 1:
        on_sipu(Path(sys.argv[1]))
    on_iris()

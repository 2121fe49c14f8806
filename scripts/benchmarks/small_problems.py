"""`kmeans` on many small problems and on one long column, beside flash1dkmeans, kmeans1d and scikit-learn.

Each time is the best of three, taken in turns after a warm-up, and includes the labels. kmeans1d, which is exact, runs
once, on every 16th row. Errors are measured again in float64, from each library's centers and labels.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import flash1dkmeans
import kmeans1d
import numpy as np
import sklearn.cluster
from drop_in import best_seconds
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from kmeans_lit import KMeans, kmeans


def ours(rows: np.ndarray, k: int) -> list:
    return list(zip(*kmeans(rows, k)[:2], strict=True))


def flash(rows: np.ndarray, k: int) -> list:
    return [flash1dkmeans.kmeans_1d(some[:, 0], k) for some in rows]


def exact(rows: np.ndarray, k: int) -> list:
    return [kmeans1d.cluster(some[:, 0], k)[::-1] for some in rows]


def estimator(library: type, rows: np.ndarray, k: int) -> list:
    models = (library(k, random_state=0).fit(some) for some in rows)
    return [(model.cluster_centers_, model.labels_) for model in models]


def errors(rows: np.ndarray, found: list) -> np.ndarray:
    chosen = np.stack([np.asarray(centers, float)[labels] for centers, labels in found])
    return np.square(rows - chosen.reshape(rows.shape)).sum((1, 2))


def compare(clock: Callable, name: str, rows: np.ndarray, k: int, mine: Callable, peer: Callable, goal: float) -> None:
    found: dict[Callable, list] = {}
    own, other = best_seconds(clock, 3, *(lambda fit=fit: found.update({fit: fit(rows, k)}) for fit in (mine, peer)))
    ratio = errors(rows, found[mine]).sum() / errors(rows, found[peer]).sum()
    print(f"{name:62}{own:8.3f}{other:8.3f}{own / other:8.2f}{goal:8.2f}{ratio:13.7f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    report = partial(compare, time.process_time if parser.parse_args().cpu_time else time.perf_counter)
    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as weights:
        layer = np.ascontiguousarray(weights.get_tensor("h.5.mlp.c_fc.weight").T)
    print(f"{'seconds':62}{'ours':>8}{'theirs':>8}{'ratio':>8}{'goal':>8}{'error ratio':>13}")
    report("c_fc's 3,072 rows of 768, K=16, beside flash1dkmeans", layer[..., None], 16, ours, flash, 1.5)
    column = layer.reshape(1, -1, 1)[:, : 10**6]
    for k in (16, 256):
        report(f"A million of its values, K={k}, beside flash1dkmeans", column, k, ours, flash, 2)
        report("The same through KMeans", column, k, partial(estimator, KMeans), flash, 2)
    blocks = np.random.default_rng(0).standard_normal((2000, 256, 8), np.float32)
    loop = partial(estimator, sklearn.cluster.KMeans)
    report("2,000 Gaussian problems of 256 x 8, K=16, beside scikit-learn", blocks, 16, ours, loop, 1 / 3)
    some = layer[::16, :, None]
    gaps = errors(some, ours(some, 16)) / errors(some, exact(some, 16)) - 1
    print(f"A row's error differs from kmeans1d's by at most {abs(gaps).max():.1e} of it.")


if __name__ == "__main__":
    main()

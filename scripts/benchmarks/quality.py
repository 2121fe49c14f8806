"""Inertia against time, beside other libraries with their defaults, on the fitted rows and on unseen ones.

python scripts/benchmarks/quality.py [--workloads pixels patches ...] [--methods ...] [--plot FILE]
"""

import argparse
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
from fitters import FITTERS
from matplotlib.figure import Figure
from workloads import WORKLOADS, exact_inertia, mixture

# Where these take many minutes.
TOO_SLOW = {
    "patches": ("bkmeans", "torchgmm"),
    "contexts": ("scikit-learn KMeans", "MiniBatchKMeans", "superkmeans, 8 bits"),
}
LEAST_COLUMNS = {"faiss.SuperKmeans": 32, "superkmeans, 8 bits": 32, "QGKMeans": 64}
CURVES = {
    "kmeans_lit": ("kmeans_lit, 1 epoch", *(f"kmeans_lit, {epochs} epochs" for epochs in (2, 3, 4, 5)), "kmeans_lit"),
    "e-means": ("e-means, 1 epoch", "e-means, 2 epochs", "e-means", "e-means, 25 epochs"),
}
UNSEEN_SHARE = 0.075


class Result(NamedTuple):
    seconds: float
    inertia: float
    unseen: float  # the inertia of the rows that were not fitted
    empty: int
    start_up: float
    seeds: int


def split(workload: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to fit, and the others."""
    rows = WORKLOADS[workload][0]()
    unseen = np.random.default_rng(0).random(len(rows)) < UNSEEN_SHARE
    return rows[~unseen], rows[unseen]


def serve(method: str, workload: str, seeds: int, pipe: Connection) -> None:
    """Fit in a process of its own, so that no library meets another's threads."""
    rows, k, small = split(workload)[0], WORKLOADS[workload][1], mixture(20_000, 64, 8)
    began = time.perf_counter()
    fit = FITTERS[method]()
    fit(small[: 2000 if method in ("bkmeans", "torchgmm") else None], 40, 0)
    if method.startswith("kmeans_lit"):  # Numba loads or compiles each path on first use
        fit(np.ascontiguousarray(rows[: 16 * k]), k, 0)
    pipe.send(time.perf_counter() - began)
    for seed in range(seeds):
        began = time.perf_counter()
        centers = fit(rows, k, seed)
        pipe.send((time.perf_counter() - began, centers))


def measure(
    method: str, workload: str, rows: np.ndarray, unseen: np.ndarray, options: argparse.Namespace
) -> Result | None:
    """Return the medians over the seeds, or None if a fit outlasts the limit."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=serve, args=(method, workload, options.seeds, theirs))
    process.start()
    theirs.close()
    try:
        start_up, fits = ours.recv(), []
        patience = np.inf if method.startswith(tuple(CURVES)) else options.patience
        while len(fits) < options.seeds and sum(seconds for seconds, _ in fits) < patience:
            if not ours.poll(options.limit):
                return None
            fits.append(ours.recv())
    finally:
        process.kill()
        process.join()
    inertias, empties = zip(*(exact_inertia(rows, centers) for _, centers in fits), strict=True)
    seconds = statistics.median(seconds for seconds, _ in fits)
    on_unseen = statistics.median(exact_inertia(unseen, centers)[0] for _, centers in fits)
    return Result(seconds, statistics.median(inertias), on_unseen, max(empties), start_up, len(fits))


def plot(results: dict[str, dict[str, Result]], path: str) -> None:
    figure, handles = Figure((3.6 * len(results), 4.2), layout="constrained"), {}
    for axes, (workload, by_method) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        yardstick, first = next(iter(by_method.items()))
        points = {name: (one.seconds, one.inertia / first.inertia) for name, one in by_method.items()}
        for (name, methods), color in zip(CURVES.items(), ("crimson", "black"), strict=True):
            line = np.reshape([points[method] for method in methods if method in points], (-1, 2)).T
            (handles[f"{name}, by epochs"],) = axes.plot(*line, "o-", color=color, zorder=4)
        for number, peer in enumerate(name for name in FITTERS if not name.startswith(tuple(CURVES))):
            if peer in points:
                style = {"color": f"C{number + (number > 2)}", "marker": "sX^vD<>P*"[number], "s": 70}
                handles[peer] = axes.scatter(*points[peer], zorder=3, **style)
        axes.set(xscale="log", title=workload, xlabel="seconds", ylabel=f"inertia over that of {yardstick}")
        axes.tick_params(which="minor", labelbottom=False)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["pixels", "patches", "tokens", "contexts"]
    )
    parser.add_argument(
        "--methods", nargs="+", choices=FITTERS, default=list(FITTERS), help="the first is the yardstick"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--limit", type=float, default=180, help="seconds per fit; a slower method is not tried again")
    parser.add_argument(
        "--patience", type=float, default=30, help="seconds after which a slow peer gets no further seed"
    )
    parser.add_argument("--plot", default="quality.png")
    options = parser.parse_args()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(options.threads))

    results: dict[str, dict[str, Result]] = {}
    too_slow: set[str] = set()  # and so not tried on the later, larger workloads
    for workload in options.workloads:
        too_slow.update(TOO_SLOW.get(workload, ()))
        (rows, unseen), k, done = split(workload), WORKLOADS[workload][1], results.setdefault(workload, {})
        print(f"\n{workload}: {len(rows):,} x {rows.shape[1]}, K={k}, {options.threads} threads")
        print(f"{'':24}{'seconds':>9}{'time':>8}{'inertia':>9}{'unseen':>9}{'empty':>7}{'start-up':>10}{'seeds':>7}")
        narrow = {method for method, least in LEAST_COLUMNS.items() if rows.shape[1] < least}
        for method in (method for method in options.methods if method not in too_slow | narrow):
            result = measure(method, workload, rows, unseen, options)
            if result is None:
                too_slow.add(method)
                print(f"{method:24}  over {options.limit:g} s", flush=True)
                continue
            done[method] = result
            reference = next(iter(done.values()))
            print(
                f"{method:24}{result.seconds:9.2f}{result.seconds / reference.seconds:8.3f}"
                f"{result.inertia / reference.inertia:9.4f}{result.unseen / reference.unseen:9.4f}"
                f"{result.empty:7}{result.start_up:9.1f}s{result.seeds:7}",
                flush=True,
            )
    plot(results, options.plot)


if __name__ == "__main__":
    main()

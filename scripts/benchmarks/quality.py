"""Inertia against time, beside other libraries with their defaults.

python scripts/benchmarks/quality.py [--workloads pixels patches tokens] [--methods ...] [--plot FILE]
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

SLOW_PEERS = ("bkmeans", "torchgmm")


class Result(NamedTuple):
    seconds: float
    inertia: float
    empty: int
    start_up: float


def serve(method: str, workload: str, seeds: int, pipe: Connection) -> None:
    """Fit in a process of its own, so that no library meets another's threads."""
    load, k = WORKLOADS[workload]
    rows, small = load(), mixture(20_000, 8, 8)
    began = time.perf_counter()
    fit = FITTERS[method]()
    fit(small, 8, 0)
    pipe.send(time.perf_counter() - began)
    for seed in range(seeds):
        began = time.perf_counter()
        centers = fit(rows, k, seed)
        pipe.send((time.perf_counter() - began, centers))


def measure(method: str, workload: str, rows: np.ndarray, seeds: int, limit: float | None) -> Result | None:
    """Return the medians over the seeds, or None if a fit outlasts `limit`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=serve, args=(method, workload, seeds, theirs))
    process.start()
    theirs.close()
    try:
        start_up, fits = ours.recv(), []
        while len(fits) < seeds:
            if not ours.poll(limit):
                process.kill()
                return None
            fits.append(ours.recv())
    finally:
        process.join()
    inertias, empties = zip(*(exact_inertia(rows, centers) for _, centers in fits), strict=True)
    return Result(
        statistics.median(seconds for seconds, _ in fits), statistics.median(inertias), max(empties), start_up
    )


def plot(results: dict[str, dict[str, Result]], path: str) -> None:
    figure = Figure((4.2 * len(results), 4.2), layout="constrained")
    for axes, (workload, by_method) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        reference = next(iter(by_method.values()))
        for method, result in by_method.items():
            mine = method.startswith("kmeans_lit")
            number = list(FITTERS).index(method)
            style = {"color": "crimson" if mine else f"C{(number + 7) % 10}", "marker": "s*Xo^vD<>"[number], "s": 90}
            axes.scatter(result.seconds, result.inertia / reference.inertia, label=method, zorder=3, **style)
        axes.axhline(1, color="gray", linewidth=0.8)
        axes.set(xscale="log", title=workload, xlabel="seconds", ylabel=f"inertia over {next(iter(by_method))}'s")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["pixels", "patches", "tokens"])
    parser.add_argument(
        "--methods", nargs="+", choices=FITTERS, default=list(FITTERS), help="the first is the yardstick"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--limit", type=float, default=180, help=f"seconds per fit for {' and '.join(SLOW_PEERS)}")
    parser.add_argument("--plot", default="quality.png")
    options = parser.parse_args()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(options.threads))

    results: dict[str, dict[str, Result]] = {}
    too_slow: set[str] = set()  # and so not tried on the later, larger workloads
    for workload in options.workloads:
        load, k = WORKLOADS[workload]
        rows, done = load(), results.setdefault(workload, {})
        print(f"\n{workload}: {len(rows):,} x {rows.shape[1]}, K={k}, {options.threads} threads")
        print(f"{'':24}{'seconds':>9}{'time':>8}{'inertia':>9}{'empty':>7}{'start-up':>10}")
        for method in (method for method in options.methods if method not in too_slow):
            result = measure(method, workload, rows, options.seeds, options.limit if method in SLOW_PEERS else None)
            if result is None:
                too_slow.add(method)
                print(f"{method:24}  over {options.limit:g} s", flush=True)
                continue
            done[method] = result
            reference = next(iter(done.values()))
            print(
                f"{method:24}{result.seconds:9.2f}{result.seconds / reference.seconds:8.3f}"
                f"{result.inertia / reference.inertia:9.4f}{result.empty:7}{result.start_up:9.1f}s",
                flush=True,
            )
    plot(results, options.plot)


if __name__ == "__main__":
    main()

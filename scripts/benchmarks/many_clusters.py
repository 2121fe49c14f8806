"""What a large K costs: how time grows with it, exact labels, two processes, and a quarter of a million clusters.

python scripts/benchmarks/many_clusters.py [growth] [labels] [processes] [huge] [--folder DIR]
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from subprocess import run
from typing import Any

import numpy as np
from fitters import warn_of_slow_blas
from scale import command, main, peak_megabytes
from workloads import WORKLOADS, contexts, mixture

from kmeans_lit import KMeans

HUGE_ROWS, HUGE_WIDTH, HUGE_K, SHARDS = 4_000_000, 64, 262_144, 8

PEER = """
import sys, pathlib, numpy as np, superkmeans
folder = pathlib.Path(sys.argv[1])
rows = np.concatenate([np.load(shard) for shard in sorted(folder.glob("rows/*.npy"))])
model = superkmeans.SuperKMeans(int(sys.argv[2]), rows.shape[1])
np.save(folder / "centers.npy", centers := model.train(rows))
np.save(folder / "labels.npy", model.assign(rows, centers))
"""

# The train command, with clocks on its start, its steps and their all-reduce.
CLOCKED = """
import collections, os, sys, time
from kmeans_lit.cli import main
from kmeans_lit.core import fitter
from kmeans_lit.parallel.distributed import World

spent, inside = collections.Counter(), []

def clock(owner, name):
    def timed(*args, work=getattr(owner, name), **options):
        inside.append(name)
        began, result = time.perf_counter(), work(*args, **options)
        spent[" in ".join(reversed(inside))] += time.perf_counter() - began
        inside.pop()
        return result
    setattr(owner, name, timed)

clock(fitter, "choose_centers"), clock(fitter.Fitter, "learn"), clock(World, "all_reduce")
main(sys.argv[1:])
if os.environ.get("LOCAL_RANK", "0") == "0":
    print(f"seeding {spent['choose_centers']:.2f} s, steps {spent['learn']:.2f} s", end="", file=sys.stderr)
    print(f", of which all-reduce and waiting {spent['all_reduce in learn']:.2f} s", file=sys.stderr)
"""


def seconds(work: Callable[..., Any], *arguments: Any, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def growth(folder: Path) -> None:
    rows = np.random.default_rng(0).standard_normal((200_000, 3), np.float32)
    small, large = (seconds(KMeans(k, random_state=0).fit, rows) for k in (2000, 20_000))
    print(f"200,000 x 3: {small:.2f} s at K=2,000 and {large:.2f} s at K=20,000: {large / small:.1f}x")


def labels(folder: Path) -> None:
    import faiss

    warn_of_slow_blas()
    for name in ("pixels", "patches", "tokens", "contexts"):
        rows, k = WORKLOADS[name][0](), WORKLOADS[name][1]
        model = KMeans(k, max_iter=2, random_state=0).fit(rows)
        for n, work in (1, model.predict), (5, partial(model.nearest, n=5)):
            ours, theirs = seconds(work, rows), seconds(faiss.knn, rows, model.cluster_centers_, n)
            print(
                f"{name}, the nearest {n}: {ours:.3f} s, and faiss.knn {theirs:.3f} s: {ours / theirs:.2f}", flush=True
            )


def processes(folder: Path) -> None:
    np.save(folder / "rows.npy", contexts())
    (script := folder / "clocked.py").write_text(CLOCKED)
    for devices in (1, 2):
        options = "k=4096", f"data.path={folder / 'rows.npy'}", f"trainer.devices={devices}", "trainer.max_epochs=6"
        arguments = [sys.executable, script, "train", *command(folder / str(devices), *options)[2:]]
        clocks = run(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True, text=True)
        inertia = json.loads((folder / f"{devices}/summary.json").read_text())["inertia"]
        print(f"contexts, six epochs, {devices} x one thread: {clocks.stderr.strip()}; inertia {inertia:.5g}")


def huge(folder: Path) -> None:
    """Brute force in float64 would take hours, so inertia is that of each library's labels, which a sample checks."""
    rows = mixture(HUGE_ROWS, HUGE_WIDTH, 1000)
    (folder / "rows").mkdir()
    for number, shard in enumerate(np.split(rows, SHARDS)):
        np.save(folder / f"rows/{number}.npy", shard)
    runs = {
        "kmeans_lit": (folder / "out", command(folder / "out", f"k={HUGE_K}", f"data.path={folder / 'rows'}")),
        "superkmeans": (folder, [sys.executable, "-c", PEER, folder, str(HUGE_K)]),
    }
    for name, (out, arguments) in runs.items():
        began, peak = time.perf_counter(), peak_megabytes(arguments)
        spent, centers, found = time.perf_counter() - began, np.load(out / "centers.npy"), np.load(out / "labels.npy")
        centers, some = centers.astype(np.float64), slice(None, None, HUGE_ROWS // 500)
        parts = zip(np.split(rows, 100), np.split(found, 100), strict=True)
        inertia = sum(np.square(part - centers[part_labels]).sum() for part, part_labels in parts)
        wrong = (np.argmin(np.square(centers).sum(1) - 2 * rows[some] @ centers.T, axis=1) != found[some]).sum()
        print(
            f"{name:12}{spent:6.0f} s, peak {peak:5.0f} MB, inertia {inertia:.5g}, "
            f"{HUGE_K - len(np.unique(found))} empty clusters, {wrong} of 500 labels not the nearest",
            flush=True,
        )


if __name__ == "__main__":
    main(__doc__, growth, labels, processes, huge)

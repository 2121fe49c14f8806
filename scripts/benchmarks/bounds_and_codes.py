"""Size bounds against k-means-constrained and from a stream, and codebooks against faiss.

python scripts/benchmarks/bounds_and_codes.py [constrained] [streamed] [codebooks] [--folder DIR]
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scale import command, main, peak_megabytes, write
from workloads import contexts, patches, pixels

from kmeans_lit import KMeans, Quantizer

SOME_ROWS, SOME_K = 20_000, 50
STREAMED, STREAMED_WIDTH = ((2_000_000, 1024), (8_000_000, 1024), (2_000_000, 8192)), 64  # rows and K
TRAINING_ROWS = 200_000  # of contexts. The others are unseen.


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def error(rows: np.ndarray, reconstructed: np.ndarray) -> float:
    return float(np.square(rows - reconstructed.astype(np.float64)).sum())


def constrained(folder: Path) -> None:
    """By default k-means-constrained keeps the best of ten starts. Single ones are timed here."""
    from k_means_constrained import KMeansConstrained

    for workload, slack in ((patches, 0.05), (contexts, 0.05), (pixels, 0)):
        least, most = (round(share * SOME_ROWS / SOME_K) for share in (1 - slack, 1 + slack))
        rows = (whole := workload())[np.sort(np.random.default_rng(0).choice(len(whole), SOME_ROWS, replace=False))]
        KMeans(SOME_K, min_size=least, max_size=most).fit(rows)  # loads the kernels
        for name, models in {
            "kmeans_lit": [KMeans(SOME_K, min_size=least, max_size=most, random_state=seed) for seed in range(3)],
            "k-means-constrained": [KMeansConstrained(SOME_K, least, most, n_init=1, random_state=s) for s in range(3)],
        }.items():
            seconds = [timed(model.fit, rows)[1] for model in models]
            inertias = [error(rows, model.cluster_centers_[model.labels_]) for model in models]
            sizes = np.array([np.bincount(model.labels_) for model in models])
            print(
                f"{workload.__name__}, {name}, {len(models)} fits: inertia {min(inertias):.6g} to {max(inertias):.6g}, "
                f"{np.mean(seconds):.2f} s each, sizes {sizes.min()} to {sizes.max()}",
                flush=True,
            )


def streamed(folder: Path) -> None:
    for rows, k in STREAMED:
        path = write(folder / "rows.npy", rows, STREAMED_WIDTH)
        least, most = int(np.ceil(0.9 * rows / k)), int(1.1 * rows / k)
        for name, bounds in {"unbounded": [], "bounded": [f"model.min_size={least}", f"model.max_size={most}"]}.items():
            out = folder / f"{name}-{rows}-{k}"
            peak, seconds = timed(peak_megabytes, command(out, f"k={k}", f"data.path={path}", *bounds))
            summary, sizes = json.loads((out / "summary.json").read_text()), np.bincount(np.load(out / "labels.npy"))
            print(
                f"{rows:,} rows, K={k}, {name}: {seconds:.1f} s, {summary['seconds']:.1f} s after the imports, "
                f"{peak:.0f} MB, {summary['epochs']} epochs, inertia {summary['inertia']:.5g}, "
                f"sizes {sizes.min()} to {sizes.max()} for bounds of {least} to {most}",
                flush=True,
            )


def codebooks(folder: Path) -> None:
    """Both libraries train on the same rows and encode them."""
    import faiss

    seen, unseen = np.split(contexts(), [TRAINING_ROWS])
    residual, product = faiss.ResidualQuantizer(384, 3, 8), faiss.ProductQuantizer(384, 16, 8)
    residual.max_beam_size = 1
    for options, peer in (({"levels": 3}, residual), ({"parts": 16}, product)):
        Quantizer(256, max_iter=1, **options).fit(seen[:5000])  # loads the kernels
        ours = Quantizer(256, random_state=0, **options)
        seconds = timed(ours.fit_transform, seen)[1]
        theirs = timed(peer.train, seen)[1] + timed(peer.compute_codes, seen)[1]
        ratio = error(unseen, ours.inverse_transform(ours.transform(unseen))) / error(
            unseen, peer.decode(peer.compute_codes(unseen))
        )
        print(f"{options}: {ratio:.4f} of faiss's error on unseen rows, in {seconds:.1f} s against {theirs:.1f} s")


if __name__ == "__main__":
    main(__doc__, constrained, streamed, codebooks)

"""results.duplicates on real runs of scripts/train.py: against brute force, against semhash, and its memory.

python scripts/benchmarks/near_copies.py [recall] [speed] [memory] [--folder DIR]
`speed` needs `pip install semhash`.
"""

import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scale import command, main, peak_megabytes
from workloads import contexts, patches

TILE = 1000


def units(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def with_copies(rows: np.ndarray, total: int, least: float = 0.95) -> np.ndarray:
    """Return shuffled unit vectors, of which a tenth are copies at similarities of about `least` to 1."""
    rng = np.random.default_rng(0)
    rows = units(rows[: total - total // 10])
    copied = rows[rng.integers(len(rows), size=total // 10)]
    angles = np.arccos(rng.uniform(least, 1, (len(copied), 1)))
    copies = np.cos(angles) * copied + np.sin(angles) * units(rng.standard_normal(copied.shape))
    return rng.permutation(np.vstack([rows, units(copies).astype(np.float32)]))


def noise(rows: int, width: int) -> np.ndarray:
    """It has no clusters, so that any border between them parts as many copies as can be."""
    return np.random.default_rng(1).standard_normal((rows, width), np.float32)


def save(rows: np.ndarray, folder: Path) -> list[str]:
    """Write Parquet shards with an id and a random quality, and return the options that read them."""
    shutil.rmtree(corpus := folder / "corpus", ignore_errors=True)
    corpus.mkdir()
    for top in range(0, len(rows), 50_000):
        shard = rows[top : top + 50_000]
        columns = {
            "id": [f"doc-{row:07}" for row in range(top, top + len(shard))],
            "quality": np.random.default_rng(top).random(len(shard)),
            "embedding": pa.FixedSizeListArray.from_arrays(shard.ravel(), rows.shape[1]),
        }
        pq.write_table(pa.table(columns), corpus / f"{top:09}.parquet", row_group_size=10_000, use_dictionary=False)
    return [f"data.path={corpus}", f"data.cache_dir={folder / 'cache'}", "results.keep_by=quality"]


def marks(folder: Path, *options: str) -> np.ndarray:
    shutil.rmtree(out := folder / "out", ignore_errors=True)
    subprocess.run(command(out, *options), check=True, stdout=subprocess.DEVNULL)
    return np.load(out / "duplicate_of.npy")


def pairs_left(kept: np.ndarray, threshold: float) -> int:
    """Products in float32 find the candidates, and float64 decides."""
    pairs = 0
    for top in range(0, len(kept), TILE):
        products = kept[top : top + TILE] @ kept[: top + TILE].T
        products[:, top:] = np.tril(products[:, top:], -1)
        for at in np.flatnonzero(products.max(1) > threshold - 1e-4):
            others = kept[: top + TILE][products[at] > threshold - 1e-4]
            pairs += int((units(others.astype(float)) @ units(kept[[top + at]].astype(float)).T > threshold).sum())
    return pairs


def judged(rows: np.ndarray, originals: np.ndarray, threshold: float) -> str:
    dropped = np.flatnonzero(originals >= 0)
    cosines = (units(rows[dropped].astype(float)) * units(rows[originals[dropped]].astype(float))).sum(1)
    wrong = ((cosines < threshold - 1e-12) | (originals[originals[dropped]] >= 0)).sum()
    left = pairs_left(rows[originals < 0], threshold)
    return f"{len(dropped):7,} dropped, {wrong} wrongly; {left:,} pairs left, {left / len(dropped):.3%} of the dropped"


def recall(folder: Path) -> None:
    centered = (photos := patches()) - photos.mean(0)
    for name, base, total, threshold, options in (
        ("contexts", contexts(), 100_000, 0.8, "k=1"),
        ("contexts", contexts(), 100_000, 0.9, "k=4"),
        ("contexts", contexts(), 100_000, 0.95, "k=1000 model.distance=cosine"),
        ("contexts", contexts(), 100_000, 0.99, "k=100"),
        ("contexts", contexts(), 250_000, 0.95, "k=4"),
        ("patches", centered, 250_000, 0.999, "k=4"),
        ("noise", noise(200_000, 128), 200_000, 0.95, "k=4"),
        ("noise", noise(200_000, 128), 200_000, 0.8, "k=4"),
    ):
        rows = with_copies(base, total, threshold)
        found = marks(folder, *save(rows, folder), f"results.duplicates={threshold}", *options.split())
        print(f"{name:8} {total:,} at {threshold:<5} {options:28} {judged(rows, found, threshold)}", flush=True)


def speed(folder: Path) -> None:
    """Ours starts Python, reads Parquet, clusters and writes every result. semhash has the vectors in memory."""
    from semhash import SemHash

    rows = with_copies(contexts(), 250_000)
    options, began = save(rows, folder), time.perf_counter()
    found = marks(folder, *options, "k=1000", "model.distance=cosine", "results.duplicates=0.95")
    print(f"ours    {time.perf_counter() - began:5.1f} s, {(found >= 0).sum():,} dropped", flush=True)
    names, began = list(map(str, range(len(rows)))), time.perf_counter()
    kept = SemHash.from_embeddings(rows, names, model=None).self_deduplicate(0.95).selected
    print(f"semhash {time.perf_counter() - began:5.1f} s, {len(rows) - len(kept):,} dropped")


def memory(folder: Path) -> None:
    for name, rows in (
        ("distinct", with_copies(noise(100_000, 64), 100_000)),
        ("distinct", with_copies(noise(1_000_000, 64), 1_000_000)),
        ("identical", np.ones((1_000_000, 64), np.float32)),
    ):
        shutil.rmtree(out := folder / "out", ignore_errors=True)
        options, began = save(rows, folder), time.perf_counter()
        peak = peak_megabytes(command(out, *options, "k=1", "results.duplicates=0.95"))
        print(f"{len(rows):>9,} {name:9} rows: peak {peak:4.0f} MB, {time.perf_counter() - began:4.0f} s", flush=True)


if __name__ == "__main__":
    main(__doc__, recall, speed, memory)

"""The memory that result tables and unique codes take in real commands, and the speed of the n nearest centers.

python scripts/benchmarks/result_files.py [tables] [codes] [nearest] [--folder DIR]
`tables` and `codes` take up to 4 GB in the folder.
"""

import shutil
import sys
import time
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from scale import TRAIN, command, main, peak_megabytes
from workloads import mixture

from kmeans_lit import KMeans
from kmeans_lit.core.evaluate.nearest import nearest_centers

SHARD_ROWS = 1_000_000


def write_corpus(folder: Path, rows: int, identical: float = 0) -> None:
    """Nine rows in ten lie in one blob, and the ids are 24 characters long. A share of the rows is `identical`."""
    rng = np.random.default_rng(0)
    for top in range(0, rows, SHARD_ROWS):
        blobs = rng.choice(4, (SHARD_ROWS, 1), p=[0.91, 0.03, 0.03, 0.03])
        vectors = (100 * blobs + rng.standard_normal((SHARD_ROWS, 4))).astype(np.float32)
        vectors[: int(identical * SHARD_ROWS)] = 0
        numbers = pc.utf8_lpad(pa.array(np.arange(top, top + SHARD_ROWS)).cast(pa.string()), 18, "0")
        ids = pc.binary_join_element_wise("@user/", numbers, "")
        table = pa.table({"id": ids, "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 4)})
        pq.write_table(table, folder / f"{top:09}.parquet")


def check_members(folder: Path, rows: int) -> None:
    seen, last = np.zeros(rows, bool), np.array([-1j])
    for part in sorted(folder.iterdir()):
        table = pq.read_table(part)
        keys = np.append(last, table["cluster"].to_numpy() + 1j * table["distance"].to_numpy().astype(float))
        assert (keys[:-1] <= keys[1:]).all() and pc.utf8_slice_codeunits(table["id"], 6).cast("int64") == table["row"]
        seen[table["row"].to_numpy()], last = True, keys[-1:]
    assert seen.all()


def tables(folder: Path) -> None:
    for rows in (2_000_000, 20_000_000):
        (corpus := folder / "run/corpus").mkdir(parents=True)
        write_corpus(corpus, rows)
        options = "k=4", f"data.path={corpus}", f"data.cache_dir={folder / 'run/cache'}", "trainer.max_epochs=1"
        began = time.perf_counter()
        peak = peak_megabytes(command(out := folder / "run/out", *options, "results.members=true"))
        print(f"{rows:>12,} rows: peak {peak:5.0f} MB, {time.perf_counter() - began:4.0f} s", flush=True)
        assert pq.read_metadata(out / "labels.parquet").num_rows == rows
        check_members(out / "members", rows)
        shutil.rmtree(folder / "run")


def codes(folder: Path) -> None:
    """Fit 20 million rows, and then give them new codes beside the first. 32 levels do not fit in 64 bits."""
    (corpus := folder / "corpus").mkdir()
    write_corpus(corpus, 20_000_000, identical=0.25)
    options = f"data.path={corpus}", f"data.cache_dir={folder / 'cache'}", "results.unique=true"
    fit, later = folder / "run/fit", folder / "run/later"
    for levels, k in ((3, 256), (32, 2)):
        train = command(fit, f"k={k}", f"model.levels={levels}", "trainer.max_epochs=1")
        predict = [sys.executable, TRAIN.with_name("predict.py"), f"ckpt={fit}/model.ckpt", f"out={later}"]
        for name, arguments in (("train", train), ("predict", [*predict, f"results.taken={fit}/codes.npy"])):
            print(f"{levels} x {k}, {name}: peak {peak_megabytes([*arguments, *options]):5.0f} MB", flush=True)
        files = [np.load(run / "codes.npy", mmap_mode="r") for run in (fit, later)]
        lines = np.concatenate([np.ravel_multi_index(file.T, [k] * levels + [2**26]) for file in files])
        assert len(lines) == 40_000_000 and np.diff(np.sort(lines)).all()
        shutil.rmtree(folder / "run")


def nearest(folder: Path) -> None:
    """faiss ranks by the float32 product alone, and so is not exact."""
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    for width, k, n in ((16, 256, 5), (128, 1024, 10), (384, 4096, 5)):
        rows = mixture(30_000, width, 300)
        model = KMeans(k, init="random", max_iter=1, random_state=0).fit(rows).module_.model
        points = model.points(torch.from_numpy(rows))
        first, began = model.nearest(points), time.process_time()
        nearest_centers(model, points, n, first)
        ours, began = time.process_time() - began, time.process_time()
        faiss.knn(points.numpy(), model.state.centers.numpy(), n)
        ratio = ours / (time.process_time() - began)
        print(
            f"D={width:<4} K={k:<5} n={n:<3} {len(rows) / ours:9,.0f} rows a second, {ratio:.1f}x the time of faiss.knn"
        )


if __name__ == "__main__":
    main(__doc__, tables, codes, nearest)

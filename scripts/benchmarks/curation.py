"""The whole command that curates a corpus: its memory, and its files on two processes and after kills.

python scripts/benchmarks/curation.py [memory] [same_files] [--folder DIR]
"""

import filecmp
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from near_copies import save, with_copies
from scale import command, main, peak_megabytes
from workloads import contexts, mixture

OPTIONS = (
    "k=500", "model.distance=cosine", "model.tree=[100,20]", "results.duplicates=0.95", "results.sample=10000",
    "results.describe=text",
)  # fmt: skip


def corpus(rows: np.ndarray, folder: Path) -> list[str]:
    """Write shards with planted copies and six made-up words a row, and return the command's options."""
    options = save(with_copies(rows, len(rows)), folder)
    words, rng = np.array([f"word{number}" for number in range(5000)]), np.random.default_rng(0)
    for shard in sorted((folder / "corpus").iterdir()):
        table = pq.read_table(shard)
        texts = [" ".join(text) for text in rng.choice(words, (len(table), 6)).tolist()]
        pq.write_table(table.append_column("text", [texts]), shard, row_group_size=10_000, use_dictionary=False)
    return [*options, *OPTIONS]


def memory(folder: Path) -> None:
    for rows in (200_000, 2_000_000):
        shutil.rmtree(out := folder / "out", ignore_errors=True)
        peak = peak_megabytes(command(out, *corpus(mixture(rows, 8, 1000), folder)))
        print(f"{rows:>9,} rows: peak {peak:4.0f} MB", flush=True)


def same_files(folder: Path) -> None:
    options = corpus(contexts()[:60_000], folder)
    subprocess.run(command(folder / "one", *options), check=True, capture_output=True)
    subprocess.run(command(folder / "two", *options, "trainer.devices=2"), check=True, capture_output=True)
    fit = [option for option in options if not option.startswith(("results", "model.tree"))]
    subprocess.run(command(folder / "added", *fit), check=True, capture_output=True)
    added = command(folder / "added", *options, "resume=true", "trainer.devices=2")
    subprocess.run(added, check=True, capture_output=True)
    killed = command(folder / "killed", *options, "resume=true", "checkpoint.every_steps=5")
    for sign in ("checkpoints/*.ckpt", ".kmeans-lit/staging/sample.npy"):  # in training, and among the results
        with subprocess.Popen(killed, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(file.stat().st_size for file in (folder / "killed").glob(sign)):
                time.sleep(0.05)
            process.kill()
    subprocess.run([*killed, "trainer.devices=2"], check=True, capture_output=True)
    names = [file.name for file in (folder / "one").iterdir() if file.suffix in (".npy", ".csv", ".parquet")]
    for name in ("two", "added", "killed"):
        same, other, missing = filecmp.cmpfiles(folder / "one", folder / name, names, shallow=False)
        print(f"{name}: the same in {sorted(same)}, and not in {sorted(other + missing)}")


if __name__ == "__main__":
    main(__doc__, memory, same_files)

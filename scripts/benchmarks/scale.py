"""Memory, streaming, processes and crashes, measured on real runs of scripts/train.py.

python scripts/benchmarks/scale.py [memory] [streaming] [processes] [kills] [--folder DIR]
The inputs take up to 17 GB in the folder, and are deleted afterwards.
"""

import argparse
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lightning.pytorch.loggers import CSVLogger
from workloads import mixture

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning

TRAIN = Path(__file__).parents[1] / "train.py"
BLOCK_CELLS = 2**24


def blocks(rows: int, width: int) -> Iterator[np.ndarray]:
    block = mixture(min(rows, BLOCK_CELLS // width), width, 300)
    for number, start in enumerate(range(0, rows, len(block))):
        yield block[: rows - start] + np.float32(number / 1000)


def write(path: Path, rows: int, width: int) -> Path:
    if path.suffix == ".npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
            for block in blocks(rows, width):
                block.tofile(file)
    else:
        schema = pa.schema({"embedding": pa.list_(pa.float32(), width)})
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for block in blocks(rows, width):
                writer.write_table(pa.table([pa.FixedSizeListArray.from_arrays(block.ravel(), width)], schema=schema))
    return path


def command(out: Path, *options: str) -> list[Any]:
    return [sys.executable, TRAIN, f"out={out}", "trainer.enable_progress_bar=false", *options]


def peak_megabytes(arguments: list[Any]) -> float:
    """Run a command under a small parent, since a child's peak starts at the size of the process that forked it."""
    watch = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", watch, *arguments])) * 1024 / 1e6


def pass_seconds(out: Path) -> float:
    """Return the median time of a run's passes after the first, from its log."""
    seconds = np.genfromtxt(out / "logs/version_0/metrics.csv", delimiter=",", names=True)["seconds"]
    return float(np.median(seconds[1:]))


def memory(folder: Path) -> None:
    for suffix, small, width in ((".npy", 1_562_500, 128), (".parquet", 1_562_500, 128), (".npy", 10_000_000, 2)):
        for rows in (small, 10 * small):
            path, out = write(folder / f"rows{suffix}", rows, width), folder / "out"
            options = "k=256", f"data.path={path}", f"data.cache_dir={folder / 'cache'}", "trainer.max_epochs=2"
            peak = peak_megabytes(command(out, *options))
            print(
                f"{suffix:9}{rows:>12,} x {width:<4} peak {peak:5.0f} MB, {pass_seconds(out):6.2f} s a pass", flush=True
            )
            path.unlink()
            for made in (out, folder / "cache"):
                shutil.rmtree(made, ignore_errors=True)


@quiet_lightning()
def streaming(folder: Path) -> None:
    path = write(folder / "rows.npy", 3_000_000, 128)
    rows = np.load(path)
    for algorithm in ("minibatch", "lloyd"):
        seconds: dict[str, list[float]] = {"memory": [], "file": []}
        for name, data in [("memory", rows), ("file", path)] * 3:
            out = Path(tempfile.mkdtemp(dir=folder))
            trainer = make_trainer({"max_epochs": 4, "enable_progress_bar": False}, [], logger=CSVLogger(out, "logs"))
            trainer.fit(KMeansModule(256, algorithm, tol=0), KMeansDataModule(data))
            seconds[name].append(pass_seconds(out))
        memory, file = (statistics.median(times) for times in seconds.values())
        print(f"{algorithm:10} a pass takes {memory:.2f} s in memory and {file:.2f} s streamed: {file / memory:.2f}x")


def processes(folder: Path) -> None:
    """Two runs side by side that never talk show how much of a second core the machine really gives."""
    path, environment = write(folder / "rows.npy", 1_000_003, 128), os.environ | {"OMP_NUM_THREADS": "1"}
    options = "k=1024", f"data.path={path}", "model.algorithm=lloyd", "trainer.max_epochs=6"

    def seconds(devices: int, copies: int = 1) -> float:
        outs = [Path(tempfile.mkdtemp(dir=folder)) for _ in range(copies)]
        commands = [command(out, *options, f"trainer.devices={devices}") for out in outs]
        for run in [subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL) for line in commands]:
            run.wait()
        return max(map(pass_seconds, outs))

    one, two, apart = np.median([(seconds(1), seconds(2), seconds(1, copies=2)) for _ in range(3)], axis=0)
    print(f"A pass takes {one:.2f} s in one process and {two:.2f} s in two: {one / two:.2f}x")
    print(f"Two separate runs take {apart:.2f} s each, so this machine allows {2 * one / apart:.2f}x")


def kills(folder: Path) -> None:
    """Kill twenty runs: every other one at a random moment, and the rest just as a checkpoint is being written."""
    path, rng, same, mid_write = write(folder / "rows.npy", 60_000, 64), random.Random(0), 0, 0
    options = "k=512", f"data.path={path}", "data.batch_size=4000", "checkpoint.every_steps=1", "resume=true"
    subprocess.run(command(folder / "whole", *options), check=True, stdout=subprocess.DEVNULL)
    lifetime = json.loads((folder / "whole/summary.json").read_text())["seconds"]
    for run in range(20):
        out = folder / f"killed-{run}"
        process, writing = (
            subprocess.Popen(command(out, *options), stdout=subprocess.DEVNULL),
            out / "checkpoints/.kmeans-lit-writing",
        )
        while not out.exists():
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.5 if run % 2 else 0.8) * lifetime)
        while run % 2 and not writing.exists() and process.poll() is None:
            pass
        process.kill()
        killed = process.wait() == -signal.SIGKILL
        mid_write += writing.exists()
        subprocess.run(command(out, *options), check=True, stdout=subprocess.DEVNULL)
        same += killed and (out / "centers.npy").read_bytes() == (folder / "whole/centers.npy").read_bytes()
    print(f"{same} of 20 runs were killed and resumed to the same bits; {mid_write} died while writing a checkpoint")


def main(description: str | None, *parts: Callable[[Path], None]) -> None:
    """Run the parts that the command line names, each with a scratch folder."""
    by_name, parser = {part.__name__: part for part in parts}, argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=list(by_name), help=", ".join(by_name))
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            by_name[name](Path(scratch))


if __name__ == "__main__":
    main(__doc__, memory, streaming, processes, kills)

"""What the first read and a whole command cost, in plain reads of a .npy that is in the page cache.

python scripts/benchmarks/reading.py [--folder DIR]
"""

import contextlib
import io
import tempfile
import timeit
from pathlib import Path

import numpy as np
from scale import main
from workloads import mixture

from kmeans_lit.config import DataConfig, TrainConfig
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.first_read import surveyed
from kmeans_lit.parallel.distributed import World
from kmeans_lit.runs.jobs import train

WIDTH, SIZES = 768, (500_000_000, 2_500_000_000)  # in bytes


def plain_read(path: Path) -> None:
    buffer = np.empty(2**25, np.uint8)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def first_read(path: Path) -> None:
    surveyed(Dataset.open(None, DataConfig(path=str(path))), World())


def whole_command(path: Path) -> None:
    trainer = {"max_epochs": 1, "enable_progress_bar": False}
    with tempfile.TemporaryDirectory(dir=path.parent) as out, contextlib.redirect_stdout(io.StringIO()):
        train(TrainConfig(k=2, out=out, data=DataConfig(path=str(path)), trainer=trainer))


def best_seconds(path: Path) -> list[float]:
    works = plain_read, first_read, whole_command
    return [min(timeit.repeat(lambda work=work: work(path), number=1, repeat=4)) for work in works]


def reads(folder: Path) -> None:
    """The difference between two sizes leaves out what a command costs whatever its input."""
    for dtype in ("float32", "float16"):
        block, seconds = mixture(20_000, WIDTH, 300).astype(dtype), []
        for size in SIZES:
            np.save(path := folder / "rows.npy", np.tile(block, (size // block.nbytes, 1)))
            seconds.append(best_seconds(path))
        (plain, first, _), (more_plain, _, more_command) = seconds[1], np.diff(seconds, axis=0)[0]
        print(
            f"{dtype}: a plain read makes {path.stat().st_size / plain / 1e9:.1f} GB/s. The first read takes "
            f"{first / plain:.1f} of them, and a command {more_command / more_plain:.1f} for each further byte.",
            flush=True,
        )


if __name__ == "__main__":
    main(__doc__, reads)

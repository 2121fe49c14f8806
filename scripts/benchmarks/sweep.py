"""Time a sweep of ten K against one run, as whole processes on a small table.

python scripts/benchmarks/sweep.py
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

TRAIN = Path(__file__).resolve().parents[1] / "train.py"
COMMANDS = {"one run": ["k=5"], "ten K, with the report": ["-m", "k=range(2,12)"]}
REPEATS = 3


def write_table(path: Path) -> None:
    """1,000 rows of 6 columns, around five centers."""
    rng = np.random.default_rng(0)
    rows = rng.normal(scale=5, size=(5, 6)).repeat(200, axis=0) + rng.normal(size=(1000, 6))
    np.savetxt(path, rows, fmt="%.4f", delimiter=",", header="a,b,c,d,e,f", comments="")


def seconds(options: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, TRAIN, *options, "data.path=table.csv"], cwd=folder, check=True, capture_output=True
    )
    return time.perf_counter() - start


def main() -> None:
    with TemporaryDirectory() as folder:
        write_table(Path(folder, "table.csv"))
        seconds(COMMANDS["one run"], folder)  # fills the caches of bytecode and fonts
        rounds = [[seconds(options, folder) for options in COMMANDS.values()] for _ in range(REPEATS)]
    one, ten = map(median, zip(*rounds, strict=True))
    for name, taken in zip(COMMANDS, (one, ten), strict=True):
        print(f"{name}: {taken:.1f} s")
    print(f"ratio: {ten / one:.2f}")


if __name__ == "__main__":
    main()

"""Run the GPU tests, then time the kernels on this card. `--dry-run` rehearses both on the CPU, at toy size."""

import argparse
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lightning
import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from kmeans_lit import KMeansDataModule, KMeansModule  # noqa: E402
from kmeans_lit.data import loader  # noqa: E402
from kmeans_lit.kernels import TiledAssigner, _triton_obstacle, choose_kernel  # noqa: E402
from kmeans_lit.kernels.base import WEIGHT, Assigner, Routes  # noqa: E402
from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning  # noqa: E402


class Shape(NamedTuple):
    rows: int
    width: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width}, K={self.k}"


SHAPES = Shape(8_000_000, 128, 1024), Shape(1_000_000, 768, 4096)
ROUTED_SHAPES = *SHAPES, Shape(1_000_000, 128, 16_384), Shape(1_000_000, 768, 65_536)
PROBES = 5
TOY_SHAPE = Shape(4000, 16, 8)
ERROR_ROWS = 8192
REPEATS = 5


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the median time of `work`, after a first call that compiles."""
    times = []
    for _ in range(1 + (REPEATS if device.type == "cuda" else 1)):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def mixture(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return rows from K overlapping Gaussians, and K other rows of the same kind as centers."""
    torch.manual_seed(0)
    means = torch.randn(shape.k, shape.width, device=device) / 2
    points = means[torch.randint(shape.k, [shape.rows + shape.k], device=device)]
    points += torch.randn_like(points)
    return points[: shape.rows], points[shape.rows :].clone()


def report_ceilings(device: torch.device, side: int) -> None:
    print("\nCeilings")
    for name, dtype, precision in [
        ("float16", torch.float16, "highest"),
        ("TF32", torch.float32, "high"),
        ("float32", torch.float32, "highest"),
        ("float64", torch.float64, "highest"),
    ]:
        torch.set_float32_matmul_precision(precision)
        matrix = torch.randn(side, side, dtype=dtype, device=device)
        rate = 2 * side**3 / seconds(partial(torch.mm, matrix, matrix.T), device)
        print(f"  {name + ' product':24}{rate / 1e12:10.2f} TFLOP/s")
    source = torch.randn(2 * side, 2 * side, device=device)
    rate = 2 * source.nbytes / seconds(partial(torch.empty_like(source).copy_, source), device)
    print(f"  {'memory, read + write':24}{rate / 1e9:10.2f} GB/s")


def runnable(names: list[str], device: torch.device) -> list[str]:
    """Leave out the Triton kernels on a card that is too old for them."""
    return [name for name in names if name == "torch" or not _triton_obstacle(device)]


def our_pass(kernel: type[Assigner], rows: Tensor, centers: Tensor, routes: Routes | None = None) -> Tensor:
    totals = kernel(centers, None, routes).assign(rows).totals[:, 0]
    return (totals[:, :WEIGHT] / totals[:, WEIGHT, None].clamp(min=1)).float()


def plain_pass(rows: Tensor, centers: Tensor) -> Tensor:
    """A pass as one would first write it: float32 tiles, no second-nearest center, atomic sums."""
    norms, sums, counts = centers.square().sum(1), torch.zeros_like(centers), torch.zeros_like(centers[:, :1])
    for tile in rows.split(2**26 // len(centers)):
        labels = torch.addmm(norms, tile, centers.T, alpha=-2).argmin(1)
        sums.index_add_(0, labels, tile)
        counts.index_add_(0, labels, torch.ones_like(tile[:, :1]))
    return sums / counts.clamp(min=1)


def flash_seconds(shape: Shape, device: torch.device, precision: str) -> float:
    """Time a pass of flash-kmeans, less its set-up. Needs a fresh process: Triton fixes the precision on first use."""
    os.environ["TRITON_F32_DEFAULT"] = precision
    from flash_kmeans import batch_kmeans_Euclid

    rows, centers = mixture(shape, device)
    fit = partial(batch_kmeans_Euclid, rows[None], shape.k, tol=0.0, init_centroids=centers[None])
    return (seconds(partial(fit, max_iters=5), device) - seconds(partial(fit, max_iters=1), device)) / 4


def report_time(name: str, shape: Shape, spent: float) -> None:
    print(f"  {name:24}{1e3 * spent:10.2f} ms{2 * shape.rows * shape.width * shape.k / spent / 1e12:10.2f} TFLOP/s")


def report_flash(shape: Shape, device: torch.device, precision: str) -> None:
    name = f"flash-kmeans, {precision}"
    if not find_spec("flash_kmeans"):
        print(f"  {name:24}not timed: run `pip install flash-kmeans`")
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        timing = child.submit(flash_seconds, shape, device, precision)
        if error := timing.exception():
            print(f"  {name:24}not timed: it raised {error!r}")
        else:
            report_time(name, shape, timing.result())


def report_passes(shape: Shape, device: torch.device) -> None:
    rows, centers = mixture(shape, device)
    for title, names, torch_precision, triton_precision in [
        ("TF32", ["triton-tf32"], "high", "tf32"),
        ("float32", ["triton", "torch"], "highest", "tf32x3"),
    ]:
        print(f"\nA Lloyd pass at the precision of {title}, {shape}")
        torch.set_float32_matmul_precision(torch_precision)
        for name in runnable(names, device):
            kernel = choose_kernel(name, device, 0)
            report_time(f"model.kernel={name}", shape, seconds(partial(our_pass, kernel, rows, centers), device))
        report_time("plain tiled torch", shape, seconds(partial(plain_pass, rows, centers), device))
        report_flash(shape, device, triton_precision)


def report_routes(shape: Shape, device: torch.device) -> None:
    """Time Triton with and without routes, which shows where `least_routed_work` belongs on this card."""
    print(f"\nA pass that probes {PROBES} even groups, {shape}")
    rows, centers = mixture(shape, device)
    count = min(shape.k, round(3 * shape.k**0.5))
    members = torch.arange(count * math.ceil(shape.k / count), dtype=torch.int32, device=device).view(-1, count).T
    routes = Routes(centers[:count], members.masked_fill(members >= shape.k, -1).contiguous(), PROBES)
    passes = [("torch, routed", TiledAssigner, routes)]
    if not _triton_obstacle(device):
        from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner

        passes += [
            ("triton, routed", AlwaysRoutedAssigner, routes),
            ("triton, all centers", AlwaysRoutedAssigner, None),
        ]
    for name, kernel, followed in passes:
        print(f"  {name:24}{1e3 * seconds(partial(our_pass, kernel, rows, centers, followed), device):10.2f} ms")


class PassClock(lightning.Callback):
    """The end of a pass waits for the device, so the host's clock will do."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_epoch_start(self, *_: object) -> None:
        self.start = time.perf_counter()

    def on_train_epoch_end(self, *_: object) -> None:
        self.times.append(time.perf_counter() - self.start)


@quiet_lightning()
def fitted_pass_seconds(rows: Tensor, centers: Tensor, device: torch.device, kept: bool) -> float:
    """Time a pass of a real fit, whose batches either stay on the device or come from host memory each time."""
    clock = PassClock()
    options = {"accelerator": device.type, "max_epochs": 1 + REPEATS, "enable_progress_bar": False}
    module = KMeansModule(len(centers), "lloyd", centers, tol=0)
    budget = math.inf if kept else 0
    with mock.patch.multiple(loader, KEPT_SHARE=budget, KEPT_BYTES=budget):
        make_trainer(options, [clock]).fit(module, datamodule=KMeansDataModule(rows.numpy()))
    return statistics.median(clock.times[1:])


def report_streaming(shape: Shape, device: torch.device) -> None:
    print(f"\nA pass through Lightning with the default kernel, {shape}")
    rows, centers = (part.cpu() for part in mixture(shape, device))
    pinned = rows.pin_memory() if device.type == "cuda" else rows
    copy = seconds(partial(torch.empty_like(rows, device=device).copy_, pinned, non_blocking=True), device)
    compute, streamed = (fitted_pass_seconds(rows, centers, device, kept) for kept in (True, False))
    print(f"  {'copy from pinned memory':24}{1e3 * copy:10.2f} ms{rows.nbytes / copy / 1e9:10.2f} GB/s")
    report_time("kept on the device", shape, compute)
    print(f"  {'streamed':24}{1e3 * streamed:10.2f} ms{streamed / max(copy, compute):10.2f} x the slower of the two")


def report_errors(shape: Shape, device: torch.device) -> None:
    print(f"\nError against float64{'' if device.type == 'cuda' else ' (rounding emulated on the CPU)'}, {shape}")
    rows, centers = mixture(shape, device)
    squares = torch.cdist(rows.double(), centers.double()).square()
    least, nearest = squares.min(1)
    for name in runnable(["torch", "triton", "triton-tf32"], device):
        labels = choose_kernel(name, device, 0)(centers).assign(rows, tally=False).labels.long()
        excess = squares.gather(1, labels[:, None]).sum() / least.sum() - 1
        print(f"  {name:24}{int((labels != nearest).sum()):10} other labels, inertia {excess:+.1e}")
    if not _triton_obstacle(device):
        from kmeans_lit.kernels.triton.search import Search

        checked, scanned = Search(centers, None, exact=True).shares_in_doubt(rows)
        print(f"  {'rows that triton checks':24}{checked:10.1%}, and {scanned:.2%} measure a whole lane")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU, in Triton's interpreter")
    parser.add_argument("--skip-tests", action="store_true", help="go straight to the benchmark")
    options = parser.parse_args()
    if options.dry_run and os.environ.get("TRITON_INTERPRET") != "1":
        # Lightning may have imported Triton already, which settles then whether it interprets.
        return subprocess.call([sys.executable, *sys.argv], env=os.environ | {"TRITON_INTERPRET": "1"})
    if not options.dry_run and not torch.cuda.is_available():
        print("There is no CUDA device here, so nothing was tested or timed. --dry-run rehearses on the CPU.")
        return 0

    device = torch.device("cpu" if options.dry_run else "cuda:0")
    if options.dry_run:
        print("A dry run on the CPU: the times say nothing about a GPU.", flush=True)
    else:
        card, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        print(f"{card}, compute capability {capability}, torch {torch.__version__}", flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-rfEs", "-m", "gpu", "tests/gpu"]
    if not options.skip_tests and (status := subprocess.call(tests, cwd=ROOT)):
        return status

    report_ceilings(device, 256 if options.dry_run else 8192)
    for shape in [TOY_SHAPE] if options.dry_run else SHAPES:
        report_passes(shape, device)
        report_streaming(shape, device)
    for shape in [TOY_SHAPE] if options.dry_run else ROUTED_SHAPES:
        report_routes(shape, device)
    for shape in SHAPES:
        report_errors(shape._replace(rows=ERROR_ROWS), device)
    return 0


if __name__ == "__main__":
    sys.exit(main())

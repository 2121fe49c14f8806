"""Time whole fits, a streamed pass and the train command on this card. `--dry-run` rehearses on the CPU, at toy size.

fits     ours and e-means, from the call to labels for all rows, on rows that are on the card
stream   a pass over rows in host memory, against the copy alone
command  the train command on a .npy file, without Python's start
errors   each kernel's labels against those of float64
flash    flash-kmeans, until it reaches e-means's inertia or has taken five times as long
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import lightning
import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.config import DataConfig, TrainConfig
from kmeans_lit.data import loader
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import choose_kernel
from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning
from kmeans_lit.runs.jobs import train


class Shape(NamedTuple):
    rows: int
    width: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.width}, K={self.k:,}"


class Result(NamedTuple):
    seconds: float
    inertia: float


PARTS = "fits", "stream", "command", "errors", "flash"  # flash-kmeans is last, since a fault of its would end the run
FITS = {"small": Shape(1_000_000, 96, 16_384), "large": Shape(10_000_000, 768, 65_536)}
STREAM, COMMAND = Shape(4_000_000, 768, 256), Shape(2_000_000, 768, 4096)
ERRORS = Shape(8192, 128, 1024), Shape(8192, 768, 4096)
TOY = Shape(60_000, 96, 2048)  # enough to be routed
TILE_ROWS = 2**17
TOPICS, NEIGHBORS = 512, 100  # a neighborhood has so many rows, on average
FLASH_PATIENCE = 5
Fit = Callable[[Tensor, int], tuple[Any, Any]]  # from rows and K to centers and labels


def embeddings(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return rows in neighborhoods of unequal size, which form topics. The variance of the ith axis falls as 1 / i."""
    draw = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=draw, device=device)
    count = max(TOPICS, shape.rows // NEIGHBORS)
    places = normal(TOPICS, shape.width)[torch.arange(count, device=device) % TOPICS] + 0.7 * normal(count, shape.width)
    chances = normal(count).exp()
    spectrum = torch.arange(1, shape.width + 1, device=device) ** -0.5
    axes = spectrum[:, None] * torch.linalg.qr(normal(shape.width, shape.width).cpu()).Q.to(device)
    rows = torch.empty(shape.rows, shape.width, dtype=dtype, device=device)
    for tile in rows.split(TILE_ROWS):
        homes = places[torch.multinomial(chances, len(tile), replacement=True, generator=draw)]
        tile.copy_((homes + 0.5 * normal(tile.shape)) @ axes)
    return rows


def timed(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    found = work()
    synchronize()
    return time.perf_counter() - start, found


def inertia(rows: Tensor, centers: Any, labels: Any) -> float:
    """By each fitter's own labels, in the same arithmetic for all."""
    centers, labels = torch.as_tensor(centers).to(rows.device).float(), torch.as_tensor(labels).to(rows.device).long()
    tiles = zip(rows.split(TILE_ROWS), labels.split(TILE_ROWS), strict=True)
    return float(sum((tile - centers[own]).square_().sum(1).double().sum() for tile, own in tiles))


def measure(fit: Fit, rows: Tensor, k: int) -> Result:
    seconds, found = timed(partial(fit, rows, k), rows.device)
    return Result(seconds, inertia(rows, *found))


def fit_ours(rows: Tensor, k: int, **options: Any) -> tuple[Any, Any]:
    model = KMeans(k, random_state=0, **options).fit(rows)
    return model.cluster_centers_, model.labels_


def fit_emeans(rows: Tensor, k: int) -> tuple[Any, Any]:
    from faiss.contrib.e_means import Emeans

    model = Emeans(rows.shape[1], k, assignment_backend="triton" if rows.is_cuda else "native")
    return model.train(rows)[0], model.assign(rows)[1]


def warm_up(fit: Fit, rows: Tensor, k: int) -> None:
    """Compile the kernels, on no more rows than it takes."""
    fit(rows[: max(FITS["small"].rows, 16 * k)], k)


def report(name: str, result: Result, peer: Result) -> None:
    ratios = f"{result.seconds / peer.seconds:8.2f} x the time{result.inertia / peer.inertia:9.4f} x the inertia"
    print(f"  {name:30}{result.seconds:8.2f} s{ratios}", flush=True)


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device("cpu" if options.dry_run else "cuda:0")
        self.peers: dict[tuple[Shape, torch.dtype], Result] = {}

    def fits(self) -> None:
        """Our fit at ever more epochs, until it has e-means's inertia, and then with no limit."""
        for rows, k, peer in self._cases("Whole fits"):
            warm_up(partial(fit_ours, max_iter=1), rows, k)
            for epochs in self.options.epochs:
                result = measure(partial(fit_ours, max_iter=epochs), rows, k)
                report(f"ours, max_iter={epochs}", result, peer)
                if result.inertia <= peer.inertia:
                    break
            if not self.options.skip_default:
                report("ours, default", measure(fit_ours, rows, k), peer)

    def flash(self) -> None:
        """Its labels are those of its last iteration, so it is spared a pass."""
        try:
            from flash_kmeans import batch_kmeans_Euclid
        except ImportError:
            print("\nflash-kmeans is not timed. Run `pip install flash-kmeans`.")
            return
        for rows, k, peer in self._cases("flash-kmeans"):
            lloyd, centers = partial(batch_kmeans_Euclid, n_clusters=k), rows[None, :k].clone()
            result, iterations = Result(0, torch.inf), 0
            try:
                lloyd(rows[None, : 16 * k], max_iters=1, init_centroids=centers)
                while result.inertia > peer.inertia and result.seconds < FLASH_PATIENCE * peer.seconds:
                    more = 1 + iterations // 4
                    step = partial(lloyd, rows[None], max_iters=more, init_centroids=centers)
                    seconds, (labels, centers, _) = timed(step, self.device)
                    result = Result(result.seconds + seconds, inertia(rows, centers[0], labels[0]))
                    iterations += more
            except Exception as error:  # from its kernels' compiler, and so of any type
                print(f"  flash-kmeans raised {type(error).__name__}: {str(error).strip()[-200:]}")
            else:
                report(f"flash-kmeans, {iterations} iterations", result, peer)

    def stream(self) -> None:
        shape = self._sized(STREAM)
        print(f"\nA pass through Lightning over float32 rows in host memory, {shape}")
        rows = embeddings(shape, torch.float32, self.device).cpu()
        piece = rows[:TILE_ROWS].pin_memory() if self.device.type == "cuda" else rows
        send = partial(torch.empty_like(piece, device=self.device).copy_, piece, non_blocking=True)
        copy = statistics.median(timed(send, self.device)[0] for _ in range(9)) * len(rows) / len(piece)
        print(f"  {'the copy alone':30}{1e3 * copy:8.0f} ms{rows.nbytes / copy / 1e9:7.1f} GB/s")
        for name, algorithm, share in [
            ("streamed in order", "lloyd", 0),
            ("streamed and shuffled", "minibatch", 0),
            ("kept on the card, shuffled", "minibatch", loader.KEPT_SHARE),
        ]:
            with mock.patch.multiple(loader, KEPT_SHARE=share, KEPT_BYTES=0):
                seconds = self._pass_seconds(KMeansModule(shape.k, algorithm, tol=0, sample_size=shape.k), rows)
            print(f"  {name:30}{1e3 * seconds:8.0f} ms{seconds / copy:7.2f} x the copy", flush=True)

    def command(self) -> None:
        shape = self._sized(COMMAND)
        print(f"\nThe train command on a float16 .npy file in the page cache, {shape}")
        trainer = {"accelerator": self.device.type, "enable_progress_bar": False}
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := f"{folder}/rows.npy", embeddings(shape, torch.float16, self.device).cpu().numpy())
            print(f"  {'np.load alone':30}{timed(partial(np.load, path), self.device)[0]:8.2f} s")
            for name in ("first in its process", "second"):
                config = TrainConfig(k=shape.k, out=f"{folder}/{name}", data=DataConfig(path=path), trainer=trainer)
                seconds, summary = timed(partial(train, config), self.device)
                print(f"  {name:30}{seconds:8.2f} s, {summary['epochs']} epochs", flush=True)

    def errors(self) -> None:
        for shape in dict.fromkeys(map(self._sized, ERRORS)):
            print(f"\nLabels against those of float64, {shape}")
            points = embeddings(shape._replace(rows=shape.rows + shape.k), torch.float32, self.device)
            rows, centers = points[: shape.rows], points[shape.rows :]
            squares = torch.cdist(rows.double(), centers.double()).square()
            least, nearest = squares.min(1)
            for name in ("torch", "triton", "triton-tf32"):
                try:
                    labels = choose_kernel(name, self.device, 0)(centers).assign(rows, tally=False).labels.long()
                except UserError:  # it cannot run here
                    continue
                excess = squares.gather(1, labels[:, None]).sum() / least.sum() - 1
                print(f"  {name:30}{int((labels != nearest).sum()):8} differ, inertia {excess:+.1e}")

    def _cases(self, title: str) -> Iterator[tuple[Tensor, int, Result]]:
        """Yield rows, K and what e-means makes of them by default."""
        for shape in dict.fromkeys(self._sized(FITS[name]) for name in self.options.shapes):
            for dtype in (getattr(torch, name) for name in self.options.dtypes):
                print(f"\n{title}, {shape}, {dtype}", flush=True)
                rows = embeddings(shape, dtype, self.device)
                if (shape, dtype) not in self.peers:
                    warm_up(fit_emeans, rows, shape.k)
                    self.peers[shape, dtype] = measure(fit_emeans, rows, shape.k)
                report("e-means, default", peer := self.peers[shape, dtype], peer)
                yield rows, shape.k, peer

    @quiet_lightning()
    def _pass_seconds(self, module: KMeansModule, rows: Tensor) -> float:
        """The first pass also sets up its buffers, and is left out."""
        ends = []

        def note(*_: object) -> None:
            torch.get_device_module(self.device).synchronize()
            ends.append(time.perf_counter())

        module.fills_empty_clusters = False
        options = {"accelerator": self.device.type, "max_epochs": 4, "enable_progress_bar": False}
        clock = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=note)
        make_trainer(options, [clock]).fit(module, datamodule=KMeansDataModule(rows.numpy()))
        return float(np.median(np.diff(ends)))

    def _sized(self, shape: Shape) -> Shape:
        return TOY if self.options.dry_run else shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shapes", nargs="+", choices=FITS, default=list(FITS), help="large needs 80 GB on the card")
    parser.add_argument("--dtypes", nargs="+", choices=(dtypes := ["float32", "bfloat16"]), default=dtypes)
    parser.add_argument("--epochs", nargs="*", type=int, default=[2, 3, 5], help="the limits to try our fit with")
    parser.add_argument("--skip-default", action="store_true", help="leave out our fit with no limit")
    parser.add_argument("--dry-run", action="store_true", help="rehearse on the CPU")
    options = parser.parse_args()
    if options.dry_run:
        print("A dry run on the CPU: the times say nothing about a GPU.")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    else:
        sys.exit("There is no CUDA device here. --dry-run rehearses on the CPU.")
    benchmark = Benchmark(options)
    for part in options.parts:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()

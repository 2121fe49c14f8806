"""Time the GPU kernels alone, on rows that are on the card. Each time includes preparing the assigner.

`--dry-run` rehearses at toy size, and with TRITON_INTERPRET=1 it needs no GPU.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kmeans_lit.kernels.base import Assigner, Routes
from kmeans_lit.kernels.torch import TiledAssigner
from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BOTH, SINGLE = (torch.float32, torch.bfloat16), (torch.float32,)
CASES = [  # the kernel, the job, N, D, K, the probes (0 for no routes), and the rows' dtypes
    (AlwaysRoutedAssigner, "step", 75_000, 96, 16_384, 7, BOTH),
    (AlwaysRoutedAssigner, "step", 400_000, 768, 65_536, 10, BOTH),
    (AlwaysRoutedAssigner, "labels", 1_000_000, 96, 16_384, 0, BOTH),
    (AlwaysRoutedAssigner, "labels", 10_000_000, 768, 65_536, 0, BOTH),
    (AlwaysRoutedAssigner, "pass", 8_000_000, 128, 1024, 0, BOTH),
    (TiledAssigner, "step", 75_000, 96, 16_384, 7, SINGLE),
    (TiledAssigner, "pass", 8_000_000, 128, 1024, 0, SINGLE),
    *(  # on either side of `least_routed_work`
        (AlwaysRoutedAssigner, "step", 5 * k, width, k, probes, SINGLE)
        for width, k in [(96, 8192), (96, 16_384), (768, 4096), (768, 8192)]
        for probes in (0, 7)
    ),
]


def mixture(count: int, width: int, k: int) -> tuple[Tensor, Tensor]:
    """Return rows and centers. Every blob has about four centers, so that there are close calls."""
    torch.manual_seed(0)

    def around(points: Tensor, count: int, spread: float) -> Tensor:
        found = points[torch.randint(len(points), [count], device=DEVICE)]
        for part in found.split(2**20):
            part.add_(torch.randn_like(part), alpha=spread)
        return found

    blobs = around(torch.randn(64, width, device=DEVICE), k // 4, 0.7)
    return around(blobs, count, 0.6), around(blobs, k, 0.2)


def routes_of(centers: Tensor, probes: int) -> Routes:
    """Group the centers around some of them, and cut groups of more than twice the mean size."""
    count = round(3 * math.sqrt(len(centers)))
    owners, most = torch.cdist(centers, centers[:count]).argmin(1), math.ceil(2 * len(centers) / count)
    whole = [group for group in owners.argsort(stable=True).split(owners.bincount().tolist()) if len(group)]
    groups = [part for group in whole for part in group.tensor_split(math.ceil(len(group) / most))]
    return Routes(
        torch.stack([centers[group].mean(0) for group in groups]), pad_sequence(groups, True, -1).int(), probes
    )


def run(kernel: type[Assigner], job: str, rows: Tensor, centers: Tensor, routes: Routes | None, prices: Tensor) -> Any:
    if job == "step":
        return kernel(centers, routes, prices).step_totals(rows, None, axes=centers)
    return kernel(centers, routes).assign(rows, tally=job == "pass")


def milliseconds(work: Callable[[], Any]) -> float:
    """Return the median time from a call to the end of its work, after one call to warm up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 21 and sum(times[1:]) < 0.5):
        start = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def main(dry_run: bool) -> None:
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", "with torch", torch.__version__)
    for kernel, job, count, width, k, probes, dtypes in CASES:
        count, k = (64, 16) if dry_run else (count, k)
        rows, centers = mixture(count, width, k)
        routes, prices = routes_of(centers, probes) if probes else None, -0.02 * width * centers.new_empty(k).uniform_()
        for dtype in dtypes:
            work = partial(run, kernel, job, rows.to(dtype), centers, routes, prices)
            line = f"{kernel.__name__} {job}, {count:,} x {width}, K={k:,}, {probes} probes, {dtype}"
            line += f": {milliseconds(work):.2f} ms"
            if job == "step" and kernel is not TiledAssigner and DEVICE.type == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    work()
                line += f", and {milliseconds(graph.replay):.2f} ms as a CUDA graph"
            print(line, flush=True)
        del rows, work


if __name__ == "__main__":
    main("--dry-run" in sys.argv)

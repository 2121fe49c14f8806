"""`VectorQuantizer` in a small autoencoder, beside vector-quantize-pytorch's `VectorQuantize` and `ResidualVQ`.

Usage: vector_quantizer.py error [WORKLOAD ...], or vector_quantizer.py time [WORKLOAD]. The peer's errors are cached.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
import torch
from joblib import Memory
from torch import Tensor, nn
from vector_quantize_pytorch import ResidualVQ, VectorQuantize
from workloads import WORKLOADS

from kmeans_lit import VectorQuantizer

FITTED, UNSEEN, BATCH, STEPS, SEEDS = 100_000, 50_000, 1024, 300, 3
HIDDEN, LATENT, COMMITMENT = 64, 32, 0.25
SHAPES = list(product((256, 4096), (1, 2)))  # K and levels
PEER = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1, "rotation_trick": False, "commitment_weight": COMMITMENT}
# For each workload and K, the peer gets whichever of these is best with one level and the first seed.
VARIATIONS = {}, {"rotation_trick": True}, {"decay": 0.95}, {"dead_code_threshold_ratio": 0.3}


@cache
def rows_of(workload: str) -> tuple[Tensor, Tensor]:
    """Return the fitted and the unseen rows, centered and at a mean square of 1."""
    rows = torch.from_numpy(np.random.default_rng(0).permutation(WORKLOADS[workload][0]())[: FITTED + UNSEEN].copy())
    rows -= rows.mean(0)
    return rows.div_(rows.std())[:FITTED], rows[FITTED:]


class Autoencoder(nn.Module):
    """`peer` holds changes to its options, and is None for our layer."""

    def __init__(self, width: int, k: int, levels: int, seed: int, peer: dict | None) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(nn.Linear(width, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, width))
        if peer is None:
            self.layer = VectorQuantizer(k, LATENT, levels, commitment=COMMITMENT, seed=seed)
        elif levels == 1:
            self.layer = VectorQuantize(LATENT, k, **PEER | peer)
        else:
            self.layer = ResidualVQ(dim=LATENT, codebook_size=k, num_quantizers=levels, **PEER | peer)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        quantized, codes, loss = self.layer(self.encoder(rows))
        return (self.decoder(quantized) - rows).square().mean(1), codes.view(len(rows), -1), loss.mean()

    def steps(self, rows: Tensor, seed: int) -> Iterator[float]:
        """Train, and yield the seconds of each whole step."""
        optimizer = torch.optim.Adam(self.parameters(), 2e-3)
        for batch in np.random.default_rng(seed).integers(len(rows), size=(STEPS, BATCH)):
            began = time.perf_counter()
            errors, _, loss = self(rows[batch])
            optimizer.zero_grad()
            (errors.mean() + loss).backward()
            optimizer.step()
            yield time.perf_counter() - began


def trial(workload: str, k: int, levels: int, seed: int, peer: dict | None) -> tuple[float, float, float]:
    """Return the unseen rows' error, and the least share of a level's codes that they use, and that all rows use."""
    fitted, unseen = rows_of(workload)
    network = Autoencoder(fitted.shape[1], k, levels, seed, peer)
    list(network.steps(fitted, seed))
    with torch.no_grad():
        errors, codes, _ = zip(*map(network.eval(), [*unseen.split(BATCH), *fitted.split(BATCH)]), strict=True)
    errors, codes = torch.cat(errors), torch.cat(codes)
    used = [min(len(level.unique()) for level in some.T) / k for some in (codes[: len(unseen)], codes)]
    return float(errors[: len(unseen)].mean()), *used


def compare_errors(*workloads: str) -> None:
    cached = Memory("~/.cache/kmeans-lit-benchmarks", verbose=0).cache(trial)
    print("Error by seed, their mean, and the least share of codes used by the unseen rows and by all")
    for workload, (k, levels) in product(workloads or ("contexts", "patches"), SHAPES):
        best = min(VARIATIONS, key=lambda peer: cached(workload, k, 1, 0, peer))
        for name, run, peer in ("kmeans_lit", trial, None), (f"peer {best}", cached, best):
            errors, unseen, used = np.array([run(workload, k, levels, seed, peer) for seed in range(SEEDS)]).T
            figures = f"{errors.round(4)} {errors.mean():.4f} {unseen.min():7.1%} {used.min():7.1%}"
            print(f"{workload:10}K={k:<6}levels={levels}  {figures}  {name}", flush=True)


def compare_times(workload: str = "patches") -> None:
    """The two take their steps in turn, so that both meet the same noise. The peer runs in its quickest variation."""
    rows = rows_of(workload)[0]
    list(Autoencoder(rows.shape[1], 4096, 1, 0, None).steps(rows, 0))  # which loads the kernels
    print("Mean milliseconds of a whole step, seeding included: kmeans_lit, and the peer")
    for k, levels in SHAPES:
        runs = [Autoencoder(rows.shape[1], k, levels, 0, peer).steps(rows, 0) for peer in (None, {})]
        ours, theirs = (1000 * statistics.mean(times) for times in zip(*zip(*runs, strict=True), strict=True))
        print(f"K={k:<6}levels={levels} {ours:7.1f} {theirs:7.1f}", flush=True)


if __name__ == "__main__":
    {"error": compare_errors, "time": compare_times}[sys.argv[1]](*sys.argv[2:])

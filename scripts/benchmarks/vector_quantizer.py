"""`VectorQuantizer` in a small autoencoder, beside vector-quantize-pytorch's `VectorQuantize` and `ResidualVQ`.

With --variations it tries other options of the peer instead.
"""

import argparse
import time
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn
from vector_quantize_pytorch import ResidualVQ, VectorQuantize
from workloads import WORKLOADS

from kmeans_lit import VectorQuantizer

FITTED, UNSEEN, BATCH, STEPS, SEEDS = 100_000, 50_000, 1024, 300, 3
HIDDEN, LATENT, COMMITMENT = 64, 32, 0.25
KS, LEVELS = (256, 4096), (1, 2)
PEER = {"kmeans_init": True, "dead_code_threshold_ratio": 0.1, "rotation_trick": False, "commitment_weight": COMMITMENT}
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

    def fit(self, rows: Tensor, seed: int) -> float:
        """Return the mean milliseconds of a whole step, seeding included."""
        optimizer, began = torch.optim.Adam(self.parameters(), 2e-3), time.perf_counter()
        for batch in np.random.default_rng(seed).integers(len(rows), size=(STEPS, BATCH)):
            errors, _, loss = self(rows[batch])
            optimizer.zero_grad()
            (errors.mean() + loss).backward()
            optimizer.step()
        return 1000 * (time.perf_counter() - began) / STEPS


def trial(workload: str, k: int, levels: int, seed: int, peer: dict | None) -> list[float]:
    """Return the unseen rows' error, the least share of a level's codes that they and all rows use, and the time."""
    fitted, unseen = rows_of(workload)
    network = Autoencoder(fitted.shape[1], k, levels, seed, peer)
    milliseconds = network.fit(fitted, seed)
    with torch.no_grad():
        errors, codes, _ = zip(*map(network.eval(), [*unseen.split(BATCH), *fitted.split(BATCH)]), strict=True)
    errors, codes = torch.cat(errors), torch.cat(codes)
    used = [min(len(level.unique()) for level in some.T) / k for some in (codes[: len(unseen)], codes)]
    return [float(errors[: len(unseen)].mean()), *used, milliseconds]


def compare(workload: str) -> None:
    print(f"{workload}: error by seed, their mean, least use of codes by unseen rows and by all, median ms per step")
    for k, levels in product(KS, LEVELS):
        runs = np.array([[trial(workload, k, levels, seed, peer) for peer in (None, {})] for seed in range(SEEDS)])
        for name, (errors, unseen, used, times) in zip(("kmeans_lit", "peer"), runs.transpose(1, 2, 0), strict=True):
            figures = f"{errors.mean():.4f} {unseen.min():7.1%} {used.min():7.1%} {np.median(times):6.1f}"
            print(f"K={k:<6}levels={levels}  {name:12}{errors.round(4)!s:24}{figures}", flush=True)


def vary(workload: str) -> None:
    for k, peer in product(KS, VARIATIONS):
        print(f"{workload}, K={k}: {trial(workload, k, 1, 0, peer)[0]:.4f} with {peer}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["contexts", "patches"])
    parser.add_argument("--variations", action="store_true")
    options = parser.parse_args()
    for workload in options.workloads:
        (vary if options.variations else compare)(workload)

"""Clustering scores. The metrics' states have a fixed size, where torchmetrics' own keep every row."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from kmeans_lit.kernels.sorted_sums import add_by_slot
from kmeans_lit.kernels.tiled import CPU_TILE_CELLS, GPU_TILE_CELLS


def _residuals(points: Tensor, labels: Tensor, centers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield labels and float64 differences from `centers`, a tile at a time."""
    rows = max(1, (CPU_TILE_CELLS if centers.is_cpu else GPU_TILE_CELLS) // centers.shape[1])
    for tile, tile_labels in zip(points.split(rows), labels.to(centers.device).long().split(rows), strict=True):
        yield tile_labels, centers.index_select(0, tile_labels).neg_().add_(tile.to(centers.device))


class Inertia(Metric):
    """The weighted sum of squared distances."""

    total: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.zeros((), dtype=torch.float64), "sum")

    def update(self, squared_distances: Tensor, weights: Tensor | None = None) -> None:
        squares = squared_distances.to(self.total.device).double()
        self.total += squares.sum() if weights is None else squares @ weights

    def compute(self) -> Tensor:
        return self.total


class CalinskiHarabasz(Metric):
    """The variance between clusters over that within them; NaN where undefined. Also knows their sizes and means."""

    centers: Tensor
    sizes: Tensor
    offsets: Tensor
    squares: Tensor

    def __init__(self, centers: Tensor, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Sums are taken from the centers, which lie near the means, so that no digits cancel.
        self.register_buffer("centers", centers.cpu().double(), persistent=False)
        self.add_state("sizes", torch.zeros(len(centers), dtype=torch.int64), "sum")
        self.add_state("offsets", torch.zeros_like(self.centers), "sum")
        self.add_state("squares", torch.zeros((), dtype=torch.float64), "sum")

    def update(self, points: Tensor, labels: Tensor) -> None:
        for tile_labels, residuals in _residuals(points, labels, self.centers):
            self.sizes += tile_labels.bincount(minlength=len(self.sizes))
            add_by_slot(self.offsets, tile_labels, residuals)
            self.squares += residuals.square_().sum()

    def sizes_and_means(self) -> tuple[Tensor, Tensor]:
        with self.sync_context(should_sync=self.sync_on_compute):
            return self.sizes.clone(), self.centers + self.offsets / self.sizes.clamp(min=1)[:, None]

    def compute(self) -> Tensor:
        sizes = self.sizes.double()
        rows, clusters = sizes.sum(), (sizes > 0).sum()
        shifts = self.offsets / sizes.clamp(min=1)[:, None]
        means = self.centers + shifts
        between = sizes @ (means - sizes @ means / rows).square().sum(1)
        within = self.squares - sizes @ shifts.square().sum(1)
        score = between * (rows - clusters) / (within * (clusters - 1))
        return torch.where((clusters > 1) & (clusters < rows) & (within > 0), score, torch.nan)


class DaviesBouldin(Metric):
    """How much each cluster overlaps its most similar one, on average; NaN where undefined.

    It measures from the clusters' `means`, so it takes a second pass.
    """

    means: Tensor
    sizes: Tensor
    distances: Tensor

    def __init__(self, means: Tensor, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.register_buffer("means", means.cpu().double(), persistent=False)
        self.add_state("sizes", torch.zeros(len(means), dtype=torch.int64), "sum")
        self.add_state("distances", torch.zeros(len(means), dtype=torch.float64), "sum")

    def update(self, points: Tensor, labels: Tensor) -> None:
        for tile_labels, residuals in _residuals(points, labels, self.means):
            self.sizes += tile_labels.bincount(minlength=len(self.sizes))
            add_by_slot(self.distances, tile_labels, residuals.norm(dim=1))

    def compute(self) -> Tensor:
        filled = self.sizes > 0
        means, radii = self.means[filled], (self.distances / self.sizes)[filled]
        if not 1 < len(means) < self.sizes.sum():
            return radii.new_tensor(torch.nan)
        worst = torch.empty_like(radii)
        for block in torch.arange(len(means), device=means.device).split(max(64, CPU_TILE_CELLS // len(means))):
            gaps = torch.cdist(means[block], means).scatter_(1, block[:, None], 0)
            worst[block] = torch.where(gaps > 0, (radii[block, None] + radii) / gaps, 0).amax(1)
        return worst.mean()


class Contingency(Metric):
    """K x C counts of rows by cluster and by class. A class of -1 is no class."""

    counts: Tensor

    def __init__(self, k: int, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(k, classes, dtype=torch.int64), "sum")

    def update(self, labels: Tensor, classes: Tensor) -> None:
        labels, classes = labels.to(self.counts.device).long(), classes.to(self.counts.device).long()
        cells = (labels * self.counts.shape[1] + classes)[classes >= 0]
        self.counts.view(-1).index_add_(0, cells, torch.ones_like(cells))

    def compute(self) -> Tensor:
        return self.counts


class Representatives(Metric):
    """The position of the row nearest each center, the first of several that tie; -1 for an empty cluster."""

    distances: Tensor
    positions: Tensor
    NONE = torch.iinfo(torch.int64).max

    def __init__(self, k: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Without a reduction, the processes' states are stacked.
        self.add_state("distances", torch.full((k,), torch.inf, dtype=torch.float32), None)
        self.add_state("positions", torch.full((k,), self.NONE), None)

    def update(self, labels: Tensor, distances: Tensor, positions: Tensor) -> None:
        """Batches must come in input order."""
        labels, distances, positions = (
            part.to(self.distances.device) for part in (labels.long(), distances, positions)
        )
        nearest = self.distances.scatter_reduce(0, labels, distances, "amin")
        winners = (distances == nearest.index_select(0, labels)).nonzero()[:, 0]
        outdone = self.positions.masked_fill(nearest < self.distances, self.NONE)
        self.positions = outdone.scatter_reduce(0, labels[winners], positions[winners], "amin")
        self.distances = nearest

    def compute(self) -> Tensor:
        distances, positions = torch.atleast_2d(self.distances, self.positions)
        first = positions.masked_fill(distances > distances.amin(0), self.NONE).amin(0)
        return first.masked_fill(first == self.NONE, -1)


def adjusted_rand(counts: Tensor) -> float:
    """Return the adjusted Rand index of a contingency table, in Python's integers, which cannot overflow."""

    def pairs(sizes: Tensor) -> int:
        return sum(size * (size - 1) // 2 for size in sizes[sizes > 1].tolist())

    both, clustered, classed, total = pairs(counts), pairs(counts.sum(1)), pairs(counts.sum(0)), pairs(counts.sum())
    spread = total * (clustered + classed) - 2 * clustered * classed
    return 2 * (total * both - clustered * classed) / spread if spread else 1.0


def silhouette(points: Tensor, labels: Tensor) -> float | None:
    """Return the mean silhouette of a sample. It costs M x M distances."""
    _, labels, sizes = labels.unique(return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(points):
        return None
    points, total = points.double() - points.double().mean(0), 0.0
    for block in torch.arange(len(points)).split(128):
        own = labels[block]
        sums = points.new_zeros(len(sizes), len(block)).index_add_(0, labels, torch.cdist(points, points[block]))
        inside = sums.gather(0, own[None])[0] / (sizes[own] - 1)
        outside = (sums / sizes[:, None]).scatter_(0, own[None], torch.inf).amin(0)
        total += float(((outside - inside) / torch.maximum(inside, outside))[sizes[own] > 1].nan_to_num().sum())
    return total / len(points)

"""Clustering scores, as sinks of an evaluation. Their states have a fixed size; torchmetrics' own keep every row."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchmetrics import Metric

from kmeans_lit.core.evaluation import Labelled
from kmeans_lit.distributed import World
from kmeans_lit.kernels.base import totals_device
from kmeans_lit.kernels.sorted_sums import add_by_slot
from kmeans_lit.kernels.tiled import CPU_TILE_CELLS, GPU_TILE_CELLS


class Summed(Metric):
    """Float64 states of the given shapes, added up over `world`. By itself torchmetrics would gather every copy."""

    def __init__(self, world: World, centers: Tensor, **shapes: tuple[int, ...]) -> None:
        super().__init__(dist_sync_fn=lambda state, group: world.all_reduce(state), sync_on_compute=world.size > 1)
        self.centers = centers.to(totals_device(centers.device)).double()
        for name, shape in shapes.items():
            self.add_state(name, self.centers.new_zeros(shape), "sum")

    def residuals(self, labelled: Labelled) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the fitted rows' labels and float64 differences from the centers, a tile at a time."""
        centers, fitted = self.centers, labelled.fitted
        rows = max(1, (CPU_TILE_CELLS if centers.is_cpu else GPU_TILE_CELLS) // centers.shape[1])
        labels = labelled.labels[fitted].to(centers.device).long()
        for tile, tile_labels in zip(labelled.points[fitted].split(rows), labels.split(rows), strict=True):
            yield tile_labels, centers.index_select(0, tile_labels).neg_().add_(tile.to(centers.device))


class Inertia(Summed):
    """The weighted sum of squared distances, times `unit` squared."""

    total: Tensor

    def __init__(self, world: World, centers: Tensor, unit: float) -> None:
        super().__init__(world, centers[:1], total=())
        self.unit = unit

    def update(self, labelled: Labelled) -> None:
        squares, weights = labelled.squares[labelled.fitted].to(self.total.device).double(), labelled.batch.weights
        self.total += squares.sum() if weights is None else squares @ weights[labelled.fitted]

    def compute(self) -> Tensor:
        return self.total * self.unit**2


class CalinskiHarabasz(Summed):
    """The variance between clusters over that within them; NaN where undefined. Also knows their sizes and means."""

    sizes: Tensor
    offsets: Tensor
    squares: Tensor

    def __init__(self, world: World, centers: Tensor) -> None:
        # Sums are taken from the centers, which lie near the means, so that no digits cancel.
        super().__init__(world, centers, sizes=(len(centers),), offsets=centers.shape, squares=())

    def update(self, labelled: Labelled) -> None:
        for labels, residuals in self.residuals(labelled):
            self.sizes += labels.bincount(minlength=len(self.sizes))
            add_by_slot(self.offsets, labels, residuals)
            self.squares += residuals.square_().sum()

    def sizes_and_means(self) -> tuple[Tensor, Tensor]:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self.sizes.long(), self.centers + self.offsets / self.sizes.clamp(min=1)[:, None]

    def compute(self) -> Tensor:
        rows, clusters = self.sizes.sum(), (self.sizes > 0).sum()
        shifts = self.offsets / self.sizes.clamp(min=1)[:, None]
        means = self.centers + shifts
        between = self.sizes @ (means - self.sizes @ means / rows).square().sum(1)
        within = self.squares - self.sizes @ shifts.square().sum(1)
        score = between * (rows - clusters) / (within * (clusters - 1))
        return torch.where((clusters > 1) & (clusters < rows) & (within > 0), score, torch.nan)


class DaviesBouldin(Summed):
    """How much each cluster overlaps its most similar one, on average; NaN where undefined.

    It measures from the clusters' `means`, so it takes a second pass.
    """

    sizes: Tensor
    distances: Tensor

    def __init__(self, world: World, means: Tensor) -> None:
        super().__init__(world, means, sizes=(len(means),), distances=(len(means),))

    def update(self, labelled: Labelled) -> None:
        for labels, residuals in self.residuals(labelled):
            self.sizes += labels.bincount(minlength=len(self.sizes))
            add_by_slot(self.distances, labels, residuals.norm(dim=1))

    def compute(self) -> Tensor:
        filled = self.sizes > 0
        means, radii = self.centers[filled], (self.distances / self.sizes)[filled]
        if not 1 < len(means) < self.sizes.sum():
            return radii.new_tensor(torch.nan)
        worst = torch.empty_like(radii)
        for block in torch.arange(len(means), device=means.device).split(max(64, CPU_TILE_CELLS // len(means))):
            gaps = torch.cdist(means[block], means).scatter_(1, block[:, None], 0)
            worst[block] = torch.where(gaps > 0, (radii[block, None] + radii) / gaps, 0).amax(1)
        return worst.mean()


class Contingency(Summed):
    """2 x K x C counts of the fitted and of the held-out rows, by cluster and by class."""

    counts: Tensor

    def __init__(self, world: World, centers: Tensor, classes: int) -> None:
        super().__init__(world, centers[:1], counts=(2, len(centers), classes))

    def update(self, labelled: Labelled) -> None:
        (_, k, width), batch = self.counts.shape, labelled.batch
        assert batch.classes is not None
        cells = (labelled.labels.cpu().long() + (0 if batch.held_out is None else k * batch.held_out)) * width
        cells = (cells + batch.classes)[batch.classes >= 0].to(self.counts.device)
        add_by_slot(self.counts.view(-1), cells, self.counts.new_ones(len(cells)))

    def compute(self) -> Tensor:
        return self.counts


class Representatives:
    """The position of the fitted row nearest each center, the first of several that tie; -1 for an empty cluster."""

    NONE = torch.iinfo(torch.int64).max

    def __init__(self, world: World, centers: Tensor) -> None:
        self.world = world
        self.squares = torch.full_like(centers[:, 0], torch.inf)
        self.positions = torch.full_like(self.squares, self.NONE, dtype=torch.int64)

    def update(self, labelled: Labelled) -> None:
        labels, squares = labelled.labels[labelled.fitted].long(), labelled.squares[labelled.fitted]
        positions = labelled.batch.positions()[labelled.fitted].to(labels.device)
        nearest = self.squares.scatter_reduce(0, labels, squares, "amin")
        winners = (squares == nearest.index_select(0, labels)).nonzero()[:, 0]
        outdone = self.positions.masked_fill(nearest < self.squares, self.NONE)
        self.squares, self.positions = nearest, outdone.scatter_reduce(0, labels[winners], positions[winners], "amin")

    def compute(self) -> Tensor:
        (least,) = self.world.all_reduce(self.squares, op="MIN")
        (first,) = self.world.all_reduce(self.positions.masked_fill(self.squares > least, self.NONE), op="MIN")
        return first.masked_fill(first == self.NONE, -1).cpu()


def adjusted_rand(counts: Tensor) -> float:
    """Return the adjusted Rand index of a contingency table, in Python's integers, which cannot overflow."""

    def pairs(sizes: Tensor) -> int:
        return sum(size * (size - 1) // 2 for size in sizes[sizes > 1].long().tolist())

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

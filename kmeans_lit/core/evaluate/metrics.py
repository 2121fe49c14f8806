"""Clustering scores, as observers of an evaluation. Their states have a fixed size; torchmetrics' own keep every row.

A whole weight counts as that many rows.
"""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from kmeans_lit.core.devices import picked, send
from kmeans_lit.core.evaluate.labelling import Labelled
from kmeans_lit.core.evaluate.nearest import CANCELLED, LEAST_PRODUCT_ROWS, exact_squares, squares_between
from kmeans_lit.core.precision import precision_lost, rounding_squares
from kmeans_lit.kernels import kernel_for
from kmeans_lit.kernels.base import EXTRAS, WEIGHT
from kmeans_lit.kernels.sparse import SparseRows
from kmeans_lit.kernels.torch import add_by_slot
from kmeans_lit.parallel.distributed import World

MOST_COMPARED = 4096  # clusters that Davies-Bouldin sets against all others, so that its cost is linear in K
MOST_CELLS = 2**27  # of clusters by classes. With more, the classes are rather the rows' identifiers.
HARMLESS_ROUNDING = 1e-12  # of a squared distance


class Summed(Metric):
    """Float64 states of the given shapes, added up over `world`. By itself torchmetrics would gather every copy."""

    def __init__(self, world: World, centers: Tensor, **shapes: tuple[int, ...]) -> None:
        super().__init__(dist_sync_fn=lambda state, group: world.all_reduce(state), sync_on_compute=world.size > 1)
        self.centers = centers.double()
        for name, shape in shapes.items():
            self.add_state(name, self.centers.new_zeros(()), "sum")  # it keeps a copy for `reset`, which is never used
            setattr(self, name, self.centers.new_zeros(shape))

    def discard(self) -> None:
        """Free the states now. A `Metric` refers to itself, so they would stay until a collection."""
        vars(self).clear()

    def measure(self, labelled: Labelled, offsets: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fitted rows' labels, weights and float64 squared distances from `centers`.

        Their weighted differences from those are added to the K x D `offsets`.
        """
        centers, fitted = self.centers, labelled.fitted
        labels, weights = picked(labelled.labels, fitted).long(), picked(labelled.weights, fitted)
        if isinstance(labelled.points, SparseRows):  # whose differences would be dense
            kernel: Any = kernel_for("auto", labelled.points, len(centers))(centers)
            if offsets is not None:
                totals = kernel.totals_of(labelled.points[fitted], labels, weights)
                offsets += totals[:, :-EXTRAS].addcmul_(totals[:, WEIGHT, None].clone(), centers, value=-1)
            return labels, weights, kernel.squares_to(labelled.points[fitted], labels).to(weights)
        return labels, weights, exact_squares(picked(labelled.points, fitted), centers, labels, weights, offsets)


class Inertia(Summed):
    """The weighted sum of squared distances, times `unit` squared."""

    total: Tensor
    blur: Tensor
    rows: Tensor

    def __init__(self, world: World, centers: Tensor, unit: float) -> None:
        super().__init__(world, centers[:1], total=(), blur=(), rows=())
        self.unit, self.rounding = unit, rounding_squares(centers)

    def update(self, labelled: Labelled) -> None:
        weights = picked(labelled.weights, labelled.fitted)
        squares = picked(labelled.squares, labelled.fitted).to(weights)
        self.total += squares @ weights
        self.rows += len(weights)
        if labelled.rounded:
            self.blur += self._rounding_of(labelled, squares).to(weights) @ weights

    def _rounding_of(self, labelled: Labelled, squares: Tensor) -> Tensor:
        """Bound each fitted row's squared rounding by its center's size, and measure it where that could matter."""
        bounds = self.rounding.index_select(0, picked(labelled.labels, labelled.fitted)).double()
        if isinstance(labelled.points, SparseRows) or labelled.scaler is None:
            return bounds
        if len(suspects := (bounds > HARMLESS_ROUNDING * squares).nonzero()[:, 0]):
            rows, points = (picked(part, labelled.fitted)[suspects] for part in (labelled.batch.rows, labelled.points))
            bounds[suspects] = bounds[suspects].minimum(labelled.scaler.rounding(rows, points))
        return bounds

    def compute(self) -> Tensor:
        return self.total * self.unit**2

    def lost_precision(self) -> bool:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return precision_lost(self.blur, self.total, float(self.rows))


class CalinskiHarabasz(Summed):
    """The variance between clusters over that within them; NaN where undefined. Also knows their sizes and means."""

    sizes: Tensor
    weights: Tensor
    offsets: Tensor
    squares: Tensor

    def __init__(self, world: World, centers: Tensor) -> None:
        # Sums are taken from the centers, which lie near the means, so that no digits cancel.
        each = (len(centers),)
        super().__init__(world, centers, sizes=each, weights=each, offsets=centers.shape, squares=())

    def update(self, labelled: Labelled) -> None:
        labels, weights, squares = self.measure(labelled, self.offsets)
        self.sizes += count_labels(labels, len(self.sizes))
        add_by_slot(self.weights, labels, weights)
        self.squares += weights @ squares

    def sizes_and_means(self) -> tuple[Tensor, Tensor]:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self.sizes.long(), self._shifts().add_(self.centers)

    def _shifts(self) -> Tensor:
        """Return the means less the centers. Callers work on it in place, since K x D can be most of the memory."""
        return (self.offsets / self.weights[:, None]).nan_to_num_()

    def compute(self) -> Tensor:
        weights, shifts = self.weights, self._shifts()
        rows, clusters = weights.sum().maximum(self.sizes.sum()), (weights > 0).sum()
        within = self.squares - weights @ shifts.norm(dim=1).square()
        means = shifts.add_(self.centers)
        between = weights @ means.sub_(weights @ means / weights.sum()).norm(dim=1).square()
        score = between * (rows - clusters) / (within * (clusters - 1))
        # Where every row lies on its mean, all that is left of `within` is rounding.
        return torch.where((clusters > 1) & (within > 1e-12 * self.squares), score, torch.nan)


class DaviesBouldin(Summed):
    """How much each cluster overlaps its most similar one, on average; NaN where undefined.

    It measures from the clusters' `means`, so it takes a second pass.
    """

    rows: Tensor
    weights: Tensor
    distances: Tensor

    def __init__(self, world: World, means: Tensor) -> None:
        super().__init__(world, means, rows=(), weights=(len(means),), distances=(len(means),))

    def update(self, labelled: Labelled) -> None:
        labels, weights, squares = self.measure(labelled)
        self.rows += len(labels)
        add_by_slot(self.weights, labels, weights)
        add_by_slot(self.distances, labels, weights * squares.sqrt())

    def compute(self) -> Tensor:
        means, radii, filled = self.centers, self.distances / self.weights, self.weights > 0
        if not 1 < len(numbers := filled.nonzero()[:, 0]) < self.rows.maximum(self.weights.sum()):
            return radii.new_tensor(torch.nan)
        compared = torch.randperm(len(numbers), generator=torch.Generator().manual_seed(0))[:MOST_COMPARED]
        total = radii.new_zeros(())
        chosen = picked(numbers, compared)
        for span, squares in squares_between(means[chosen], means):
            block = chosen[span]
            gaps = squares.sqrt_().scatter_(1, block[:, None], 0)
            total += torch.where((gaps > 0) & filled, (radii[block, None] + radii) / gaps, 0).amax(1).sum()
        return total / len(compared)


class Contingency(Summed):
    """2 x K x C weights of the fitted and of the held-out rows, by cluster and by class."""

    weights: Tensor
    rows: Tensor

    def __init__(self, world: World, centers: Tensor, classes: int) -> None:
        super().__init__(world, centers[:1], weights=(2, len(centers), classes), rows=(2,))

    def update(self, labelled: Labelled) -> None:
        (_, k, width), batch, device = self.weights.shape, labelled.batch, self.weights.device
        assert batch.classes is not None
        parts = torch.zeros_like(batch.classes) if batch.held_out is None else batch.held_out.long()
        parts, classes = send(parts, device), send(batch.classes, device)
        counted = (classes >= 0) & (labelled.weights > 0)
        cells = (k * parts + labelled.labels.to(device)) * width + classes.clamp(min=0)
        add_by_slot(self.weights.view(-1), cells, labelled.weights * counted)
        self.rows += count_labels(parts.masked_fill(~counted, 2), 3)[:2]

    def compute(self) -> Tensor:
        return self.weights * _rows_per_weight(self.rows, self.weights.sum((1, 2)))[:, None, None]


class Agreement:
    """Scores against classes that are not known beforehand. A cluster stands for its most common class."""

    def __init__(self, world: World, k: int) -> None:
        self.world, self.k, self.rows = world, k, 0
        self.cells: Counter = Counter()  # weights, by class * K + cluster

    def update(self, labelled: Labelled) -> None:
        if (classes := labelled.batch.classes) is None or labelled.labels.ndim > 1:
            return
        counted = (classes >= 0) & ((weights := labelled.weights.cpu()) > 0)
        cells, places = (classes * self.k + labelled.labels.cpu())[counted].unique(return_inverse=True)
        self.cells.update(dict(zip(cells.tolist(), places.bincount(weights[counted]).tolist(), strict=True)))
        self.rows += len(places)

    def compute(self) -> dict[str, float]:
        shares, rows = zip(*self.world.all_gather((self.cells, self.rows)), strict=True)
        weights: Counter = sum(shares, Counter())
        cells = torch.tensor(list(weights), dtype=torch.int64)
        classes, columns = (cells // self.k).unique(return_inverse=True)
        if not 0 < self.k * len(classes) <= MOST_CELLS:
            return {}
        counts = torch.zeros(self.k, len(classes), dtype=torch.float64)
        counts[cells % self.k, columns] = counts.new_tensor(list(weights.values()))
        counts *= _rows_per_weight(torch.tensor(sum(rows)), counts.sum())
        return {"accuracy": float(counts.amax(1).sum() / counts.sum()), "adjusted_rand": adjusted_rand(counts)}


def count_labels(labels: Tensor, k: int) -> Tensor:
    if labels.is_cpu:
        return labels.bincount(minlength=k)
    return labels.new_zeros(k).index_add_(0, labels, torch.ones_like(labels))  # `bincount` would wait to learn its size


def adjusted_rand(counts: Tensor) -> float:
    """Return the adjusted Rand index of a float64 contingency table."""

    def pairs(sizes: Tensor) -> Fraction:  # exact, so that perfect agreement is 1
        return Fraction(float((sizes * (sizes - 1).clamp(min=0)).sum())) / 2

    both, clustered, classed, total = pairs(counts), pairs(counts.sum(1)), pairs(counts.sum(0)), pairs(counts.sum())
    spread = clustered * (total - classed) + classed * (total - clustered)
    return float(2 * (total * both - clustered * classed) / spread) if spread else 1.0


def silhouette(points: Tensor, labels: Tensor, weights: Tensor) -> float | None:
    """Return the mean silhouette of a sample, which scikit-learn cannot weigh. It costs M x M distances."""
    weights = weights * _rows_per_weight(torch.tensor(len(weights)), weights.sum())
    labels, order = labels.unique(return_inverse=True)[1].sort(stable=True)  # so that a cluster's sum is one stretch
    points, weights, total = points[order].double(), weights[order], 0.0
    sizes, starts = labels.bincount(weights), np.unique(labels.numpy(), return_index=True)[1]
    if not 1 < len(sizes) < round(float(weights.sum())):
        return None
    tiles = _sparse_squares(points) if isinstance(points, SparseRows) else squares_between(points, points)
    for block, squares in tiles:
        own, others = labels[block, None], weights[block].clamp(max=1)
        sums = torch.from_numpy(np.add.reduceat(squares.sqrt_().mul_(weights).numpy(), starts, axis=1))
        inside = sums.gather(1, own)[:, 0] / (sizes[labels[block]] - others)
        outside = (sums / sizes).scatter_(1, own, torch.inf).amin(1)
        total += float(weights[block] @ ((outside - inside) / torch.maximum(inside, outside)).nan_to_num())
    return total / float(weights.sum())


def _rows_per_weight(rows: Tensor, weight: Tensor) -> Tensor:
    """Return the factor that lifts weights which average below 1, such as shares of a whole, to count rows."""
    return (rows / weight).nan_to_num().clamp(min=1)


def _sparse_squares(points: SparseRows) -> Iterator[tuple[slice, Tensor]]:
    """`squares_between` for sparse points and themselves."""
    lengths = points.squared_lengths()
    for start in range(0, len(points), LEAST_PRODUCT_ROWS):
        span = slice(start, start + LEAST_PRODUCT_ROWS)
        some = points.csr[span]
        squares = lengths[span, None] + lengths - 2 * (points.csr @ some.T).toarray().T
        near, far = (squares <= CANCELLED * lengths[span, None]).nonzero()
        squares[near, far] = SparseRows(some[near] - points.csr[far]).squared_lengths()
        yield span, torch.from_numpy(squares)

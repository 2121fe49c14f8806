"""Label rows by centers alone, so that it makes no difference who found them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.evaluate.labelling import Representatives, labelling
from kmeans_lit.core.evaluate.nearest import nearest_centers
from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.sizes import row_cells
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.totals import residuals, rounding_squares
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.errors import UserError, require_choice
from kmeans_lit.estimator.devices import CPU
from kmeans_lit.estimator.inputs import float_type
from kmeans_lit.kernels.base import totals_device
from kmeans_lit.kernels.sparse import SparseRows, nonzeros_per_row
from kmeans_lit.parallel.distributed import World

TRUSTED_ROUNDINGS = 1e4  # float32 is trusted with a row that lies so many roundings of its center away from it
LEAST_SQUARE = 1e-30  # smaller ones may have underflowed, as when one far center sets the unit
TILE_CELLS = 2**17  # of float64, which stay in cache


class Description(NamedTuple):
    labels: np.ndarray  # N
    inertia: float
    weights: np.ndarray  # K
    errors: np.ndarray  # K: each cluster's part of the inertia
    representatives: np.ndarray  # K: the position of the row nearest each center, or -1 where it has none


class Labeller:
    """Two models of the K x D `centers`, and the rule by which an evaluation of the `exact` one uses the `quick` one.

    Sparse rows are ranked in float64 alone, so each model is made on first use.
    """

    def __init__(self, centers: np.ndarray, distance: str, kernel: str, device: torch.device = CPU) -> None:
        require_choice("distance", distance, ("euclidean", "cosine"))
        self.centers, self.distance, self.kernel, self.device = centers, distance, kernel, device
        self.cosine = distance == "cosine"

    @cached_property
    def exact(self) -> Model:
        """Its points are the rows themselves, or their directions: even a shift would round them."""
        plain = Scaler(*self._moments, torch.zeros_like(self._moments[0]), 1.0, False, self.cosine)
        return self._model(plain, totals_device(self.device), torch.float64)

    @cached_property
    def quick(self) -> Model:
        scaler = Scaler.around(as_tensor(self.centers), *self._moments, False, self.cosine)
        return self._model(scaler, self.device, torch.float32)

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self._label(batch.rows).cpu().numpy() for batch in batches(rows)])

    def rule(self, batch: Batch, points: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the batch's labels, unless they are given, and the squared distances of its `exact` points."""
        if isinstance(points, SparseRows):
            return self.exact.nearest(points)
        labels = (self._label(batch.rows) if labels is None else labels).to(points.device)
        squares = residuals(points, self.exact.state.centers, labels).square_().sum(1)
        # A zero row is at right angles to every center.
        return labels, squares.masked_fill_(~points.any(1), 2) if self.cosine else squares

    def nearest(self, rows: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        labels, exact = np.empty((len(rows), n), np.int32), self.exact
        distances = np.empty(labels.shape, np.result_type(float_type(rows), self.centers.dtype))
        for part in labelling(exact, batches(rows, more_cells=4 * n), self.rule):
            found, squares = nearest_centers(exact, part.points, n, (part.labels, part.squares))
            places = part.batch.positions().numpy()
            labels[places], distances[places] = found.numpy(), exact.distances(squares).numpy()
        return labels, distances

    def describe(self, rows: np.ndarray, weights: np.ndarray | None, given: Tensor | None = None) -> Description:
        """Size bounds have `given` the rows their labels."""

        def rule(batch: Batch, points: Tensor) -> tuple[Tensor, Tensor]:
            return self.rule(batch, points, None if given is None else given[batch.positions()])

        labels, inertia, totals = [], 0.0, np.zeros((2, len(self.centers)))
        nearest = Representatives(World(), self.exact.state.centers)
        for part in labelling(self.exact, batches(rows, weights), rule):
            nearest.update(part)
            errors = part.squares * part.weights
            own, *terms = (values.cpu()[part.members].numpy() for values in (part.labels, part.weights, errors))
            totals += [np.bincount(own, values, len(self.centers)) for values in terms]
            labels.append(part.labels.cpu().numpy())
            inertia += float(errors.sum())
        return Description(np.concatenate(labels), inertia, totals[0], totals[1], nearest.compute().numpy())

    def _label(self, rows: Tensor) -> Tensor:
        """Rank in float32, and again in float64 the rows that float32 would blur."""
        if isinstance(rows, SparseRows):
            return self._label_exactly(rows)
        try:
            labels, squares = self.quick.nearest(self.quick.points(rows))
        except UserError:  # the squares are too large for float32
            return self._label_exactly(rows)
        if len(blurred := (squares <= self._blurs.index_select(0, labels)).nonzero()[:, 0]):
            labels[blurred] = self._label_exactly(rows[blurred.to(rows.device)]).to(labels.device)
        return labels

    def _label_exactly(self, rows: Tensor) -> Tensor:
        return self.exact.nearest(self.exact.points(rows))[0]

    @cached_property
    def _blurs(self) -> Tensor:
        """The squared distance from each center within which float32 is not trusted. An overflow spoils every score."""
        blurs = rounding_squares(self.quick.state.centers) * TRUSTED_ROUNDINGS**2
        return blurs.clamp(min=LEAST_SQUARE if blurs.isfinite().all() else torch.inf)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        k, width = self.centers.shape
        tiles = (self.centers[:, span] for span in spans(width, max(64, TILE_CELLS // k)))
        with np.errstate(over="ignore"):
            moments = np.hstack([(tile.mean(0, np.float64), tile.std(0, np.float64)) for tile in tiles])
        return torch.from_numpy(moments[0]), torch.from_numpy(moments[1])

    def _model(self, scaler: Scaler, device: torch.device, dtype: torch.dtype) -> Model:
        points = scaler.transform(as_tensor(self.centers).double(), device, dtype)
        return Model(scaler, TrainingState(points, Phase.LLOYD, scaler.cosine, seed=0), self.kernel)


def spans(count: int, size: int) -> Iterator[slice]:
    size = max(1, size)
    return (slice(start, start + size) for start in range(0, count, size))


def batches(rows: np.ndarray, weights: np.ndarray | None = None, more_cells: int = 0) -> Iterator[Batch]:
    """Each row has room for its float64 point, for that less its center, and for `more_cells`."""
    cells = 5 * row_cells(rows.shape[1], nonzeros_per_row(rows)) + more_cells
    for span in spans(len(rows), BatchPlan.in_order(len(rows), cells).batch_size):
        batch = Batch(as_tensor(rows[span]), None if weights is None else as_tensor(weights[span]))
        batch.span = range(len(rows))[span]
        yield batch

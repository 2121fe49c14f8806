"""Label rows by centers alone, so that it makes no difference who found them."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.devices import CPU, picked, threads_for
from kmeans_lit.core.evaluate.labelling import LabelRule, Representatives, labelling
from kmeans_lit.core.evaluate.nearest import all_squares, exact_squares, nearest_centers
from kmeans_lit.core.lloyd import Lloyd
from kmeans_lit.core.model import Model
from kmeans_lit.core.precision import ROUNDING, rounding_squares
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.stats import Moments
from kmeans_lit.data.dataset import Dataset, all_finite
from kmeans_lit.data.loader import Loader
from kmeans_lit.errors import UserError, require_choice
from kmeans_lit.estimator.inputs import float_type
from kmeans_lit.kernels.sparse import SparseRows
from kmeans_lit.kernels.torch import add_by_slot
from kmeans_lit.parallel.distributed import World

TRUSTED_ROUNDINGS = 1e4  # float32 is trusted with a row that lies so many roundings of its center away from it
SHOWN_ROUNDINGS = 1e5  # likewise for a distance that users are told
SAFE_SQUARE = 1e30  # it and its inverse are well within the range of float32
LEAST_SQUARE = 1e-30  # smaller ones may have underflowed, as when one far center sets the unit


class Description(NamedTuple):
    labels: np.ndarray  # N
    inertia: float
    weights: np.ndarray  # K
    errors: np.ndarray  # K: each cluster's part of the inertia
    representatives: np.ndarray  # K: the position of the row nearest each center, or -1 where it has none


class Labeller:
    """A float64 model of the K x D `centers`, and the rule that ranks them in float32 wherever that is safe."""

    def __init__(self, centers: Any, distance: str, kernel: str, device: torch.device = CPU) -> None:
        require_choice("distance", distance, ("euclidean", "cosine"))
        self.centers, self.distance, self.kernel, self.device = centers, distance, kernel, device
        self._quick: tuple[Tensor, Model, Tensor] | None = None

    @cached_property
    def exact(self) -> Model:
        """Its points are the rows themselves, or their directions: even a shift would round them."""
        centers = as_tensor(self.centers).to(self.device)
        mean, deviation = Moments.of(centers).mean_and_deviation(len(centers))
        plain = Scaler(mean, deviation, torch.zeros_like(mean), 1.0, False, self.distance == "cosine")
        return self._model(plain, centers, torch.float64)

    @property
    def quick(self) -> Model:
        return self._in_float32()[0]

    def rule(self, batch: Batch, points: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the batch's labels, unless they are given, and the float64 squared distances of its `points`."""
        rows = batch.rows
        if isinstance(rows, SparseRows):
            return self.exact.nearest(self.exact.points(rows))
        labels = self._label(rows) if labels is None else labels.to(rows.device)
        squares = exact_squares(points, self.exact.state.centers, labels)
        self.exact.scaler.settle_zero_rows(points, squares)
        return labels, squares

    def labels(self, rows: Any) -> np.ndarray:
        batches = batches_of(Dataset.of_checked(rows), self.device)
        return torch.cat([self._label(batch.to(self.device).rows) for batch in batches]).cpu().numpy()

    def nearest(self, rows: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
        labels, distances = np.empty((len(rows), n), np.int32), self._empty_distances(rows, n)
        rank = self._rank_quickly if distances.dtype == np.float32 and n > 1 else self._rank_exactly
        for batch in batches_of(Dataset.of_checked(rows), self.device, 4 * n):
            found, squares = rank(batch.to(self.device).rows, n)
            _share_of(labels, batch).copy_(found)
            self._write_distances(squares, _share_of(distances, batch))
        return labels, distances

    def all_distances(self, rows: Any) -> np.ndarray:
        """Return N x K distances: Euclidean, or 1 - cos."""
        exact, distances = self.exact, self._empty_distances(rows, len(self.centers))
        offset = None if isinstance(rows, SparseRows) else self.quick.scaler.offset
        origin = offset.to(self.device) if offset is not None and offset.any() else None
        with nullcontext() if offset is None else threads_for(0):  # which leaves the cores to the dense product
            for batch in batches_of(Dataset.of_checked(rows), self.device):
                for span, squares in all_squares(exact, exact.points(batch.to(self.device).rows), origin):
                    self._write_distances(squares, _share_of(distances, batch)[span])
        return distances.clip(max=2, out=distances) if exact.scaler.cosine else distances

    def describe(self, rows: Any, weights: np.ndarray | None) -> Description:
        return self.describe_batches(batches_of(Dataset.of_checked(rows, weights), self.device), self.rule)

    def describe_batches(self, batches: Loader, rule: LabelRule) -> Description:
        centers, labels = self.exact.state.centers, []
        totals, inertia = centers.new_zeros(len(centers), 2), centers.new_zeros(())
        nearest = Representatives(World(), centers)
        for part in labelling(self.exact, batches, rule, rows_are_points=self.distance != "cosine"):
            nearest.update(part)
            errors = part.squares * part.weights
            terms = torch.stack([part.weights, errors], 1)
            add_by_slot(totals, picked(part.labels, part.members).long(), picked(terms, part.members))
            inertia += errors.sum()
            labels.append(part.labels)
        weights, errors_by_cluster = totals.cpu().numpy().T
        all_labels = torch.cat(labels).cpu().numpy()
        return Description(all_labels, float(inertia), weights, errors_by_cluster, nearest.compute().numpy())

    def _label(self, rows: Tensor) -> Tensor:
        """Rank in float32, and again in float64 the rows that float32 would blur."""
        if isinstance(rows, SparseRows):
            return self._label_exactly(rows)
        quick, blurs = self._in_float32()
        try:
            labels, squares = quick.nearest(quick.points(rows))
        except UserError:  # the rows are too large for float32
            return self._label_exactly(rows)
        if not self._is_lossless(rows) and len(doubtful := (squares <= blurs.index_select(0, labels)).nonzero()[:, 0]):
            labels[doubtful] = self._label_exactly(rows[doubtful])
        return labels

    def _label_exactly(self, rows: Tensor) -> Tensor:
        return self.exact.nearest(self.exact.points(rows))[0]

    def _is_lossless(self, rows: Tensor) -> bool:
        return float_type(self.centers) == np.float32 and not self.quick.scaler.rounds(rows)

    def _rank_exactly(self, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
        points = self.exact.points(rows)
        return nearest_centers(self.exact, points, n, self.rule(Batch(rows), points))

    def _rank_quickly(self, rows: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """Rank points in float32. Where rounding to those may show in the order or the distances, rank again."""
        if isinstance(rows, SparseRows) or not all_finite(points := self.quick.points(rows)):
            return self._rank_exactly(rows, n)
        if self._is_lossless(rows):
            return nearest_centers(self.quick, points, n)
        found, squares = nearest_centers(self.quick, points, min(n + 1, len(self.centers)))
        lengths = squares.sqrt()
        blurs = 4 * ROUNDING * (points.norm(dim=1) + lengths[:, -1])
        sure = (lengths.diff().amin(1) > blurs) & (lengths[:, 0] > SHOWN_ROUNDINGS * blurs + LEAST_SQUARE**0.5)
        found, squares = found[:, :n], squares[:, :n] * self.quick.scaler.unit**2
        if len(doubtful := (~sure).nonzero()[:, 0]):
            found[doubtful], squares[doubtful] = self._rank_exactly(rows[doubtful], n)
        return found, squares

    def _in_float32(self) -> tuple[Model, Tensor]:
        """Return the quick model, and the squared distance from each center within which that is not trusted."""
        centers, plain = self.exact.state.centers, self.exact.scaler
        if self._quick is None or self._quick[0] is not centers:  # a repair moves them
            scaler = Scaler.around(centers, plain.mean, plain.deviation, False, plain.cosine)
            quick = self._model(scaler, centers, torch.float32)
            blurs = rounding_squares(quick.state.centers) * TRUSTED_ROUNDINGS**2
            least = LEAST_SQUARE if blurs.isfinite().all() else torch.inf  # an overflow spoils every score
            self._quick = centers, quick, blurs.clamp(min=least)
        return self._quick[1:]

    def _model(self, scaler: Scaler, centers: Tensor, dtype: torch.dtype) -> Model:
        points = scaler.transform(centers.double(), self.device, dtype)
        return Model(scaler, TrainingState(points, Lloyd(), scaler.cosine), self.kernel)

    def _write_distances(self, squares: Tensor, out: Tensor) -> None:
        """Roots are three times quicker in float32, if the squares are within its range."""
        if squares.is_cpu and not self.exact.scaler.cosine:
            least, most = out.copy_(squares).aminmax()
            if least > 1 / SAFE_SQUARE and most < SAFE_SQUARE:
                out.sqrt_()
                return
        out.copy_(self.exact.distances(squares))

    def _empty_distances(self, rows: Any, width: int) -> np.ndarray:
        """They are float32 only if both the rows and the centers are."""
        return np.empty((len(rows), width), np.result_type(float_type(rows), self.centers.dtype))


def batches_of(dataset: Dataset, device: torch.device, more_cells: int = 0) -> Loader:
    """On a CPU, each row has room for its float64 point."""
    in_float64 = 2 * dataset.row_cells if device == CPU else 0
    return Loader.in_order(dataset, World(), device, more_cells=in_float64 + more_cells)


def _share_of(results: np.ndarray, batch: Batch) -> Tensor:
    assert batch.span is not None
    return torch.from_numpy(results[batch.span.start : batch.span.stop])

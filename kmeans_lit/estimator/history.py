"""What an estimator knows beyond its attributes, and how `partial_fit` goes on from there."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, as_tensor, without_autocast
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.lloyd import Refit
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.precision import precision_lost, rounding_squares
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.state import Method, Purpose
from kmeans_lit.core.stream import Stream
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for


@dataclass
class History:
    """How the centers with this `checksum` came about. Others were assigned or edited since."""

    checksum: int
    seed: int
    weights: np.ndarray  # K: of the rows that each cluster has had
    errors: np.ndarray  # K: their inertia
    fitter: Fitter | None
    streaming: bool = False

    @classmethod
    def of_stream(cls, centers: np.ndarray, fitter: Fitter) -> "History":
        assert fitter.model is not None
        model, state = fitter.model, fitter.model.state
        extras = _extras_so_far(state.method).cpu().numpy()
        weights, errors = extras[:, WEIGHT] * state.weight_unit, extras[:, ERROR] * model.in_input_units(1)
        return cls(checksum(centers), state.seed, weights, errors, fitter, True)

    def __getstate__(self) -> dict[str, Any]:
        """Only a stream needs its training state, and that leaves its device behind."""
        fitter = fitter_for(self.fitter.params, self.fitter.model) if self.streaming and self.fitter else None
        return vars(self) | {"fitter": fitter}


def _extras_so_far(method: Method) -> Tensor:
    if isinstance(method, Refit):
        assert method.totals is not None
        return method.totals[:, -EXTRAS:]
    assert isinstance(method, MiniBatch | Stream)
    averages = method.running.averages
    if isinstance(method, MiniBatch):
        return averages * method.schedule.rows
    return (averages * method.running.counts.sum() / averages[:, WEIGHT].sum()).nan_to_num()


def checksum(centers: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(centers, np.float64).data)


@without_autocast()
def start_stream(params: Hyperparameters, history: History | None, batch: Batch, device: torch.device) -> Fitter:
    """Return a fitter at the centers `params.init`, each as heavy as its `history`, and ready for this first batch."""
    centers, fitter, held = as_tensor(params.init), fitter_for(params), HeldBatches()
    fitter.begin(World(), device, resume=False)
    for part in (Batch(centers), batch):  # the coordinates must suit the rows to come, and those before
        held.add(part, World())
    survey, drawn = held.survey(params.seed, whole=False)
    fitter.start(survey, lambda size: (drawn.rows, drawn.weights_or_ones()))
    assert fitter.model is not None
    if history is None or len(history.weights) != len(centers):
        return fitter
    model, state = fitter.model, fitter.model.state
    points = model.scaler.transform(centers, device, torch.float64)
    weights = as_tensor(history.weights).to(points) / state.weight_unit
    state.inertia = float(history.errors.sum()) / model.in_input_units(1)
    if precision_lost(weights @ rounding_squares(points), state.inertia):
        state.use_float64()
    state.centers = points.to(state.centers, copy=True)
    if state.max_relocations:  # the rows behind these centers do not come again, so they must not be forgotten
        state.method = Stream(replace(RunningStats.empty(state.centers, state.rng(Purpose.AXES)), counts=weights))
    else:
        errors = as_tensor(history.errors).to(points) / model.in_input_units(1)
        totals = torch.column_stack([weights[:, None] * points, weights, errors, torch.zeros_like(errors)])
        state.method = Refit(totals)
    return fitter

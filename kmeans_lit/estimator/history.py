"""What an estimator knows beyond its attributes, and how `partial_fit` goes on from there."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kmeans_lit.core.batch import Batch, as_tensor, without_autocast
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.totals import joined, needs_float64
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT, totals_device
from kmeans_lit.parallel.distributed import World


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
        state, unit = fitter.model.state, fitter.model.scaler.unit
        assert state.recent is not None
        faded = joined(state.recent[..., -EXTRAS:])
        extras = (faded * (state.seen / faded[:, WEIGHT].sum())).nan_to_num().cpu().numpy()
        return cls(checksum(centers), state.seed, extras[:, WEIGHT], extras[:, ERROR] * unit**2, fitter, True)

    def __getstate__(self) -> dict[str, Any]:
        """Only a stream needs its training state, and that leaves its device behind."""
        fitter = Fitter(self.fitter.params, self.fitter.model) if self.streaming and self.fitter else None
        return vars(self) | {"fitter": fitter}


def checksum(centers: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(centers, np.float64).data)


@without_autocast()
def start_stream(params: Hyperparameters, history: History | None, batch: Batch, device: torch.device) -> Fitter:
    """Return a fitter at the centers `params.init`, each as heavy as its `history`, and ready for this first batch."""
    centers, fitter, held = as_tensor(params.init), Fitter(params), HeldBatches()
    fitter.begin(World(), device, resume=False)
    for part in (Batch(centers), batch):  # the coordinates must suit the rows to come, and those before
        held.add(part, World())
    survey, drawn = held.survey(params.seed, whole=False)
    fitter.start(survey, lambda size: (drawn.rows, drawn.weights_or_ones()))
    assert fitter.model is not None
    state, scaler = fitter.model.state, fitter.model.scaler
    if history is not None and len(history.weights) == len(centers):
        points = scaler.transform(centers, totals_device(device), torch.float64)
        weights, errors = (as_tensor(part).to(points) for part in (history.weights, history.errors))
        state.recent, state.seen = points.new_zeros(len(points), 2, points.shape[1] + EXTRAS), weights.sum()
        past = state.recent[:, 0]
        past[:, :-EXTRAS], past[:, WEIGHT], past[:, ERROR] = weights[:, None] * points, weights, errors / scaler.unit**2
        if needs_float64(state.recent, state.centers, True, torch.inf):
            state.use_float64()
            state.centers = points
    return fitter

"""Lightning's validation and test loops, as an evaluation."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.devices import CPU
from kmeans_lit.core.evaluate.labelling import Observer, evaluate
from kmeans_lit.core.evaluate.metrics import CalinskiHarabasz, Inertia, Summed
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.model import Model
from kmeans_lit.gpus import APPLE
from kmeans_lit.lightning.encoder import Encoder
from kmeans_lit.lightning.gradient_free import GradientFreeModule
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.codebooks import Codebooks
from kmeans_lit.variants.codebooks.errors import BookErrors


class ValidatingModule(GradientFreeModule):
    fitter: Fitter
    encode: Encoder | None
    observers: Sequence[Observer] = ()  # fed in place of the scores, by a command that writes results

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Stay on the CPU if the device is Apple's GPU. A stock Trainer chooses that by itself."""
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is None or device.type != "mps":
            return super().to(*args, **kwargs)
        warnings.warn(APPLE, RuntimeWarning, stacklevel=1)
        return super().to(CPU)

    def rows_of(self, batch: Any) -> Batch:
        if self.encode is None:
            return Batch.of(batch)
        with self.trainer.precision_plugin.forward_context():
            return self.encode(batch, self.device)

    def on_validation_epoch_start(self) -> None:
        self._scores: dict[int, dict[str, Summed]] = {}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self.fitter.model is None:  # Lightning's sanity check comes before any training
            return
        model, world = self.fitter.model.to(self.device), World.of(self.trainer)
        if not self.observers and dataloader_idx not in self._scores:
            self._scores[dataloader_idx] = _scores_of(model, world)
        evaluate(model, [self.rows_of(batch)], self.observers or list(self._scores[dataloader_idx].values()))

    def on_validation_epoch_end(self) -> None:
        stage, loaders, self._scores = "test" if self.trainer.testing else "val", self._scores, {}
        for index, scores in loaders.items():
            suffix = f"/{index}" if len(loaders) > 1 else ""
            for name, score in scores.items():
                self.log(f"{stage}_{name}{suffix}", float(score.compute()), sync_dist=True)
                score.discard()

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end


def _scores_of(model: Model, world: World) -> dict[str, Summed]:
    if isinstance(model, Codebooks):
        return {"inertia": BookErrors(world, model)}
    centers = model.state.centers
    return {
        "inertia": Inertia(world, centers, model.scaler.unit),
        "calinski_harabasz": CalinskiHarabasz(world, centers),
    }

"""Lightning's validation and test loops, as an evaluation."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils._pytree import tree_any, tree_map_only

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.devices import CPU
from kmeans_lit.core.evaluate.labelling import Observer, evaluate
from kmeans_lit.core.evaluate.metrics import Agreement, CalinskiHarabasz, Inertia, Summed
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.model import Model
from kmeans_lit.data.user_values import classes_in, read_rows
from kmeans_lit.errors import UserError
from kmeans_lit.gpus import APPLE
from kmeans_lit.lightning.encoder import Encoded, Encoder
from kmeans_lit.lightning.gradient_free import GradientFreeModule
from kmeans_lit.lightning.shares import Padding
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for
from kmeans_lit.variants.codebooks import Codebooks
from kmeans_lit.variants.codebooks.errors import BookErrors


class ValidatingModule(GradientFreeModule):
    fitter: Fitter
    encode: Encoder | None
    observers: Sequence[Observer] = ()  # fed in place of the scores, by a command that writes results
    _needs_encoder = False  # if the checkpoint was made with one
    _draft: Model | None = None
    _is_padding = False  # the batch under way

    @property
    def _datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Stay on the CPU if the device is Apple's GPU. A stock Trainer chooses that by itself."""
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is None or device.type != "mps":
            return super().to(*args, **kwargs)
        warnings.warn(APPLE, RuntimeWarning, stacklevel=1)
        return super().to(CPU)

    def _apply_batch_transfer_handler(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        """The steps move only the rows, and without a wait. A user's own hooks expect all of the batch to move."""
        hooks, owners = ("transfer_batch_to_device", "on_after_batch_transfer"), (self, self._datamodule)
        if any(is_overridden(hook, owner) for hook in hooks for owner in owners):
            return super()._apply_batch_transfer_handler(batch, self.device, dataloader_idx)
        return batch

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        self._is_padding = tree_any(lambda part: isinstance(part, Padding), batch)  # loaders may be combined
        if self._is_padding:
            batch = tree_map_only(Padding, lambda padding: padding.batch, batch)
        return super()._on_before_batch_transfer(batch, dataloader_idx)

    def rows_of(self, batch: Any) -> Batch:
        """Return the rows of a step's batch, as the model takes them. Our own loaders have prepared theirs."""
        taken = batch if isinstance(batch, Batch) else self._read(batch)
        return taken.select(torch.arange(0)) if self._is_padding else taken

    def _read(self, batch: Any) -> Batch:
        if self.encode is not None:
            with self.trainer.precision_plugin.forward_context():
                taken = self.encode(batch, self.device)
        elif self._needs_encoder:
            raise UserError("This model was fitted through an encoder. Give it again, or nn.Identity() for features.")
        else:
            taken = Batch.of(batch)
        if (model := self.fitter.model) is not None and model.preparation is not None:
            taken = Batch(read_rows(taken.rows, model).rows, taken.weights)
        if not self.training:
            taken.classes = classes_in(batch, len(taken.rows))
        return taken

    def rows_in(self, loader: Iterable) -> Encoded:
        """Return a loader's rows outside Lightning's loops, by way of the same hooks."""

        def rows_of(batch: Any) -> Batch:
            batch = self._on_before_batch_transfer(self.trainer.precision_plugin.convert_input(batch))
            return self.rows_of(self._apply_batch_transfer_handler(batch))

        return Encoded(loader, rows_of)

    def _model_so_far(self) -> Model | None:
        """While batches are held back for the sample, this is a draft from those, on which the fit does not build."""
        params, held = self.fitter.params, self.fitter.held
        if self.fitter.model is None and self._draft is None and held.count:
            k = min(params.k, held.count) if isinstance(params.init, str) else params.k
            fitter = fitter_for(replace(params, k=k))
            fitter.held, fitter.device = held, self.device
            fitter.finish()
            self._draft = fitter.model
        return self.fitter.model or self._draft

    def on_validation_epoch_start(self) -> None:
        self._scores: dict[int, tuple[dict[str, Summed], Agreement]] = {}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if (model := self._model_so_far()) is None:  # Lightning's sanity check comes before any training
            return
        model, world, observers = model.to(self.device), World.of(self.trainer), self.observers
        if not observers:
            if dataloader_idx not in self._scores:
                self._scores[dataloader_idx] = _scores_of(model, world), Agreement(world, model.k)
            scores, agreement = self._scores[dataloader_idx]
            observers = [*scores.values(), agreement]
        evaluate(model, [self.rows_of(batch)], observers)

    def on_validation_epoch_end(self) -> None:
        stage, loaders, self._scores = "test" if self.trainer.testing else "val", self._scores, {}
        for index, (scores, agreement) in loaders.items():
            suffix = f"/{index}" if len(loaders) > 1 else ""
            values = {name: float(score.compute()) for name, score in scores.items()} | agreement.compute()
            self.log_dict({f"{stage}_{name}{suffix}": value for name, value in values.items()}, sync_dist=True)
            for score in scores.values():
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

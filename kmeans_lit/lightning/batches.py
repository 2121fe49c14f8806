"""From a loader's batches to rows. Lightning has no public hooks for a module that must see to its loaders."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils._pytree import tree_any, tree_map_only

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.devices import CPU
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.data.loader import Loader
from kmeans_lit.data.user_values import read_rows
from kmeans_lit.errors import UserError
from kmeans_lit.gpus import APPLE
from kmeans_lit.lightning.encoder import Encoder
from kmeans_lit.lightning.gathering import gathering
from kmeans_lit.lightning.gradient_free import GradientFreeModule
from kmeans_lit.lightning.shares import Padding, shared_out
from kmeans_lit.parallel.distributed import World


class ReadingModule(GradientFreeModule):
    fitter: Fitter
    encode: Encoder | None
    _needs_encoder = False  # if the checkpoint was made with one
    _is_padding = False  # the batch under way

    @property
    def _datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        vars(self.trainer.strategy)["process_dataloader"] = partial(_process_dataloader, self.trainer)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Stay on the CPU if the device is Apple's GPU. A stock Trainer chooses that by itself."""
        device = torch._C._nn._parse_to(*args, **kwargs)[0]
        if device is None or device.type != "mps":
            return super().to(*args, **kwargs)
        warnings.warn(APPLE, RuntimeWarning, stacklevel=1)
        return super().to(CPU)

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if batch is None:  # Lightning would skip the step, for which other processes wait
            raise UserError("A batch cannot be None. One with no rows will do.")
        self._is_padding = tree_any(lambda part: isinstance(part, Padding), batch)  # loaders may be combined
        if self._is_padding:
            batch = tree_map_only(Padding, lambda padding: padding.batch, batch)
        return super()._on_before_batch_transfer(batch, dataloader_idx)

    def _apply_batch_transfer_handler(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        """The steps move only the rows, and without a wait. A user's own hooks expect all of the batch to move."""
        hooks, owners = ("transfer_batch_to_device", "on_after_batch_transfer"), (self, self._datamodule)
        if any(is_overridden(hook, owner) for hook in hooks for owner in owners):
            return super()._apply_batch_transfer_handler(batch, self.device, dataloader_idx)
        return batch

    def rows_of(self, batch: Any) -> Batch:
        """Return the rows of a step's batch, as the model takes them. Our own loaders have prepared theirs."""
        if isinstance(batch, Batch):
            taken = batch
        elif self.encode is not None:
            with self.trainer.precision_plugin.forward_context():
                taken = self.encode(batch, self.device)
        elif self._needs_encoder:
            raise UserError("This model was fitted through an encoder. Give it again, or nn.Identity() for features.")
        else:
            taken = Batch.of(batch)
        if taken is not batch and (model := self.fitter.model) is not None and model.preparation is not None:
            taken = Batch(read_rows(taken.rows, model).rows, taken.weights)
        return taken.select(torch.arange(0)) if self._is_padding else taken


class Rereading:
    """The rows of the training loaders outside Lightning's loops, by way of the same hooks, any number of times."""

    def __init__(self, module: ReadingModule) -> None:
        theirs: Any = module.trainer.fit_loop._combined_loader
        self.module, self.loader = module, CombinedLoader(theirs.iterables, theirs._mode)
        self.unread: Iterator = iter(())

    def __iter__(self) -> Iterator[Batch]:
        module, self.unread = self.module, (batch for batch, _, _ in self.loader)
        for batch in self.unread:
            batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch))
            yield module.rows_of(module._apply_batch_transfer_handler(batch))


def _process_dataloader(trainer: lightning.Trainer, loader: Any) -> Any:
    """Replaces the strategy's own method, which gets each loader once Lightning has added its sampler."""
    loader = type(trainer.strategy).process_dataloader(trainer.strategy, loader)
    is_shared_out = isinstance(loader, Loader) and loader.batches.world == World.of(trainer)
    if is_shared_out or not isinstance(trainer.lightning_module, ReadingModule):
        return loader
    return gathering(loader) if trainer.predicting else shared_out(gathering(loader), World.of(trainer))

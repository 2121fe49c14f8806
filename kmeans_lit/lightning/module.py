"""The LightningModule: it hands Lightning's batches to a `Fitter`, or to an evaluation."""

import io
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from kmeans_lit import checkpoint
from kmeans_lit.core.evaluate.labelling import labelling
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.loader import Loader
from kmeans_lit.data.user_values import checkpoint_named, read_init, read_rows
from kmeans_lit.errors import UserError
from kmeans_lit.export import PlainModel
from kmeans_lit.lightning.batches import Rereading
from kmeans_lit.lightning.datamodule import KMeansDataModule
from kmeans_lit.lightning.encoder import Encoder
from kmeans_lit.lightning.origin import options_from, starting_model
from kmeans_lit.lightning.shares import Share
from kmeans_lit.lightning.trainer import budget_of
from kmeans_lit.lightning.validation import ValidatingModule
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for
from kmeans_lit.variants.codebooks import books_of


class KMeansModule(ValidatingModule):
    """K-means from any DataLoader, or from a `KMeansDataModule`. docs/reference/options.md explains the arguments.

    A batch is N x D rows, a tuple that begins with them, or {"rows": N x D, "weights": N}.
    The fitted module maps N x D rows to N labels, and `centers` is K x D. With `levels` or `parts` it maps them to
    N x M codes. An `encoder` turns a batch of any other kind into rows: see docs/features.md.
    `init` may be an earlier model, as a fitted module or its checkpoint: see docs/new-data.md.

    >>> import lightning, torch
    >>> rows, module = torch.tensor([[0.0], [2.0], [10.0], [12.0]]), KMeansModule(k=2)
    >>> lightning.Trainer(max_epochs=10, barebones=True).fit(module, torch.utils.data.DataLoader(rows, 2))
    >>> module.centers[module(rows)].flatten().tolist()
    [1.0, 1.0, 11.0, 11.0]
    """

    _pass_is_whole = True
    fills_empty_clusters = True  # after a fit, which may take part of another pass

    def __init__(
        self, k: int | None = None, algorithm: str = "minibatch", init: Any = "k-means++", distance: str | None = None,
        tol: Any = None, kernel: str = "auto", seed: int = 0, sample_size: int | None = None,
        relocate: str | bool = "auto", routing: str = "auto", min_size: int | None = None,
        max_size: int | None = None, levels: int | None = None, parts: int | None = None,
        encoder: Callable[[Any], Any] | None = None, balance: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        shape: dict[str, Any] = {"k": k, "distance": distance, "levels": levels, "parts": parts}
        if (earlier := self._module_named(init)) is None:
            shape = {name: value for name, value in shape.items() if value is not None} | {"init": read_init(init)}
        else:
            shape = options_from(earlier.model, shape)
            min_size = earlier.fitter.params.min_size if min_size is None else min_size
            max_size = earlier.fitter.params.max_size if max_size is None else max_size
            balance = earlier.fitter.params.balance if balance is None else balance
        params = Hyperparameters(
            algorithm=algorithm, tol=tol, kernel=kernel, sample_size=sample_size, relocate=relocate, routing=routing,
            min_size=min_size, max_size=max_size, balance=False if balance is None else balance, seed=seed, **shape,
        )  # fmt: skip
        self.fitter = fitter_for(params)
        self.fitter.model = self._before = None if earlier is None else starting_model(earlier.model)
        self.encode = None if encoder is None else Encoder(encoder)
        self.hparams.update(checkpoint.save_hyperparameters(self.fitter.params))
        self._log_hyperparams = True

    @property
    def hparams_initial(self) -> Any:
        """What loggers get. Lightning refuses a name that the DataModule has too, as it often has `seed`."""
        taken = getattr(self._datamodule, "hparams", ())
        shown = {name: "given" if isinstance(value, Tensor) else value for name, value in self.hparams.items()}
        return {f"model.{name}" if name in taken else name: value for name, value in shown.items()}

    @staticmethod
    def _module_named(init: Any) -> "KMeansModule | None":
        if (path := checkpoint_named(init)) is not None:
            try:
                init = KMeansModule.load_from_checkpoint(io.BytesIO(path.read_bytes()), "cpu", weights_only=True)
            except UserError:
                raise
            except Exception as error:  # damage can surface as nearly anything
                raise UserError(f"init: {path} is missing or damaged, or is not a kmeans_lit checkpoint.") from error
        return init if isinstance(init, KMeansModule) else None

    @property
    def model(self) -> Model:
        if (model := self._model_so_far()) is None or model.k < self.fitter.params.k:
            raise UserError("This KMeansModule has no centers yet. Fit it, or load a checkpoint.")
        return model.to(self.anchor.device)

    @property
    def centers(self) -> Tensor:
        """K x D, in the input's units, as float64 on the CPU. `model.preparation` restores prepared ones."""
        return self.model.centers

    def forward(self, rows: Any) -> Tensor:
        return self.model.predict(read_rows(rows, self.model).to(self.device).rows)

    def fitted_labels(self, data: KMeansDataModule) -> Tensor:
        """Return a label for each row of the `data` that was fitted, within the size bounds if there are any.

        All processes must ask, and each gets all the labels.
        """
        model, world, parts = self.model, self.fitter.world, []
        data.start(self.fitter)
        loader = Loader.in_order(data.dataset(model).as_fitted(model), world, model.device)
        for labelled in labelling(model, loader, self.fitter.label_rule(loader)):
            parts += world.all_gather(labelled.batch.spread(labelled.labels.long(), -1))
        return torch.cat(parts)

    def export(self) -> torch.nn.Module:
        """Return a copy in plain torch, with only buffers: `plain(rows)` gives labels or codes, `plain.decode` rows."""
        if self.model.preparation is not None and self.model.preparation.changes_rows:
            raise UserError("A model with categories or compressed amounts has no plain form. Call the module itself.")
        return PlainModel(self.model)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        batch = self.rows_of(batch).to(self.device)
        return batch.spread(self.model.predict(batch.rows), -1)

    def on_fit_start(self) -> None:
        self.fitter.begin(World.of(self.trainer), self.device, resume=self.trainer.ckpt_path is not None)
        self._before, self._draft = self.fitter.model, None
        if isinstance(data := self._datamodule, KMeansDataModule):
            if self.encode is not None:
                raise UserError("A KMeansDataModule gives rows as they are. With an encoder, fit from your own loader.")
            data.start(self.fitter)
            self._hand_down()
        self.trainer.should_stop |= self.fitter.stopped

    def on_train_start(self) -> None:
        self._pass_is_whole = not self.fitter.mid_pass or self._resume_loader()
        self._validation_period, self._is_filled = self.trainer.check_val_every_n_epoch, False
        self._epoch_was_resumed = self.trainer.ckpt_path is not None  # it may have no step left
        self._epoch_began, self._epoch_first_step = time.perf_counter(), self.global_step

    def _resume_loader(self) -> bool:
        """Have the loader go on in the middle of a pass. Tell whether it is sure to give just the rows left."""
        loader, loop = self.trainer.train_dataloader, cast(Any, self.trainer.fit_loop)
        if not sized_len(loader):  # it starts over, or was saved a batch ahead of the model
            return False
        if hasattr(loader, "load_state_dict"):
            return not isinstance(loader, Share) or self.trainer.world_size == 1  # a share may have run out
        # Lightning would start it over and end it early, so that the last rows never came.
        for _ in range(loop.epoch_loop.batch_progress.current.processed):
            next(loop._data_fetcher.iterator, None)
        return False

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch, trainer, last = self.rows_of(batch), self.trainer, self.trainer.is_last_batch
        if self.fitter.started:  # or else it is held back for the sample, on the host
            batch.to(self.device)
            self.model.tree = {}  # a loaded one would not fit the centers once they have moved
        if batch.last is not None:  # our own loader knows best, but `limit_train_batches` shortens its pass
            last = batch.last or (self.fitter.started and self.model.state.steps + 1 >= trainer.num_training_batches)
        self.fitter.step(batch, last, replace(budget_of(trainer), pass_is_whole=self._pass_is_whole))
        self._pass_is_whole, self._draft = self._pass_is_whole or last, None
        self._hand_down()
        trainer.should_stop |= self.fitter.stopped
        if self._is_at_limit(self.global_step + 1):  # a callback may save this step before `on_train_batch_end`
            self._fill_empty_clusters()
        return self.anchor.detach()

    def _is_at_limit(self, steps: int) -> bool:
        trainer = self.trainer
        return steps == trainer.max_steps or (trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs)

    def on_train_batch_end(self, *_: Any) -> None:
        """Have the last model validated. Lightning does that when it is told to stop, if the epoch is due."""
        trainer = self.trainer
        trainer.should_stop |= self._is_at_limit(self.global_step)
        if trainer.should_stop and trainer.fit_loop._can_stop_early:
            self._fill_empty_clusters()
            if self._validation_period != 1:
                trainer.check_val_every_n_epoch = None

    def on_train_epoch_end(self) -> None:
        if self.fitter.pass_inertia is not None:
            self.log("inertia", self.fitter.pass_inertia, prog_bar=True, sync_dist=True)
            self.log("seconds", time.perf_counter() - self._epoch_began, sync_dist=True)
        elif any(getattr(callback, "monitor", None) == "inertia" for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            # Without a whole pass, an estimate must do, or EarlyStopping would raise.
            errors = [book.in_input_units(book.state.inertia) for book in books_of(self.model)]
            self.log("inertia", errors[-1] if self.fitter.params.levels else sum(errors), logger=False, sync_dist=True)
        if self.global_step == self._epoch_first_step and not self._epoch_was_resumed:
            self.trainer.should_stop = True  # the loader was a generator, and is used up
        self._epoch_was_resumed = False
        self.fitter.pass_inertia = None
        self._epoch_began, self._epoch_first_step = time.perf_counter(), self.global_step

    def on_train_end(self) -> None:
        self.trainer.check_val_every_n_epoch = self._validation_period
        self._fill_empty_clusters()
        self.fitter.finish()
        self._hand_down()

    def _fill_empty_clusters(self) -> None:
        """Do this once, as soon as the fit is known to end, so that its last validation and checkpoint show it."""
        if self._is_filled or not self.fills_empty_clusters:
            return
        trainer, fitter, self._is_filled = self.trainer, self.fitter, True
        if isinstance(ours := trainer.train_dataloader, Loader):  # in order, which is quicker
            fitter.finish(Loader.in_order(ours.batches.dataset, fitter.world, self.device))
            return
        loaders = (rows := Rereading(self)).loader.flattened
        # A stream may never end, or come only once, unless it has ended twice already.
        repeats = trainer.num_training_batches == math.inf and fitter.started and self.model.state.passes > 1
        # A loader that keeps its place may give only the rest of a pass, and must be left where it was.
        keeps_place = any(hasattr(loader, "state_dict") for loader in loaders)
        is_midway = fitter.mid_pass or trainer.limit_train_batches != 1
        if (repeats or all(map(sized_len, loaders))) and not (keeps_place and is_midway):
            fitter.finish(rows)
            self._hand_down()
            for _ in rows.unread if keeps_place else ():
                pass

    def _hand_down(self) -> None:
        """Once a fit has made its model, that takes over what the one before it says of the input."""
        if (before := self._before) is not None and (model := self.fitter.model) is not None and model is not before:
            model.preparation, model.reading, model.origin = before.preparation, before.reading, before.origin
            self._before = None

    def cpu(self) -> Self:
        """Lightning calls this however a fit ends. The module may live on, but its device's memory is free."""
        if self.encode is not None:
            self.encode.go_home()
        if self.fitter.model is not None:
            self.fitter.model.to(torch.device("cpu"))
        if self._trainer is not None and (results := self.trainer._results) is not None:
            results.batch = None  # which Lightning keeps after an exception
        return super().cpu()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """A device gets the module only once it is loaded, since some of it stays on the CPU."""
        kwargs["_instantiator"] = None  # or Lightning would call what the checkpoint names
        if not isinstance(map_location, str | torch.device):
            return super().load_from_checkpoint(checkpoint_path, map_location, *args, **kwargs)
        return super().load_from_checkpoint(checkpoint_path, "cpu", *args, **kwargs).to(map_location)

    def get_extra_state(self) -> dict[str, Any] | None:
        return checkpoint.save_fitter(self.fitter)

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        params, self._draft = self.fitter.params, None
        self.fitter = fitter_for(params) if state is None else checkpoint.load_fitter(state, params)

    def on_save_checkpoint(self, stored: dict[str, Any]) -> None:
        stored["format_version"] = checkpoint.FORMAT_VERSION
        stored["encoded"] = self._needs_encoder or self.encode is not None

    def on_load_checkpoint(self, stored: dict[str, Any]) -> None:
        self._needs_encoder = stored.get("encoded", False)

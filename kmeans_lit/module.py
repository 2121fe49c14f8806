"""The LightningModule."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import lightning
import torch
from torch import Tensor

from kmeans_lit.algorithm.fit import Phase
from kmeans_lit.data.batch import Batch
from kmeans_lit.data.datamodule import KMeansDataModule, Schema
from kmeans_lit.data.first_batches import FirstBatches
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import totals_device
from kmeans_lit.metrics import CalinskiHarabasz, Inertia
from kmeans_lit.model import FORMAT_VERSION, Model, Settings
from kmeans_lit.space import Space

REQUESTS = ("save", "stop")
GPU_STEPS_PER_LOOK = 8  # looking at a result makes the host wait for the GPU


class KMeansModule(lightning.LightningModule):
    """K-means from any DataLoader, or from a `KMeansDataModule`. docs/options.md explains the arguments.

    A batch is N x D rows, a tuple that begins with them, or {"rows": ..., "weights": ...}.
    Calling the fitted module on rows returns their labels.
    """

    def __init__(
        self,
        k: int = 4,
        algorithm: str = "minibatch",
        init: Any = "k-means++",
        distance: str = "euclidean",
        tol: float | None = None,
        kernel: str = "auto",
        seed: int = 0,
        sample_size: int | None = None,
    ) -> None:
        super().__init__()
        self.settings = Settings.check(k, algorithm, init, distance, tol, kernel, seed, sample_size)
        self.hparams.update(vars(self.settings))
        # DDP and the optimizer need a parameter. The centers stay out of their hands, and out of reach of casts.
        self.anchor = torch.nn.Parameter(torch.zeros(()))
        self._model: Model | None = None
        self._first_batches = FirstBatches()
        self._pass_inertia: float | None = None
        self._planned = self._pass_spoilt = False
        # A callback adds to `requested` in any process, and finds it in `granted` in all of them at the same step.
        self.requested: set[str] = set()
        self.granted: set[str] = set()

    @property
    def model(self) -> Model:
        if self._model is None:
            raise UserError("This KMeansModule has no centers yet. Fit it, or load a checkpoint.")
        if self._model.fit.centers.device != self.anchor.device:
            self._model.fit.to(self.anchor.device)
        return self._model

    @property
    def centers(self) -> Tensor:
        """K x D, in the input's units, as float64 on the CPU."""
        return self.model.centers

    @property
    def schema(self) -> Schema | None:
        model = self._model
        return None if model is None else Schema(model.columns, model.missing, model.space.mean)

    def forward(self, rows: Any) -> Tensor:
        return self.model.label(Batch.of(self.model.in_fitted_order(rows)).to(self.device).rows).labels.long()

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)

    def on_fit_start(self) -> None:
        data, resumed = getattr(self.trainer, "datamodule", None), self.trainer.ckpt_path is not None
        self._first_batches, self._planned = FirstBatches(), isinstance(data, KMeansDataModule)
        if isinstance(data, KMeansDataModule):
            self._follow(data, resumed)
        elif self._model is not None and not resumed:
            self._model.fit.reopen()
        if self._model is not None and self._model.fit.stopped:
            self.trainer.should_stop = True

    def on_train_start(self) -> None:
        # A loader that cannot resume starts the epoch over but ends it early: some rows come twice, some never.
        resumable = hasattr(self.trainer.train_dataloader, "load_state_dict")
        self._pass_spoilt = self._model is not None and self._model.fit.steps > 0 and not resumable
        self._epoch_began, self._epoch_first_step = time.perf_counter(), self.global_step

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        last = self.trainer.is_last_batch if batch.last is None else batch.last
        if self._planned:  # `limit_train_batches` shortens a pass
            last |= self.model.fit.steps + 1 >= self.trainer.num_training_batches
        with torch.autocast(self.device.type, enabled=False):
            if self._model is not None:
                self._learn(batch, last)
            else:
                held = self._first_batches.add(batch, World.of(self.trainer))
                if last or held >= self.settings.sample_rows(batch.rows.shape[1]):
                    self._start_from_first_batches(last)
        return self.anchor.detach()

    def on_train_epoch_end(self) -> None:
        if self._pass_inertia is not None:
            # Every process has the same inertia already, so there is nothing to synchronize.
            self.log("inertia", self._pass_inertia, prog_bar=True, rank_zero_only=True)
            self.log("seconds", time.perf_counter() - self._epoch_began, rank_zero_only=True)
        if self.global_step == self._epoch_first_step and not self._planned and self.trainer.ckpt_path is None:
            self.trainer.should_stop = True  # the loader was a generator, and is used up
        self._pass_inertia, self._epoch_began, self._epoch_first_step = None, time.perf_counter(), self.global_step

    def on_train_end(self) -> None:
        if self._first_batches.batches:
            self._start_from_first_batches(last=False)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self._model is None:  # Lightning's sanity check comes before any training
            return
        points, labels, squares = self.model.label(batch.rows)
        if dataloader_idx not in self._scores:
            options: dict[str, Any] = {"sync_on_compute": self.trainer.world_size > 1}
            metrics = Inertia(**options), CalinskiHarabasz(self.model.fit.centers, **options)
            self._scores[dataloader_idx] = [metric.to(totals_device(self.device)) for metric in metrics]
        self._scores[dataloader_idx][0].update(squares, batch.weights)
        self._scores[dataloader_idx][1].update(points, labels)

    def on_validation_epoch_start(self) -> None:
        self._scores: dict[int, list[Any]] = {}

    def on_validation_epoch_end(self) -> None:
        stage = "test" if self.trainer.testing else "val"
        for index, (inertia, separation) in self._scores.items():
            suffix = f"/{index}" if len(self._scores) > 1 else ""
            self.log(f"{stage}_inertia{suffix}", float(inertia.compute()) * self.model.space.unit**2, sync_dist=True)
            self.log(f"{stage}_calinski_harabasz{suffix}", float(separation.compute()), sync_dist=True)

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return batch.spread(self.model.label(batch.rows).labels.long(), -1)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Batch:
        return Batch.of(batch).to(device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _CountingOptimizer([self.anchor], {})

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """There are no gradients."""

    def get_extra_state(self) -> dict[str, Any] | None:
        return None if self._model is None else self._model.state()

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        self._model = None if state is None else Model.from_state(state, self.settings.kernel)
        if self._model is not None:
            self._model.require(self.settings)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = FORMAT_VERSION

    def _follow(self, data: KMeansDataModule, resumed: bool) -> None:
        settings = self.settings
        if self.schema is None:
            self._start_from_data(data, settings)
        elif not resumed:
            data.expect(self.schema)
            self._start_from_data(data, replace(settings, init=self.centers))
        elif self.model.space.standardized != (data.config.scale == "standard"):
            raise UserError(
                f"The checkpoint was not made with scale={data.config.scale}. Resume with the same scaling."
            )
        fit = self.model.fit
        if not data.survey.seekable and fit.phase == Phase.EXPLORE:
            fit.phase = Phase.FINISH  # batches come in the file's order, to which exact passes are blind
        data.follow(settings.k, settings.algorithm == "minibatch", settings.seed, lambda: fit.steps)

    def _start_from_data(self, data: KMeansDataModule, settings: Settings) -> None:
        survey = data.survey
        settings.require_rows(survey.count, len(survey.mean))
        size = settings.sample_rows(len(survey.mean))
        rows, weights = data.sample(size, settings.seed)
        space = Space.around(
            rows, survey.mean, survey.deviation, data.config.scale == "standard", settings.distance == "cosine"
        )
        total = len(rows) if len(rows) < size else survey.count
        self._model = Model.start(settings, space, rows, weights, total, self.device, World.of(self.trainer))
        self._model.columns, self._model.missing = data.source.columns, data.config.missing

    def _start_from_first_batches(self, last: bool) -> None:
        settings, world, first = self.settings, World.of(self.trainer), self._first_batches
        self._first_batches = FirstBatches()
        rows, weights, mean, deviation = first.sample(world, settings.seed)
        settings.require_rows(math.inf if isinstance(settings.init, Tensor) else len(rows), rows.shape[1])
        total = len(rows) if last else 2 * len(rows)  # a stream's length is unknown; this only guides the effort
        size = max(settings.sample_rows(rows.shape[1]), settings.k)
        space = Space.around(rows, mean, deviation, False, settings.distance == "cosine")
        self._model = Model.start(settings, space, rows[:size], weights[:size], total, self.device, world)
        for batch in first.batches:
            self._learn(batch.to(self.device), last and batch is first.batches[-1])

    def _learn(self, batch: Batch, last: bool) -> None:
        model, trainer = self.model, self.trainer
        flags = torch.zeros(len(REQUESTS), dtype=torch.float64, device=totals_device(self.device))
        for request in self.requested:
            flags[REQUESTS.index(request)].fill_(1)
        flags = model.step(batch.rows, batch.weights, World.of(trainer), flags)
        self.granted = set()
        if last or flags.device.type == "cpu" or model.fit.steps % GPU_STEPS_PER_LOOK == 0:
            if not model.fit.is_finite():
                raise UserError(f"Batch {model.fit.steps - 1}, or one just before it, holds NaN or an infinity.")
            self.granted = {request for request, flag in zip(REQUESTS, flags.tolist(), strict=True) if flag}
            self.requested -= self.granted
        if last and self._pass_spoilt:
            self._pass_spoilt = False
            model.fit.drop_pass()
        elif last:
            limit = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
            inertia = model.fit.end_pass(self.settings.tol, passes_left=limit - trainer.current_epoch - 1)
            self._pass_inertia = inertia * model.space.unit**2
            trainer.should_stop |= model.fit.stopped is not None


def check_trainer(trainer: lightning.Trainer) -> None:
    if trainer.precision in ("16-true", "bf16-true"):
        raise UserError(f"precision={trainer.precision} rounds the data before clustering it. Use 32-true.")
    if trainer.accumulate_grad_batches != 1:
        raise UserError("K-means has no gradients to accumulate. Raise data.batch_size instead.")


class _CountingOptimizer(torch.optim.Optimizer):
    """Lightning counts steps, and so times its checkpoints and limits, by an optimizer's."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        return closure and closure()

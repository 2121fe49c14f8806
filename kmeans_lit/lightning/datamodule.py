"""The LightningDataModule."""

import gc
from dataclasses import replace
from typing import Any

import lightning
import torch

from kmeans_lit import checkpoint
from kmeans_lit.config import DataConfig
from kmeans_lit.core.devices import CPU, computing_device
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.data.dataset import Dataset, read_options
from kmeans_lit.data.first_read import start_fit
from kmeans_lit.data.loader import Batches, Loader, plan_training, room_for_rows
from kmeans_lit.data.preparing import open_dataset, scaled_as_origin, surveyed_for
from kmeans_lit.errors import UserError
from kmeans_lit.lightning.origin import check_data_options
from kmeans_lit.lightning.trainer import shows_progress
from kmeans_lit.parallel.distributed import World


class KMeansDataModule(lightning.LightningDataModule):
    """N x D rows as batches that count every row once, in any number of processes.

    Args:
        data: A file, a folder, a glob, an array, a tensor or a frame. Without it, `path` or `name` say where it is.
        **options: The `data.*` options of docs/reference/options.md, such as `batch_size`, `scale` or `holdout`.

    >>> data = KMeansDataModule(torch.rand(100, 3), batch_size=50)
    >>> [tuple(batch.rows.shape) for batch in data.train_dataloader()]
    [(50, 3), (50, 3)]
    """

    def __init__(self, data: Any = None, **options: Any) -> None:
        super().__init__()
        DataConfig(**options)  # LightningCLI finds the options by this call
        self._data, self.config = read_options(data, options)
        self._opened: dict[tuple | None, Dataset] = {}  # by the columns and the preparation that were asked for
        self.default_model: Model | None = None  # for a command that knows what its fit will start from
        self.told: set[str] = set()  # the notes that a command has printed, lest each job of a sweep repeat them
        self._plan: BatchPlan | None = None  # of the fit under way
        self.keeps_rows = False  # on the GPU after a fit, for a command that goes on to label them
        self._first_read: dict[str, Any] | None = None  # that a checkpoint remembers

    def dataset(self, model: Model | None = None, checked: bool = False) -> Dataset:
        """Return the input as `model` takes it, or else as it is. All processes must ask for it `checked` at once."""
        model, key, progress = model or self.default_model, None, shows_progress(self.trainer)
        if model is not None and not (None in self._opened and _suits(self._opened[None], model)):
            reading = repr((model.origin or model).reading)  # which a refit's start does not change
            key = tuple(model.columns or ()), model.preparation, reading, model.origin is None
        if key not in self._opened:
            self._opened[key] = open_dataset(self._data, self.config, model, progress)
        if checked and self._opened[key].survey is None:
            unread, device = self._opened[key], self._device
            room = room_for_rows(device, self._fitter.params, unread.shape[1])
            options = {"device": device, "room": room, "earlier": self._first_read}
            self._opened[key] = surveyed_for(unread, model, World.of(self.trainer), progress, **options)
        return self._opened[key] if model is None or not checked else scaled_as_origin(self._opened[key], model)

    def start(self, fitter: Fitter) -> None:
        """Give a fit its start from the whole input, or what it needs of that to resume."""
        if (model := fitter.model) is not None and model.origin is not None:
            check_data_options(model.origin, self.config)
        elif fitter.started and model is not None and model.scaler.standardized != (self.config.scale != "none"):
            raise UserError(f"The checkpoint was not made with scale={self.config.scale}. Resume with the same.")
        start_fit(fitter, dataset := self.dataset(model, checked=True), shows_progress(self.trainer))
        assert fitter.model is not None
        fitter.model.preparation, fitter.model.reading = dataset.preparation, dataset.source.reading

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._plan = None
            self._opened = self._opened if self._data is None else {}  # rows in memory may have been edited since
            if self._device.type == "cuda":  # an earlier job's module and scores are cycles, which hold its memory
                gc.collect()
                self._make_room()

    def teardown(self, stage: str) -> None:
        if (trainer := self.trainer) is not None:
            scored = trainer.val_dataloaders, trainer.test_dataloaders, trainer.predict_dataloaders
            for loader in (trainer.train_dataloader, *scored):
                if isinstance(loader, Loader):
                    loader.release()
        if not self.keeps_rows:
            self._release_rows()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")  # which Lightning leaves out
        self._release_rows()

    def train_dataloader(self) -> Loader:
        fitter, world = self._fitter, World.of(self.trainer)
        dataset = self.dataset(fitter.model, checked=True)
        self._plan = self._plan or plan_training(dataset, fitter.params, world, self._device)
        batches = Batches(
            dataset if fitter.model is None else dataset.as_fitted(fitter.model), self._plan, world, "fitted"
        )
        limit = getattr(self.trainer, "limit_train_batches", 1.0)
        cut_short = limit < (len(self._plan) if isinstance(limit, int) else 1)
        return Loader(batches, self._device, fitter.model, cut_short)

    def val_dataloader(self) -> Loader | list:
        return [] if self._fitting and not self.config.holdout else self.test_dataloader()

    def test_dataloader(self) -> Loader:
        return self._in_order("held out")

    def predict_dataloader(self) -> Loader:
        return self._in_order("all")

    def state_dict(self) -> dict[str, Any]:
        if self._plan is None:
            return {}
        dataset = self.dataset(self._fitter.model, checked=True)
        return checkpoint.save_data(dataset, self._plan) | {"first_read": dataset.first_read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._fitting:
            self._first_read = state.get("first_read")
            model = self._fitter.model
            chooses = model is not None and (model.origin is not None or model.preparation is not None)
            self._plan = checkpoint.load_plan(state, self.dataset(model if chooses else None, checked=True))

    @property
    def _fitter(self) -> Fitter:
        """The Trainer's module's, which is only read here. Another module gets batches as for one cluster."""
        return getattr(self.trainer and self.trainer.lightning_module, "fitter", Fitter(Hyperparameters(k=1)))

    @property
    def _fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    @property
    def _device(self) -> torch.device:
        return CPU if self.trainer is None else computing_device(self.trainer.strategy.root_device)

    def _make_room(self) -> None:
        """The rows that a sweep's last job left on the GPU stay only if this job's model has room beside them."""
        for dataset in list(self._opened.values()):
            try:
                room_for_rows(self._device, self._fitter.params, dataset.shape[1])
            except UserError:
                self._release_rows()

    def _release_rows(self) -> None:
        self._opened = {key: replace(dataset, resident=None) for key, dataset in self._opened.items()}

    def _in_order(self, part: str) -> Loader:
        model = self._fitter.model
        dataset = self.dataset() if model is None else self.dataset(model).as_fitted(model)
        return Loader.in_order(dataset, World.of(self.trainer), self._device, part, self._fitter.params.code_cells)


def _suits(dataset: Dataset, model: Model) -> bool:
    """Rows without names go by position."""
    columns = dataset.source.columns
    same = not columns or not model.columns or columns == model.columns
    return same and dataset.preparation == model.preparation and model.origin is None

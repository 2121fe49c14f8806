"""The LightningDataModule: any input as batches that count every row once, in any number of processes."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import lightning
import numpy as np
import torch
from torch import Tensor

from kmeans_lit.config import DataConfig
from kmeans_lit.data.loader import Batches, Loader, make_loader
from kmeans_lit.data.plan import Plan
from kmeans_lit.data.rows import Rows
from kmeans_lit.data.survey import Survey, draw_sample, survey
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError, require_choice, require_whole
from kmeans_lit.io import open_files, open_memory
from kmeans_lit.io.builtin import open_builtin
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.source import Source

KEPT_BYTES = 2**28  # on a CPU, an input this small is read once and its batches are kept
KEPT_SHARE = 0.4  # of a GPU's memory, likewise


class Schema(NamedTuple):
    """What a fitted model expects of new rows."""

    columns: list[str] | None
    missing: str
    fill: Tensor  # D: the fitted rows' mean


class KMeansDataModule(lightning.LightningDataModule):
    """Rows from a file, a folder, a glob, an array, a tensor or a pandas frame.

    Args:
        data: The rows, or their path. Without it, the options `path` or `name` say where they are.
        **options: The `data.*` options of docs/options.md, such as `batch_size`, `scale`, `label` or `holdout`.
    """

    def __init__(self, data: Any = None, **options: Any) -> None:
        super().__init__()
        if isinstance(data, str | os.PathLike):
            data, options = None, options | {"path": os.fspath(data)}
        self.config, self._data = DataConfig(**options), data
        _check(self.config)
        self.show_progress = False
        self.plan: Plan | None = None
        self._rows: Rows | None = None
        self._survey: Survey | None = None
        self._resumed_plan: Plan | None = None
        self._next_step: Callable[[], int] = int

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            self._rows = self._open(None)
        return self._rows

    @property
    def source(self) -> Source:
        return self.rows.source

    @property
    def survey(self) -> Survey:
        """Check the whole input, the first time that this is asked. Every process must ask."""
        if self._survey is None:
            self._survey = survey(self.rows, World.of(self.trainer), self.show_progress)
            self._rows = replace(self.rows, fill=self._survey.mean, complete=self.config.missing == "error")
        return self._survey

    def setup(self, stage: str) -> None:
        self._resumed_plan = None
        if self.trainer is not None:
            self.show_progress = self.trainer.progress_bar_callback is not None
        if stage == "fit":
            self.survey  # noqa: B018

    def sample(self, size: int, seed: int) -> tuple[Tensor, Tensor]:
        return draw_sample(self.rows, size, seed, World.of(self.trainer), self.show_progress)

    def follow(self, k: int, mixed: bool, seed: int, next_step: Callable[[], int]) -> None:
        """Plan the batches of a fit. Each pass over the loader begins at `next_step()`."""
        gpu, mixed = self._device.type != "cpu", mixed and self.survey.seekable
        chosen = Plan.choose(
            *self.source.features.shape, k, self.config.batch_size, mixed, gpu, seed, World.of(self.trainer).size
        )
        self.plan, self._next_step = self._resumed_plan or chosen, next_step

    def expect(self, schema: Schema) -> None:
        """Take the columns, and the handling of missing values, that a model was fitted with."""
        if self._rows is None or (schema.columns and self.source.columns not in (None, schema.columns)):
            self._rows, self._survey = self._open(schema.columns), None
        if (width := self.source.features.shape[1]) != len(schema.fill):
            raise UserError(f"The model was fitted on {len(schema.fill)} columns, but this input has {width}.")
        if self._survey is None:
            missing = schema.missing if self.config.missing == "error" else self.config.missing
            self._rows = replace(self.rows, missing=missing, fill=schema.fill)

    def train_dataloader(self) -> Loader:
        if self.plan is None:
            self.setup("fit")
            self.follow(1, True, 0, int)
        assert self.plan is not None
        features, world = self.source.features, World.of(self.trainer)
        budget: float = KEPT_BYTES
        if self._device.type == "cuda":
            budget = KEPT_SHARE * torch.cuda.get_device_properties(self._device).total_memory
        keep = features.shape[0] * (features.shape[1] * features.dtype.itemsize + 8) <= budget * world.size
        return self._loader(Batches(self.rows, self.plan, world, "fitted", keep), self._next_step)

    def val_dataloader(self) -> Loader | list:
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        return [] if fitting and not self.config.holdout else self.test_dataloader()

    def test_dataloader(self) -> Loader:
        return self._in_order("held out" if self.config.holdout else "all")

    def predict_dataloader(self) -> Loader:
        return self._in_order("all")

    def state_dict(self) -> dict[str, Any]:
        if self.plan is None:
            return {}
        return {"plan": asdict(self.plan), "fingerprint": self._fingerprint(), "survey": asdict(self.survey)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self.require_same_rows(state)
            self._resumed_plan = Plan(**state["plan"])

    def require_same_rows(self, state: dict[str, Any]) -> None:
        """A fingerprint samples the rows, and so sees their order. The survey sees an edit anywhere."""
        if state["fingerprint"] != self._fingerprint() or not self.survey.matches(Survey(**state["survey"])):
            raise UserError("The checkpoint was made from other data. Resume with the same rows, or start a new run.")

    def _fingerprint(self) -> str:
        if self.source.fingerprint:
            return self.source.fingerprint
        rows = self.source.features
        starts = np.arange(0, rows.shape[0], 1 + rows.shape[0] // 256)
        return hashlib.sha256(rows.read(starts, starts + 1).astype(np.float64).tobytes()).hexdigest()

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device

    def _open(self, expected: list[str] | None) -> Rows:
        config = self.config
        if isinstance(self._data, Source):
            source = self._data
        elif self._data is not None:
            source = open_memory(self._data, config, expected=expected)
        elif config.path is not None:
            source = open_files(config, expected=expected, progress=self.show_progress)
        else:
            source = open_builtin(config)
        held_out = max(round(config.holdout * source.features.shape[0]), int(config.holdout > 0))
        return Rows(source, config.missing, held_out, config.split_seed or 0)

    def _in_order(self, part: str) -> Loader:
        if self.trainer is not None and (schema := getattr(self.trainer.lightning_module, "schema", None)):
            self.expect(schema)
        world = World.of(self.trainer)
        return self._loader(
            Batches(self.rows, Plan.in_order(*self.source.features.shape, world.size), world, part), int
        )

    def _loader(self, batches: Batches, first: Callable[[], int]) -> Loader:
        cuda = self._device.type == "cuda"
        streamed = batches.kept is None and len(batches) > 1
        # Workers would each decode a file that cannot be read by position from its start.
        workers = self.config.workers if streamed and self.source.seekable else 0
        slow_to_fetch = cuda or not isinstance(self.source.features, ArrayMatrix)
        return make_loader(batches, first, workers, pin=cuda and streamed, read_ahead=streamed and slow_to_fetch)


def _check(config: DataConfig) -> None:
    require_choice("data.scale", config.scale, ("none", "standard"))
    require_choice("data.missing", config.missing, ("error", "drop", "mean"))
    require_whole("data.workers", config.workers, 0)
    require_whole("data.split_seed", config.split_seed or 0, 0)
    if config.batch_size is not None:
        require_whole("data.batch_size", config.batch_size, 1)
    if not 0 <= config.holdout < 1:
        raise UserError(f"data.holdout is a share of the rows, from 0 to below 1, not {config.holdout}.")

"""Build a Trainer that says only what a user needs to hear."""

import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Timer, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from kmeans_lit.errors import UserError, require_choice

CHATTY_LOGGERS = ("lightning.pytorch", "lightning.fabric")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in CHATTY_LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


class ProgressBar(TQDMProgressBar):
    """Lightning's bar, on standard error, gone when done."""

    def init_train_tqdm(self) -> Tqdm:
        return Tqdm(
            disable=self.is_disabled, leave=False, dynamic_ncols=True, file=sys.stderr, bar_format=self.BAR_FORMAT
        )

    def init_test_tqdm(self) -> Tqdm:
        return self.init_train_tqdm()

    test_description = "Labelling"

    def get_metrics(self, *args: Any) -> dict[str, Any]:
        return {name: value for name, value in super().get_metrics(*args).items() if name != "v_num"}


def make_logger(name: str, out: Path) -> Logger | bool:
    require_choice("logger", name, ("csv", "tensorboard", "none"))
    try:
        return name != "none" and (CSVLogger if name == "csv" else TensorBoardLogger)(out, name="logs")
    except ModuleNotFoundError:
        raise UserError("logger=tensorboard needs TensorBoard. Run `pip install tensorboard`.") from None


def make_timer(max_time: Any) -> Timer | None:
    try:
        return (
            None
            if max_time is None
            else Timer(timedelta(seconds=max_time) if isinstance(max_time, int | float) else max_time)
        )
    except (MisconfigurationException, TypeError, ValueError):
        raise UserError(
            f"trainer.max_time must be seconds, or DD:HH:MM:SS as in 00:01:30:00, not {max_time!r}."
        ) from None


def make_trainer(options: dict[str, Any], callbacks: list[lightning.Callback], **fixed: Any) -> lightning.Trainer:
    """Return a Trainer with a user's `options`, which may not touch the `fixed` ones."""
    defaults: dict[str, Any] = {
        "accelerator": "cpu",
        "devices": 1,
        "limit_val_batches": 0,
        "enable_model_summary": False,
    }
    options = defaults | {name: value for name, value in options.items() if value is not None}
    fixed = {"logger": False, "enable_checkpointing": False, "callbacks": callbacks, **fixed}
    if clashes := sorted(options.keys() & fixed.keys()):
        raise UserError(f"trainer.{clashes[0]} is set by kmeans_lit. See the options logger and checkpoint.")
    if options["accelerator"] in ("gpu", "cuda", "mps") and not torch.accelerator.is_available():
        raise UserError(
            f"trainer.accelerator={options['accelerator']} needs a GPU, and torch {torch.__version__} finds none. "
            "Leave the option out to run on the CPU."
        )
    if options.get("enable_progress_bar", True):
        callbacks.append(ProgressBar())
    try:
        return lightning.Trainer(**options, **fixed)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer options: {error}") from None


def check_trainer(trainer: lightning.Trainer) -> None:
    if trainer.precision in ("16-true", "bf16-true"):
        raise UserError(f"precision={trainer.precision} rounds the data before clustering it. Use 32-true.")
    if trainer.accumulate_grad_batches != 1:
        raise UserError("K-means has no gradients to accumulate. Raise data.batch_size instead.")


def passes_left(trainer: lightning.Trainer) -> float:
    """Return how many passes may follow the one under way."""
    return trainer.max_epochs - trainer.current_epoch - 1 if (trainer.max_epochs or 0) > 0 else math.inf  # type: ignore[operator]


def shows_progress(trainer: lightning.Trainer | None) -> bool:
    return trainer is not None and trainer.progress_bar_callback is not None and trainer.is_global_zero

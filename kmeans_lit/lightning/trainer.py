"""Build a Trainer that says only what a user needs to hear."""

import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import lightning
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks import Checkpoint, Timer, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from kmeans_lit.core.schedule import Budget
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.gpus import declines_apple_gpu, require_gpu, require_kernels_for
from kmeans_lit.lightning.processes import Srun, VotingTimer, cluster_environment, setup_distributed
from kmeans_lit.parallel.distributed import PATIENCE
from kmeans_lit.progress import on_terminal

CHATTY_LOGGERS = ("lightning.pytorch", "lightning.fabric")
LINE_SECONDS = 30
DEFAULTS: dict = {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}


@contextmanager
def quiet_lightning() -> Iterator[None]:
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for logger in map(logging.getLogger, CHATTY_LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


class ProgressBar(TQDMProgressBar):
    """Lightning's bar, on standard error, gone when done."""

    def init_train_tqdm(self) -> Tqdm:
        return Tqdm(
            disable=self.is_disabled, leave=False, dynamic_ncols=True, file=sys.stderr, bar_format=self.BAR_FORMAT
        )

    init_validation_tqdm = init_test_tqdm = init_train_tqdm
    test_description = "Labelling"

    def get_metrics(self, *args: Any) -> dict[str, Any]:
        return {name: value for name, value in super().get_metrics(*args).items() if name != "v_num"}


class ProgressLines(lightning.Callback):
    """In place of the bar, for a log file: a plain line now and then."""

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._said_at = time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.is_global_zero and time.monotonic() - self._said_at >= LINE_SECONDS:
            self._said_at, inertia = time.monotonic(), trainer.progress_bar_metrics.get("inertia")
            latest = "" if inertia is None else f", inertia {inertia:g}"
            print(f"Epoch {trainer.current_epoch}, step {trainer.global_step}{latest}", file=sys.stderr, flush=True)


def make_timer(max_time: Any) -> Timer | None:
    if max_time is None:
        return None
    with suppress(MisconfigurationException, OverflowError, TypeError, ValueError):
        timer = VotingTimer(timedelta(seconds=max_time) if isinstance(max_time, int | float) else max_time)
        if (timer.time_remaining() or 0) >= 0:
            return timer
    raise UserError(f"trainer.max_time must be 0 or more seconds, or DD:HH:MM:SS as in 00:01:30:00, not {max_time!r}.")


def make_trainer(
    options: dict[str, Any], callbacks: list[lightning.Callback], cluster: ClusterEnvironment | None = None,
    **fixed: Any,
) -> lightning.Trainer:  # fmt: skip
    """Return a Trainer with a user's `options`, which may not touch the `fixed` ones."""
    options = DEFAULTS | {name: value for name, value in options.items() if value is not None}
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    fixed = {"logger": False, "enable_checkpointing": saves, "callbacks": callbacks, **fixed}
    fixed.setdefault("default_root_dir", os.devnull)  # in a SLURM job, Lightning loads any hpc_ckpt_*.ckpt from there
    if cluster := cluster or cluster_environment():
        fixed["plugins"] = [*fixed.get("plugins", ()), cluster]
    if clashes := sorted(options.keys() & fixed.keys()):
        raise UserError(f"trainer.{clashes[0]} is set by kmeans_lit. See the options logger, callbacks and checkpoint.")
    if declines_apple_gpu(options["accelerator"]):
        options |= {"accelerator": "cpu", "devices": 1}
    require_gpu(options["accelerator"])
    if "timeout" in options:
        seconds = require_whole("trainer.timeout", options.pop("timeout"), 1)
        options["strategy"] = DDPStrategy(timeout=timedelta(seconds=min(seconds, PATIENCE.total_seconds())))
    has_bar = any(isinstance(callback, lightning.pytorch.callbacks.ProgressBar) for callback in callbacks)
    if options.get("enable_progress_bar", True) and not has_bar:
        options["enable_progress_bar"] = on_terminal()
        callbacks.append(ProgressBar() if on_terminal() else ProgressLines())
    try:
        trainer = lightning.Trainer(**options, **fixed)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer options: {error}") from None
    if isinstance(cluster, Srun):  # Lightning would not ask for one device, and every task would write the results
        cluster.validate_settings(trainer.num_devices, int(options.get("num_nodes", 1)))
    if isinstance(trainer.strategy, DDPStrategy):
        vars(trainer.strategy)["setup_distributed"] = partial(setup_distributed, trainer.strategy)
    require_kernels_for(trainer.strategy.root_device)
    return trainer


def check_trainer(trainer: lightning.Trainer) -> None:
    if trainer.precision in ("16-true", "bf16-true"):
        raise UserError(f"precision={trainer.precision} rounds the data before clustering it. Use 32-true.")
    if trainer.accumulate_grad_batches != 1:
        raise UserError("K-means has no gradients to accumulate. Raise data.batch_size instead.")


def budget_of(trainer: lightning.Trainer) -> Budget:
    """Return what the Trainer knows, during a step, of its loader and of its limits."""
    epochs, steps, batches = trainer.max_epochs or -1, trainer.max_steps, trainer.num_training_batches
    # A loader without a length is taken to be endless if steps or time are limited, as nothing else would stop it.
    limited = steps > 0 or any(isinstance(callback, Timer) for callback in trainer.callbacks)  # type: ignore[attr-defined]
    return Budget(
        pass_steps=batches,
        passes_left=epochs - trainer.current_epoch - 1 if epochs > 0 else math.inf,
        steps_left=steps - trainer.global_step - 1 if steps > 0 else math.inf,
        pass_ends=batches < math.inf or not limited,
        pass_is_stretch=batches < math.inf and sized_len(trainer.train_dataloader) is None,
    )


def shows_progress(trainer: lightning.Trainer | None) -> bool:
    return trainer is not None and trainer.progress_bar_callback is not None and trainer.is_global_zero

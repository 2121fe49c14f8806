"""The Trainer of a fit, and the limits that may cut it short."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import lightning

from kmeans_lit.config import TrainConfig
from kmeans_lit.errors import require_choice, require_whole
from kmeans_lit.lightning.signals import Signals
from kmeans_lit.lightning.trainer import check_trainer, make_logger, make_timer, make_trainer
from kmeans_lit.runs.checkpointer import Checkpointer
from kmeans_lit.runs.folder.local import tidily

LLOYD_EPOCHS = 300  # scikit-learn's limit
Limits = dict[str, float | None]


def fitting_trainer(config: TrainConfig, checkpointer: Checkpointer) -> tuple[lightning.Trainer, Limits]:
    options = {name: value for name, value in config.trainer.items() if value is not None}
    require_choice("trainer.strategy", options.get("strategy", "auto"), ("auto", "ddp"))
    if options.setdefault("max_epochs", LLOYD_EPOCHS if config.model.algorithm == "lloyd" else -1) != -1:
        require_whole("trainer.max_epochs", options["max_epochs"], 1)
    # The timer comes first, so that the checkpointer learns within the step that time is up.
    timer, out = make_timer(options.pop("max_time", None)), checkpointer.folder.local
    callbacks = [*([timer] if timer else []), Signals(), checkpointer]
    logger = make_logger(config.logger, out)
    root = str(out / "logs")  # for a profiler's traces
    trainer = make_trainer(options, callbacks, logger=logger, plugins=[checkpointer.files], default_root_dir=root)
    check_trainer(trainer)
    counts = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    limits: Limits = {name: None if count == -1 else count for name, count in counts.items()}
    return trainer, limits | {"max_time": timer.time_remaining() if timer else None}


def tidy_logs(trainer: lightning.Trainer) -> AbstractContextManager:
    """Lightning makes the logs' folder before the input is checked. A refused input must not leave it behind."""
    logs = trainer.logger.log_dir if trainer.logger and trainer.is_global_zero else None
    return tidily(Path(logs)) if logs else nullcontext()


def limit_reached(trainer: lightning.Trainer, passes: int, limits: Limits) -> str:
    if trainer.global_step >= (limits["max_steps"] or math.inf):
        return "max_steps"
    return "max_epochs" if passes >= (limits["max_epochs"] or math.inf) or limits["max_time"] is None else "max_time"

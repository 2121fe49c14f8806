"""The Trainer of a fit, its limits, and its checkpoints: when they are saved, and how they are written and read."""

import io
import math
import time
import zipfile
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from kmeans_lit.config import CheckpointConfig, TrainConfig
from kmeans_lit.errors import Interrupted, UserError, require_choice, require_whole
from kmeans_lit.io.remote import locate
from kmeans_lit.lightning.processes import Signals, share_signals
from kmeans_lit.lightning.trainer import check_trainer, make_timer, make_trainer
from kmeans_lit.parallel import stopping
from kmeans_lit.parallel.distributed import World
from kmeans_lit.runs.folder import Folder, writing_to
from kmeans_lit.runs.tracking import Record, build_group

CHECKPOINT = "checkpoints/step-{:012d}.ckpt"

KEPT = 2  # the newest, and one to fall back on should the disk damage it

LLOYD_EPOCHS = 300  # scikit-learn's limit
MOST_VALIDATED_CELLS = 2**24  # of an input, for the CSV's sake alone
Limits = dict[str, float | None]


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}. A finished run's is model.ckpt, in its folder.")
    contents = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(contents) as archive:
            if archive.testzip() is not None:  # torch itself skips the checksums
                raise zipfile.BadZipFile
        contents.seek(0)
        checkpoint = torch.load(contents, map_location="cpu", weights_only=True)
    except Exception:  # damage can surface as nearly anything
        checkpoint = None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise UserError(f"{path} is damaged, or is not a kmeans_lit checkpoint.")
    return checkpoint


def saved_in(out: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    return sorted(out.glob(CHECKPOINT.format(0).replace("0", "[0-9]")))


def serialize(trainer: lightning.Trainer) -> memoryview:
    """Return a checkpoint for `Folder` to write: Lightning's own writer neither syncs nor reports every failure."""
    torch.save(trainer._checkpoint_connector.dump_checkpoint(weights_only=False), contents := io.BytesIO())
    return contents.getbuffer()


class CheckedLoading(TorchCheckpointIO):
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(locate(path))


class Checkpointer(lightning.Callback):
    """Saves by step or by time, at the last step, and before obeying a request to stop."""

    def __init__(self, folder: Folder, config: CheckpointConfig) -> None:
        if config.every_steps is not None:
            require_whole("checkpoint.every_steps", config.every_steps, 1)
        if not config.every_seconds >= 0:
            raise UserError(f"checkpoint.every_seconds must be 0 or more, not {config.every_seconds:g}.")
        self.folder, self.config = folder, config
        self.options: dict[str, Any] = {}  # stored with each checkpoint, for `resume` to compare
        self._saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: lightning.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["options"] = self.options

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        step, every = trainer.global_step, self.config.every_steps
        # The last save is made here, since Lightning counts an epoch as done once it has left it, however early.
        ending = trainer.should_stop or step == trainer.max_steps
        ending |= trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if ending or module.fitter.requests.granted or (every and step % every == 0):
            self._save(trainer)
        if "stop" in module.fitter.requests.granted:
            share_signals(trainer)
            raise Interrupted(f"Stopped by a signal after step {step}, which is saved.")
        # Clocks differ, so the leader's decides, and the request reaches the others with the next step.
        if not every and trainer.is_global_zero and time.monotonic() - self._saved_at >= self.config.every_seconds:
            module.fitter.requests.pending.add("save")

    def _save(self, trainer: lightning.Trainer) -> None:
        contents, name, out = serialize(trainer), CHECKPOINT.format(trainer.global_step), self.folder.path
        with World.of(trainer).failing_together(), writing_to((out / name).parent):
            if trainer.is_global_zero:
                self.folder.write(name, contents)
                for old in saved_in(out)[:-KEPT]:
                    self.folder.remove_if_ours(old.relative_to(out).as_posix())
        self._saved_at, stopping.has_saved = time.monotonic(), True


def fitting_trainer(config: TrainConfig, checkpointer: Checkpointer) -> tuple[lightning.Trainer, Limits]:
    options = {name: value for name, value in config.trainer.items() if value is not None}
    require_choice("trainer.strategy", options.get("strategy", "auto"), ("auto", "ddp"))
    if options.setdefault("max_epochs", LLOYD_EPOCHS if config.model.algorithm == "lloyd" else -1) != -1:
        require_whole("trainer.max_epochs", options["max_epochs"], 1)
    # The timer comes first, so that the checkpointer learns within the step that time is up.
    timer, folder = make_timer(options.pop("max_time", None)), checkpointer.folder
    callbacks = [*([timer] if timer else []), Signals(), Record(folder, config), checkpointer]
    trainer = make_trainer(
        options,
        callbacks + build_group("callbacks", lightning.Callback, config, folder),
        logger=build_group("logger", Logger, config, folder) or False,
        enable_autolog_hparams=False,  # `Record` gives the loggers all options
        plugins=[CheckedLoading()],
        default_root_dir=str(folder.local / "logs"),  # for a profiler's traces
    )
    check_trainer(trainer)
    counts = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    limits: Limits = {name: None if count == -1 else count for name, count in counts.items()}
    return trainer, limits | {"max_time": timer.time_remaining() if timer else None}


def wants_validation(config: TrainConfig, trainer: lightning.Trainer, cells: int) -> bool:
    """Each validation reads the whole input to find the held-out rows, which a default must not cost."""
    asked = config.callbacks or any("val" in option.split("_") for option in config.trainer)
    small = cells <= MOST_VALIDATED_CELLS
    return bool(asked) or any(small or not isinstance(logger, CSVLogger) for logger in trainer.loggers)


def limit_reached(trainer: lightning.Trainer, passes: int, limits: Limits) -> str:
    if trainer.global_step >= (limits["max_steps"] or math.inf):
        return "max_steps"
    if passes >= (limits["max_epochs"] or math.inf):
        return "max_epochs"
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    return "max_time" if any((timer.time_remaining() or 0) <= 0 for timer in timers) else "a callback"

"""Save a run at the right moments."""

import time
from typing import Any

import lightning

from kmeans_lit.config import CheckpointConfig
from kmeans_lit.errors import Interrupted, UserError, require_whole
from kmeans_lit.lightning.signals import share_signals
from kmeans_lit.parallel.distributed import World
from kmeans_lit.runs.folder.checkpoint_files import CHECKPOINT, CheckpointFiles, saved_in
from kmeans_lit.runs.folder.local import Folder, writing_to

KEPT = 2  # the newest, and one to fall back on should the disk damage it


class Checkpointer(lightning.Callback):
    """Saves by step or by time, at the last step, and before obeying a request to stop."""

    def __init__(self, folder: Folder, config: CheckpointConfig) -> None:
        if config.every_steps is not None:
            require_whole("checkpoint.every_steps", config.every_steps, 1)
        if not config.every_seconds >= 0:
            raise UserError(f"checkpoint.every_seconds must be 0 or more, not {config.every_seconds:g}.")
        self.folder, self.config, self.files = folder, config, CheckpointFiles()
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
        contents, name, out = self.files.serialize(trainer), CHECKPOINT.format(trainer.global_step), self.folder.path
        with World.of(trainer).failing_together(), writing_to((out / name).parent):
            if trainer.is_global_zero:
                self.folder.write(name, contents)
                for old in saved_in(out)[:-KEPT]:
                    self.folder.remove_if_ours(old.relative_to(out).as_posix())
        self._saved_at = time.monotonic()

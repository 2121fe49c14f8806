"""Write checkpoints that survive a crash, at the right moments, and read them without running their code."""

import io
import time
import zipfile
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from kmeans_lit.config import CheckpointConfig
from kmeans_lit.distributed import World
from kmeans_lit.errors import Interrupted, UserError, require_whole
from kmeans_lit.runs.folder import Folder, writing_to

CHECKPOINT = "checkpoints/step-{:012d}.ckpt"
KEPT = 2  # the newest, and one to fall back on should the disk damage it


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}. A finished run's is model.ckpt, in its folder.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch itself skips the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception:  # damage can surface as nearly anything
        checkpoint = None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise UserError(f"{path} is damaged, or is not a kmeans_lit checkpoint.")
    return checkpoint


def saved_in(out: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first."""
    return sorted(out.glob(CHECKPOINT.format(0).replace("0", "[0-9]")))


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own writer neither syncs nor reports every failure."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] | None = None

    def serialize(self, trainer: lightning.Trainer) -> memoryview:
        """All processes must ask, and the leader gets the bytes. torch would turn a full disk into a cryptic error."""
        trainer.save_checkpoint("", weights_only=False)
        checkpoint, self._pending, contents = self._pending, None, io.BytesIO()
        torch.save(checkpoint, contents)
        return contents.getbuffer()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self._pending = checkpoint

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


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

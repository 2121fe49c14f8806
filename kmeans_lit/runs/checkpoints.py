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
from kmeans_lit.runs.folder import move_durably, writing_to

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
    return sorted((out / "checkpoints").glob("step-*.ckpt"))


class CheckpointFiles(TorchCheckpointIO):
    """Lightning's own writer neither syncs nor reports every failure."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] | None = None

    def save(self, trainer: lightning.Trainer, path: Path) -> None:
        """Write in the leader, after Lightning's barrier, so that a failure reaches every process."""
        trainer.save_checkpoint(path, weights_only=False)
        checkpoint, self._pending = self._pending, None
        with World.of(trainer).failing_together(), writing_to(path.parent):
            if checkpoint is not None:
                contents, partial = io.BytesIO(), path.with_name(".writing")
                torch.save(checkpoint, contents)  # to memory first, as torch turns a full disk into a cryptic error
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    partial.write_bytes(contents.getbuffer())
                    move_durably(partial, path)
                finally:
                    partial.unlink(missing_ok=True)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self._pending = checkpoint

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class Checkpointer(lightning.Callback):
    """Saves by step or by time, at the last step, and before obeying a request to stop."""

    def __init__(self, out: Path, config: CheckpointConfig) -> None:
        if config.every_steps is not None:
            require_whole("checkpoint.every_steps", config.every_steps, 1)
        self.out, self.config, self.files = out, config, CheckpointFiles()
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
            self.files.save(trainer, self.out / "checkpoints" / f"step-{step:012d}.ckpt")
            self._saved_at = time.monotonic()
            for old in saved_in(self.out)[:-KEPT] if trainer.is_global_zero else ():
                old.unlink()
        if "stop" in module.fitter.requests.granted:
            raise Interrupted(f"Stopped by a signal after step {step}, which is saved.")
        # Clocks differ, so the leader's decides, and the request reaches the others with the next step.
        if not every and trainer.is_global_zero and time.monotonic() - self._saved_at >= self.config.every_seconds:
            module.fitter.requests.pending.add("save")

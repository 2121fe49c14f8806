"""Write checkpoints that survive a crash, and read them without running their code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from kmeans_lit.errors import UserError
from kmeans_lit.io.remote.urls import locate

CHECKPOINT = "checkpoints/step-{:012d}.ckpt"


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
        return read_checkpoint(locate(path))

"""Put files in place whole and durably, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from kmeans_lit.errors import UserError

SUMMARY = "summary.json"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_durably(source: Path, target: Path) -> None:
    _sync(source)
    source.replace(target)
    _sync(target.parent)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Name the folder and the cause when the disk is full or refuses."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror or error}. Free space or choose another out."
        ) from None


@contextmanager
def staging(out: Path, owner: bool) -> Iterator[Path]:
    """Yield a hidden folder to make results in, so that `out` never holds half of one. Its `owner` cleans up."""
    folder = out / ".partial"
    try:
        if owner:
            shutil.rmtree(folder, ignore_errors=True)  # left by a killed run
        yield folder
    finally:
        if owner:
            shutil.rmtree(folder, ignore_errors=True)


def publish(folder: Path) -> None:
    """Move staged results into place. The summary goes last, and an older one first, so it vouches for the rest."""
    (folder.parent / SUMMARY).unlink(missing_ok=True)
    for path in sorted(folder.iterdir(), key=lambda path: path.name == SUMMARY):
        move_durably(path, folder.parent / path.name)


@contextmanager
def working_in(out: Path) -> Iterator[None]:
    """Make sure that `out` can be written to. If the input is then refused, leave no empty folders."""
    made = [] if out.exists() else [out]
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=out).close()
    try:
        yield
    except UserError:
        for folder in [*out.glob("logs/version_*"), out / "logs", *made]:
            with suppress(OSError):  # it holds something, or another process was quicker
                folder.rmdir()
        raise

"""The folder of decoded tables: its locks, and which of its entries may go.

Whoever uses an entry holds a shared lock on its lease file, and nothing removes such an entry. The system frees the
locks of a killed process.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import stamp

PREFIX = "rows-"
ORIGIN = "origin.json"


class Origin(NamedTuple):
    """What an entry was decoded from. It is kept there as JSON."""

    path: str  # data.path, resolved
    stamps: dict[str, Any]  # by resolved file


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kmeans-lit")
    return Path(os.path.expanduser(config.cache_dir or default)).absolute()  # noqa: PTH111 (a user may have no home)


def prepare_cache(config: DataConfig) -> None:
    """Check the cache's options, and remove the entries of inputs that have changed or gone."""
    if not config.cache_gb >= 0:
        raise UserError(f"data.cache_gb must be 0 or more, not {config.cache_gb}.")
    root = cache_folder(config)
    with suppress(OSError):  # a cache that is absent or read-only must not stop a run
        if entries(root):
            with locked(root / ".lock"):
                remove_outdated(root)


def remove_outdated(root: Path, successor: Origin | None = None) -> None:
    """Also remove the other entries of the input that `successor` is made from. The caller holds the folder's lock."""
    for folder in entries(root):
        if not _is_current(folder, successor) and is_idle(folder):
            shutil.rmtree(folder)


def entries(root: Path) -> list[Path]:
    return list(root.glob(PREFIX + "[0-9a-f]" * 32))


def is_idle(folder: Path) -> bool:
    with suppress(OSError), locked(folder / "lease", fcntl.LOCK_EX | fcntl.LOCK_NB):
        return True
    return False


def open_private(path: Path | str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


@contextmanager
def locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = open_private(path)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _is_current(folder: Path, successor: Origin | None) -> bool:
    with suppress(OSError, ValueError, TypeError):
        path, stamps = Origin(*json.loads((folder / ORIGIN).read_bytes()))
        replaced = successor and (path == successor.path or stamps.keys() == successor.stamps.keys())
        return not replaced and all(stamp(Path(file)) == tuple(before) for file, before in stamps.items())
    return False

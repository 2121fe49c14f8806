"""The cache on the local disk, for decoded rows and copies of remote files: its locks, and what may be evicted.

Whoever uses an entry holds the lock of one of its lease files, and nothing removes such an entry. The system frees
the locks of a killed process.
"""

import itertools
import json
import os
import shutil
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from kmeans_lit.config import DataConfig, is_url
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import stamp

PREFIX = "rows-"
ORIGIN = "origin.json"
MANIFEST = "manifest.json"  # an entry without it is of no use
TURNED_OFF = "it is turned off"
SPARE_DISK_BYTES = 1 << 30  # left free for checkpoints and results


class InputRecord(NamedTuple):
    """The input that an entry was made from. It is kept in the entry as JSON."""

    path: str  # data.path, resolved
    stamps: dict[str, Any]  # by resolved file


class Lease:
    """An entry's folder, which is safe from eviction for as long as this object lives."""

    def __init__(self, root: Path, key: str, origin: InputRecord, keep: Collection[str] | None = None) -> None:
        """With `keep`, delete the entry's other .bin files, unless another process is using the entry."""
        self.root, self.key, self.origin, self.folder = root, key, origin, root / f"{PREFIX}{key}"
        root.mkdir(0o700, parents=True, exist_ok=True)
        with locked(root / ".lock"):
            self.folder.mkdir(0o700, exist_ok=True)
            if keep is not None and is_idle(self.folder):
                for name in {file.name for file in self.folder.glob("*.bin")}.difference(keep):
                    (self.folder / name).unlink()
            for number in itertools.count():
                with suppress(Timeout):
                    (lease := locked(self.folder / f"lease-{number}", wait=False)).acquire()
                    weakref.finalize(self, lease.release)
                    break
            with open(self.folder / ORIGIN, "w", encoding="ascii", opener=open_private) as file:
                json.dump(origin, file)
            os.utime(self.folder)
            remove_outdated(root, origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.root, self.key, self.origin)


def make_room(root: Path, cap: float, wanted: int) -> float:
    """Evict the entries longest unused until `wanted` more bytes fit. Return how many do."""
    with locked(root / ".lock"):
        sizes = {folder: _size(folder) for folder in entries(root)}
        room = min(cap - sum(sizes.values()), shutil.disk_usage(root).free - SPARE_DISK_BYTES)
        idle = sorted(filter(is_idle, sizes), key=lambda folder: folder.stat().st_mtime_ns)
        if room + sum(sizes[folder] for folder in idle) < wanted:
            raise OSError("the rows do not fit in data.cache_gb or in the free space")
        for folder in idle:
            if room < wanted or not (folder / MANIFEST).exists():  # the latter is left by a killed run
                shutil.rmtree(folder)
                room += sizes[folder]
    return room


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kmeans-lit")
    return Path(os.path.expanduser(config.cache_dir or default)).absolute()  # noqa: PTH111 (a user may have no home)


def prepare_cache(config: DataConfig) -> None:
    """Check the cache's options, and remove the entries of inputs that have changed or gone."""
    if not config.cache_gb >= 0:
        raise UserError(f"data.cache_gb must be 0 or more, not {config.cache_gb}.")
    if is_url(config.cache_dir):
        raise UserError(f"data.cache_dir must be the path of a local folder, not {config.cache_dir}.")
    root = cache_folder(config)
    with suppress(OSError):  # a cache that is absent or read-only must not stop a run
        if entries(root):
            with locked(root / ".lock"):
                remove_outdated(root)


def remove_outdated(root: Path, successor: InputRecord | None = None) -> None:
    """Remove idle entries whose input has changed, or is that of `successor`. The caller holds the cache's lock."""
    for folder in entries(root):
        if not _is_current(folder, successor) and is_idle(folder):
            shutil.rmtree(folder)


def entries(root: Path) -> list[Path]:
    return list(root.glob(PREFIX + "[0-9a-f]" * 32))


def is_idle(folder: Path) -> bool:
    with suppress(OSError):
        for lease in folder.glob("lease*"):
            with locked(lease, wait=False):
                pass
        return True
    return False


def open_private(path: Path | str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def locked(path: Path, wait: bool = True) -> BaseFileLock:
    return FileLock(path, mode=0o600, thread_local=False, blocking=wait)


def _is_current(folder: Path, successor: InputRecord | None) -> bool:
    with suppress(OSError, ValueError, TypeError):
        path, stamps = InputRecord(*json.loads((folder / ORIGIN).read_bytes()))
        replaced = successor and (path == successor.path or stamps.keys() == successor.stamps.keys())
        local = {file: before for file, before in stamps.items() if "://" not in file}  # no store is asked unbidden
        return not replaced and all(stamp(Path(file)) == tuple(before) for file, before in local.items())
    return False


def _size(folder: Path) -> int:
    with suppress(FileNotFoundError):  # its writer gave up just now
        return sum(path.stat().st_size for path in folder.glob("*.bin"))
    return 0

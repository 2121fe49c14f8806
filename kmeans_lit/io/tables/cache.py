"""Decoded rows on disk, shared between runs and between the processes of one run.

An entry is a folder of raw matrices and a manifest, which is written last. Whoever uses an entry holds a shared lock
on its lease file, and eviction passes over such entries. The system frees the locks of a killed process.
"""

import fcntl
import json
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.io.matrix import FileMatrix, Matrix
from kmeans_lit.io.tables.decode import part_layouts
from kmeans_lit.io.tables.plan import Plan
from kmeans_lit.io.tables.scan import Scan

PREFIX = "rows-"
MANIFEST = "manifest.json"
SPARE_DISK_BYTES = 1 << 30  # left free for checkpoints and results
ROOM_STEP_BYTES = 64 << 20


def cache_folder(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kmeans-lit")
    return Path(os.path.expanduser(config.cache_dir or default)).absolute()  # noqa: PTH111 (a user may have no home)


def _open_private(path: Path | str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


@contextmanager
def _locked(path: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    descriptor = _open_private(path)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


class Entry:
    """One input's place in the cache, which is safe from eviction for as long as this object lives."""

    def __init__(self, root: Path, key: str) -> None:
        self.root, self.key, self.folder = root, key, root / f"{PREFIX}{key}"
        root.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(root / ".lock"):
            self.folder.mkdir(0o700, exist_ok=True)
            lease = _open_private(self.folder / "lease")
            weakref.finalize(self, os.close, lease)
            fcntl.flock(lease, fcntl.LOCK_SH)
            os.utime(self.folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.root, self.key)

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Wait for any other process that is decoding this input."""
        with _locked(self.folder / "writer"):
            yield

    def load(self) -> tuple[Scan, dict[str, Matrix]] | None:
        """Return the entry's content if it is whole."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            scan = Scan(**manifest | {"plan": Plan(**manifest["plan"])})
            matrices: dict[str, Matrix] = {}
            for part, (width, dtype) in part_layouts(scan.plan).items():
                path, rows = self.folder / f"{part}.bin", sum(scan.rows)
                if path.stat().st_size != rows * width * dtype.itemsize:
                    return None
                matrices[part] = _LeasedMatrix(path, (rows, width), dtype, entry=self)
            return scan, matrices
        return None

    def clear(self) -> None:
        for path in [self.folder / MANIFEST, *self.folder.glob("*.bin")]:
            path.unlink(missing_ok=True)

    def make_room(self, wanted: int, cap: float) -> float:
        """Evict the entries longest unused until `wanted` more bytes fit. Return how many do."""
        with _locked(self.root / ".lock"):
            sizes = {folder: _size(folder) for folder in self.root.glob(f"{PREFIX}{'[0-9a-f]' * len(self.key)}")}
            room = min(cap - sum(sizes.values()), shutil.disk_usage(self.root).free - SPARE_DISK_BYTES)
            idle = sorted(filter(_is_idle, sizes), key=lambda folder: folder.stat().st_mtime_ns)
            if room + sum(sizes[folder] for folder in idle) >= wanted:
                for folder in idle:
                    if room < wanted or not (folder / MANIFEST).exists():  # the latter is left by a killed run
                        shutil.rmtree(folder)
                        room += sizes[folder]
            return room


@dataclass(frozen=True)
class _LeasedMatrix(FileMatrix):
    entry: Entry | None = None


class CacheSink:
    """Writes rows into an entry. When it cannot, it removes them, lets the scan go on, and keeps the reason."""

    def __init__(self, entry: Entry | None, cap: float, failure: str | None = None) -> None:
        self.entry, self.cap, self.failure = entry, cap, failure
        self.room = 0.0

    def start(self, least_bytes: int) -> None:
        if self.entry:
            with self._giving_up(self.entry):
                self.entry.clear()
                self._reserve(self.entry, least_bytes)

    def write(self, part: str, rows: np.ndarray) -> None:
        if self.entry:
            with self._giving_up(self.entry):
                if rows.nbytes > self.room:
                    self._reserve(self.entry, rows.nbytes)
                self.room -= rows.nbytes
                with open(self.entry.folder / f"{part}.bin", "ab", opener=_open_private) as file:
                    file.write(rows.data)

    def commit(self, scan: Scan) -> None:
        if self.entry:
            with self._giving_up(self.entry):
                for path in self.entry.folder.glob("*.bin"):
                    with path.open("ab") as file:
                        os.fsync(file.fileno())
                # Half a manifest is not JSON, so it needs no atomic rename.
                with open(self.entry.folder / MANIFEST, "w", encoding="ascii", opener=_open_private) as manifest:
                    json.dump(asdict(scan), manifest)

    def _reserve(self, entry: Entry, wanted: int) -> None:
        room = entry.make_room(wanted, self.cap)
        if room < wanted:
            raise OSError("the rows do not fit in data.cache_gb or in the free space")
        self.room = min(room, ROOM_STEP_BYTES)  # other jobs may be filling the cache too

    @contextmanager
    def _giving_up(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.entry, self.failure = None, error.strerror or str(error)
            with suppress(OSError):
                entry.clear()


def _size(folder: Path) -> int:
    size = 0
    for path in folder.glob("*.bin"):
        with suppress(FileNotFoundError):  # its writer gave up just now
            size += path.stat().st_size
    return size


def _is_idle(folder: Path) -> bool:
    with suppress(OSError), _locked(folder / "lease", fcntl.LOCK_EX | fcntl.LOCK_NB):
        return True
    return False

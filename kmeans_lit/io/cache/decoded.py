"""Decoded tables and unpacked arrays on disk, shared between runs and between the processes of one run.

An entry is a folder of raw matrices and a manifest, which is written last.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.io.cache import MANIFEST, TURNED_OFF, InputRecord, Lease, cache_folder, locked, make_room, open_private
from kmeans_lit.io.changes import FileStamps, content_digest, digest
from kmeans_lit.io.matrix import FileMatrix, Matrix, in_blocks
from kmeans_lit.io.remote import Url
from kmeans_lit.io.source import Source
from kmeans_lit.progress import progress_bar
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.columns import ColumnReading
from kmeans_lit.tabular.scan import RowStore, Scan
from kmeans_lit.tabular.table import CellBlock

ROOM_STEP_BYTES = 64 << 20
BLOCK_BYTES = 64 << 20


class CacheEntry(RowStore):
    """One input's place in the cache, which is safe from eviction for as long as this object lives.

    When it cannot take the rows, it lets the scan go on and keeps the reason in `failure`.
    """

    def __init__(self, root: Path, key: str, origin: InputRecord, cap: float) -> None:
        self.root, self.cap, self.room, self.failure = root, cap, 0.0, "" if cap else TURNED_OFF
        if cap:
            with self._giving_up():
                self.lease = Lease(root, key, origin)
                self.folder = self.lease.folder

    def fill(self, scan_into: Callable[[RowStore], Scan]) -> tuple[Scan, dict[str, Matrix] | None]:
        """Return the entry's content. Of the processes that ask at once, one decodes it and the others wait."""
        if self.failure:
            return scan_into(self), None
        with locked(self.folder / "writer"):
            if content := self._load():
                return content
            try:
                scan = scan_into(self)
                if not self.failure:
                    with self._giving_up():
                        self._commit(scan)
            finally:
                if not (content := self._load()):
                    self._clear()
            return content or (scan, None)

    @property
    def keeps_rows(self) -> bool:
        return not self.failure

    def start(self, choice: ColumnChoice, rows: int) -> None:
        if not self.failure:
            with self._giving_up():
                self._clear()
                self._reserve(rows * sum(part.width * part.dtype.itemsize for part in choice.parts.values()))

    def write(self, shard: int, parts: dict[str, np.ndarray], cells: CellBlock) -> None:
        if self.failure:
            return
        with self._giving_up():
            for part, rows in parts.items():
                if rows.nbytes > self.room:
                    self._reserve(rows.nbytes)
                self.room -= rows.nbytes
                with open(self.folder / f"{part}.bin", "ab", opener=open_private) as file:
                    file.write(rows.data)
        if self.failure:
            self._clear()  # now, since the scan may go on for hours

    def _commit(self, scan: Scan) -> None:
        for part in scan.choice.parts:
            with (self.folder / f"{part}.bin").open("rb+") as file:
                os.fsync(file.fileno())
        # A manifest that was cut short is not valid JSON, so it needs no atomic rename.
        with open(self.folder / MANIFEST, "w", encoding="ascii", opener=open_private) as file:
            json.dump(asdict(scan), file)

    def _load(self) -> tuple[Scan, dict[str, Matrix]] | None:
        """Return the entry's content if it is whole."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            readings = [ColumnReading(*fields) for fields in manifest["choice"].pop("readings")]
            scan = Scan(**manifest | {"choice": ColumnChoice(**manifest["choice"], readings=readings)})
            matrices: dict[str, Matrix] = {}
            for part, (_, width, dtype) in scan.choice.parts.items():
                path, rows = self.folder / f"{part}.bin", sum(scan.rows)
                if path.stat().st_size != rows * width * dtype.itemsize:
                    return None
                matrices[part] = FileMatrix(path, (rows, width), dtype, lease=self.lease)
            return scan, matrices
        return None

    def _clear(self) -> None:
        for path in [self.folder / MANIFEST, *self.folder.glob("*.bin")]:
            path.unlink(missing_ok=True)

    def _reserve(self, wanted: int) -> None:
        self.room = min(make_room(self.root, self.cap, wanted), ROOM_STEP_BYTES)  # other jobs may be filling it too

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error.strerror or str(error)


def cache_entry(stamps: FileStamps, config: DataConfig, *options: object) -> CacheEntry:
    """Return the entry whose key hashes the files, the `options` and the source code of the readers."""
    files = [file.resolve() for file in stamps.files]
    package = Path(__file__).parents[2]
    code = content_digest(sorted(file for part in ("io", "tabular") for file in (package / part).rglob("*.py")))
    local = [file for file in stamps.files if not isinstance(file, Url)]  # a remote file's stamp is its version
    key = digest(files, stamps.values, local and content_digest(local), options, code)
    by_file = dict(zip(map(str, files), stamps.values, strict=True))
    origin = InputRecord(str(Path(config.path or "").expanduser().resolve()), by_file)
    return CacheEntry(cache_folder(config), key, origin, config.cache_gb * 1e9)


def uncached_note(entry: CacheEntry, source: Source) -> str:
    order = f"by its {len(source.groups):,} row groups" if source.groups else "in file order"
    return (
        f"Not cached in {entry.root} ({entry.failure}), so every pass decodes the input again, {order}. "
        "See data.cache_dir and data.cache_gb."
    )


def unpacked(source: Source, stamps: FileStamps, config: DataConfig, progress: bool) -> Source:
    """Copy a compressed array into the cache, where any of its rows can be read at once."""
    matrix, entry = source.features, cache_entry(stamps, config, config.key)
    (rows, width), dtype = matrix.shape, matrix.dtype

    def copy_into(store: RowStore) -> Scan:
        store.start(choice := ColumnChoice([0], width, dtype.str, None, None, [], [], {}, []), rows)
        blocks = in_blocks(matrix, BLOCK_BYTES // dtype.itemsize)
        with progress_bar("Unpacking", rows, progress) as bar:
            while store.keeps_rows and (block := next(blocks, None)) is not None:
                store.write(0, {"features": np.ascontiguousarray(block)}, CellBlock({}, np.empty(0)))
                bar.update(len(block))
        return Scan(choice, [rows], [[]], [], [])

    if kept := entry.fill(copy_into)[1]:
        return replace(source, features=kept["features"], seekable=True)
    return replace(source, notes=[*source.notes, uncached_note(entry, source)])

"""NumPy's archives of arrays, stored or compressed."""

import io
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import SparseArchive, choose_member, parsing
from kmeans_lit.io.formats.binary import laid_out, matrix_shape, read_npy_header, refuse_objects
from kmeans_lit.io.matrix import FileMatrix
from kmeans_lit.io.source import Source

PIECE_BYTES = 16 << 20
VERIFIED_BYTES = 64 << 20  # a stored array up to this size is read for its checksum
MOST_FORTRAN_BYTES = 1 << 30  # compressed columns are unpacked again for every block of rows


def open_npz(path: Path, config: DataConfig) -> Source | SparseArchive:
    with path.open("rb") as file, parsing(path, "an .npz file"), ZipFile(file) as archive:
        entries = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
        if {"format", "shape", "data"} <= entries.keys() and config.key is None:
            return _sparse_archive(path, archive, sum(entry.file_size for entry in entries.values()))
        headers = {}
        for name, entry in entries.items():
            with archive.open(entry) as member:
                headers[name] = read_npy_header(f"'{name}' of {path}", member)
        key, notes = choose_member(path, {name: header.shape for name, header in headers.items()}, config.key)
        entry, (stored_shape, by_column, dtype, offset), name = entries[key], headers[key], f"'{key}' of {path}"
        refuse_objects(name, dtype)
        shape = matrix_shape(name, stored_shape)
        if entry.file_size != offset + shape[0] * shape[1] * dtype.itemsize:
            raise BadZipFile(f"'{key}' has another size than its shape needs")
        if entry.compress_type == ZIP_STORED:
            if entry.file_size <= VERIFIED_BYTES:
                archive.read(entry)
            start = data_offset(file, entry) + offset
            matrix = laid_out(lambda form: FileMatrix(path.absolute(), form, dtype, start), shape, by_column)
            return Source(matrix, notes=notes)
    if by_column and entry.file_size > MOST_FORTRAN_BYTES:
        raise UserError(f"{name} is compressed in Fortran order, and over 1 GB. Save numpy.ascontiguousarray(x).")
    matrix = laid_out(lambda form: _PackedMatrix(path, entry.filename, form, dtype, offset), shape, by_column)
    return Source(matrix, notes=notes, seekable=False)


def _sparse_archive(path: Path, archive: ZipFile, size: int) -> SparseArchive:
    with parsing(path, "a sparse matrix of rows x columns"):
        shape, layout = (np.load(io.BytesIO(archive.read(f"{name}.npy"))) for name in ("shape", "format"))
        rows, width = map(int, shape)
        return SparseArchive(path, (rows, width), layout.astype(str).item(), size)


def data_offset(file: IO[bytes], entry: ZipInfo) -> int:
    """Return where an entry's bytes start: after a header of 30 bytes, a name and an extra field."""
    file.seek(entry.header_offset + 26)
    return entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


class _PackedMatrix:
    """Rows that are unpacked as they are read. Going back means starting again."""

    def __init__(self, path: Path, entry: str, shape: tuple[int, int], dtype: np.dtype, offset: int) -> None:
        self.path, self.entry, self.shape, self.dtype, self.offset = path.absolute(), entry, shape, dtype, offset
        self.stamps, self.streams = FileStamps(path), dict[int, Iterator[IO[bytes]]]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"streams": {}}

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        row_bytes = self.shape[1] * self.dtype.itemsize
        rows = np.empty(((stops - starts).sum(), self.shape[1]), self.dtype)
        unfilled = rows.reshape(-1).view(np.uint8).data
        with self.stamps.reading(), parsing(self.path, "an .npz file"):
            # Neither a forked worker nor a second thread may share this place in the file.
            member = next(streams := self.streams.pop(os.getpid(), None) or self._streams())
            for start, stop in zip((starts * row_bytes).tolist(), (stops * row_bytes).tolist(), strict=True):
                member.seek(self.offset + start)
                for first in range(start, stop, PIECE_BYTES):
                    if len(piece := member.read(size := min(PIECE_BYTES, stop - first))) < size:
                        raise EOFError("it ends early")
                    unfilled[:size], unfilled = piece, unfilled[size:]
            if len(stops) and stops[-1] - starts[-1] > 1 and stops[-1] < self.shape[0]:  # the next rows may follow
                self.streams[os.getpid()] = streams
        return rows

    def _streams(self) -> Iterator[IO[bytes]]:
        """Yield one open entry again and again, and close it when dropped."""
        with self.path.open("rb") as file, ZipFile(file) as archive, archive.open(self.entry) as member:
            while True:
                yield member

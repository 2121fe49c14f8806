"""A dataset of an HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import SparseArchive, choose_member, parsing
from kmeans_lit.io.formats.binary import check_real, matrix_shape, require_bytes
from kmeans_lit.io.matrix import FileMatrix, positions
from kmeans_lit.io.source import Source

BAND_BYTES = 16 << 20  # the most that is read at once for the sake of some rows in it
SEEKABLE_BAND_BYTES = 1 << 20
SPARSE = ("csr_matrix", "csc_matrix")


def open_hdf5(path: Path, config: DataConfig) -> Source | SparseArchive:
    try:
        import h5py
    except ImportError:
        raise UserError(f"Reading {path} needs h5py: pip install h5py") from None
    with _opened(path) as file:
        if config.key and isinstance(link := file.get(config.key, getlink=True), h5py.ExternalLink):
            mend = f"data.path={path.parent / link.filename} data.key={link.path}"
            raise UserError(f"'{config.key}' of {path} only points to another file. Give {mend}")
        nodes: dict[str, Any] = {}
        file.visititems(nodes.__setitem__)
        if config.key and config.key in file:  # it may be a link, which is not visited
            nodes[config.key] = file[config.key]
        shapes = {name: node.shape or () for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
        layouts = {name: node.attrs.get("encoding-type") for name, node in nodes.items()}  # AnnData's
        shapes |= {name: tuple(nodes[name].attrs["shape"].tolist()) for name in nodes if layouts[name] in SPARSE}
        is_anndata = path.suffix.lower() == ".h5ad" and "X" in shapes
        key, notes = choose_member(path, shapes, config.key or ("X" if is_anndata else None))
        stored, name = file[key], f"'{key}' of {path}"
        shape = matrix_shape(name, shapes[key])
        if layouts[key] in SPARSE:
            return SparseArchive(path, shape, layouts[key][:3], sum(part.nbytes for part in stored.values()), f"{key}/")
        dtype = stored.dtype
        check_real(name, dtype)
        if stored.is_virtual or stored.external:  # HDF5 would fill in zeros for the files that it does not find
            raise UserError(f"{name} only points to other files. Give data.path those files.")
        if stored.size and not stored.id.get_storage_size():
            raise UserError(f"{name} was created, but no rows were written to it. Write it again.")
        if stored.chunks and stored.id.get_num_chunks() < np.ceil(np.divide(stored.shape, stored.chunks)).prod():
            raise UserError(f"{name} has parts that were never written, which would pass for zeros. Write it again.")
        offset = stored.id.get_offset()
        if offset is not None and stored.id.get_type() == h5py.h5t.py_create(dtype):
            require_bytes(path, offset + stored.nbytes)
            return Source(FileMatrix(path.absolute(), shape, dtype, offset), notes=notes)
        height, filters = (stored.chunks or (1,))[0], stored.id.get_create_plist().get_nfilters()
    matrix = _ChunkedMatrix(path.absolute(), FileStamps(path), key, shape, dtype, height)
    seekable = not filters and height * shape[1] * dtype.itemsize <= SEEKABLE_BAND_BYTES
    return Source(matrix, notes=notes, seekable=seekable)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    with path.open("rb") as stream, parsing(path, "an HDF5 file"):
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except (OSError, RuntimeError, KeyError) as error:
            if "plugin" in str(error) or "not registered" in str(error):
                raise UserError(f"{path} is compressed in a way that h5py lacks. Save it with gzip or lzf.") from error
            raise


@dataclass(frozen=True)
class _ChunkedMatrix:
    path: Path
    stamps: FileStamps
    key: str
    shape: tuple[int, int]
    dtype: np.dtype
    height: int  # of a chunk

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Ranges that share chunks are read together, since a chunk is unpacked whole for any of its rows."""
        wanted = positions(starts, stops)
        rows = np.empty((len(wanted), self.shape[1]), self.dtype)
        band = self.height * max(1, BAND_BYTES // (self.height * self.shape[1] * self.dtype.itemsize))
        cuts = np.flatnonzero((np.diff(wanted // self.height) > 1) | (np.diff(wanted // band) > 0)) + 1
        with self.stamps.reading(), _opened(self.path) as file:
            stored = file[self.key]
            for part, target in zip(np.split(wanted, cuts), np.split(rows, cuts), strict=True):
                if len(part):
                    target[:] = stored[part[0] : part[-1] + 1].reshape(-1, self.shape[1])[part - part[0]]
        return rows

"""Sparse rows, in memory or in files: those of `scipy.sparse.save_npz`, AnnData, Matrix Market and libsvm.

Each is a `Matrix` that has `nonzeros`, and reads as CSR arrays. Only CSR keeps a row's entries together, so only that
layout can be streamed.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array, load_npz, vstack

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io import matrix
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import SparseArchive, damaged, format_of, parsing
from kmeans_lit.io.matrix import ArrayMatrix, Matrix, StackedMatrix, positions
from kmeans_lit.io.source import Source

MOST_LOADED_BYTES = 2**31  # in all the files of other layouts


class SparseMatrix:
    """CSR rows in memory."""

    def __init__(self, csr: Any) -> None:
        self.csr, self.shape, self.dtype, self.nonzeros = csr, csr.shape, csr.dtype, csr.nnz

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> Any:
        if len(starts) != 1:
            return self.csr[positions(starts, stops)]
        return self.csr if stops[0] - starts[0] == self.shape[0] else self.csr[starts[0] : stops[0]]


class StoredSparseMatrix:
    """The three vectors of a CSR matrix in a file.

    `begins` and `ends` are two readers of `indptr`, so that neither has to seek backwards in a compressed file.
    """

    def __init__(
        self, name: str, shape: tuple[int, int], values: Matrix, columns: Matrix, begins: Matrix, ends: Matrix
    ) -> None:
        self.name, self.shape, self.dtype, self.nonzeros = name, shape, values.dtype, values.shape[0]
        self.values, self.columns, self.begins, self.ends = values, columns, begins, ends

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> Any:
        starts, stops = starts[starts < stops], stops[starts < stops]
        if not len(starts):
            return csr_array((0, self.shape[1]), dtype=self.dtype)
        begins = self.begins.read(starts, stops)[:, 0].astype(np.int64)
        ends = self.ends.read(starts + 1, stops + 1)[:, 0].astype(np.int64)
        if (np.diff(np.column_stack([begins, ends]).ravel(), prepend=0, append=self.nonzeros) < 0).any():
            raise damaged(self.name, "a sparse matrix", "its indptr does not ascend")
        lasts = (stops - starts).cumsum()
        spans = begins[lasts - (stops - starts)], ends[lasts - 1]
        values, columns = (part.read(*spans)[:, 0] for part in (self.values, self.columns))
        if len(columns) and not 0 <= columns.min() <= columns.max() < self.shape[1]:
            raise damaged(self.name, "a sparse matrix", "its indices are out of range")
        edges = np.append(0, (ends - begins).cumsum())
        edges = edges.astype(columns.dtype) if edges[-1] <= np.iinfo(columns.dtype).max else edges
        return csr_array((values, columns, edges), shape=(len(begins), self.shape[1]))


class StackedSparseMatrix(StackedMatrix):
    def __init__(self, shards: Sequence[Any]) -> None:
        super().__init__(shards)
        self.nonzeros = sum(shard.nonzeros for shard in shards)

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> Any:
        parts = [shard.read(*inside) for shard, inside in self.by_shard(starts, stops)]
        return vstack([csr_array((0, self.shape[1]), dtype=self.dtype), *parts], format="csr")


def open_matrix_market(path: Path, config: DataConfig) -> Source:
    from scipy.io import mmread

    from kmeans_lit.io.formats.text import TextFile

    _refuse_to_load([SparseArchive(path, (0, 0), "coo", path.stat().st_size)])
    with TextFile(path, None).binary() as file, parsing(path, "a Matrix Market file"):
        rows = mmread(file)
    return Source(ArrayMatrix(rows) if isinstance(rows, np.ndarray) else SparseMatrix(csr_array(rows)))


def open_libsvm(path: Path, config: DataConfig) -> SparseArchive:
    return SparseArchive(path, (0, 0), "libsvm", path.stat().st_size)


def _libsvm_shards(paths: list[Path], config: DataConfig) -> list[Source]:
    """No such file tells its width, or whether it counts its columns from 0 or 1, so they are read together."""
    from sklearn.datasets import load_svmlight_files

    from kmeans_lit.io.formats.text import TextFile

    with ExitStack() as stack, parsing(config.path or "", "a libsvm file"):
        files = [stack.enter_context(TextFile(path, None).binary()) for path in paths]
        parts = load_svmlight_files(files, zero_based=True, multilabel=True)[::2]
    has_zero = any((part.indices == 0).any() for part in parts)
    first = int(not has_zero) if config.first_index is None else config.first_index
    if first not in ((0,) if has_zero else (0, 1)):
        raise UserError(f"{config.path} does not count its columns from {first}. Set data.first_index=0.")
    if (needed := parts[0].shape[1] - first) > (width := config.width or needed):
        raise UserError(f"{config.path} has {needed:,} columns, more than the {width:,} of data.width or the model.")
    parts = [csr_array((part.data, part.indices - first, part.indptr), (part.shape[0], width)) for part in parts]
    return [Source(SparseMatrix(part), reading={"first_index": first, "width": width}) for part in parts]


def _refuse_to_load(archives: list[SparseArchive]) -> None:
    if sum(archive.size for archive in archives) > MOST_LOADED_BYTES:
        raise UserError(
            f"{archives[0].path} is in the {archives[0].layout.upper()} layout, which must be loaded whole, and the "
            f"limit for that is {MOST_LOADED_BYTES >> 30} GB in all. Save x.tocsr() as .npz, which is streamed."
        )


def open_sparse(archives: list[SparseArchive], config: DataConfig, progress: bool) -> list[Source]:
    _refuse_to_load([archive for archive in archives if archive.layout != "csr"])
    if archives[0].layout == "libsvm":
        return _libsvm_shards([archive.path for archive in archives], config)
    small = sum(archive.size for archive in archives) <= matrix.SMALL_BYTES
    return [
        _loaded(archive) if small or archive.layout != "csr" else _streamed(archive, config, progress)
        for archive in archives
    ]


def _loaded(archive: SparseArchive) -> Source:
    with archive.path.open("rb") as file, parsing(archive.path, "a sparse matrix"):
        if archive.group is None:
            rows = load_npz(file)
        else:
            import h5py

            with h5py.File(file) as stored:
                vectors = tuple(stored[archive.group + key][:] for key in ("data", "indices", "indptr"))
            rows = (csr_array if archive.layout == "csr" else csc_array)(vectors, archive.shape)
        if hasattr(rows, "check_format"):  # converting would trust the indices
            rows.check_format()
    return Source(SparseMatrix(csr_array(rows)))


def _streamed(archive: SparseArchive, config: DataConfig, progress: bool) -> Source:
    """Compressed vectors go into the cache, where any of their rows can be read at once."""
    from kmeans_lit.io.cache.decoded import unpacked

    def vector(key: str) -> Source:
        keyed = replace(config, key=(archive.group or "") + key)
        source = format_of(archive.path, keyed).open(archive.path, keyed)
        return source if source.seekable else unpacked(source, FileStamps(archive.path), keyed, progress)

    parts = [vector(key) for key in ("data", "indices", "indptr", "indptr")]
    values, columns, begins, ends = (part.features for part in parts)
    if values.shape != columns.shape or begins.shape != (archive.shape[0] + 1, 1) or columns.dtype.kind != "i":
        raise damaged(archive.path, "a sparse matrix", "its vectors do not fit its shape")
    rows = StoredSparseMatrix(str(archive.path), archive.shape, values, columns, begins, ends)
    notes = [note for part in parts for note in part.notes]
    return Source(rows, notes=notes, seekable=all(part.seekable for part in parts))

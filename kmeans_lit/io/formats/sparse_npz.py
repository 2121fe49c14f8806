"""The sparse matrices that `scipy.sparse.save_npz` writes. Only CSR keeps a row's entries together, and so streams."""

from dataclasses import replace
from typing import Any

from scipy.sparse import csr_array, load_npz

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io import matrix
from kmeans_lit.io.changes import Snapshot
from kmeans_lit.io.formats.binary import check_real
from kmeans_lit.io.formats.members import Member, damaged, parsing
from kmeans_lit.io.formats.npz import SparseArchive, open_npz
from kmeans_lit.io.source import Source
from kmeans_lit.io.sparse import SparseMatrix, StoredSparseMatrix

MOST_LOADED_BYTES = 2**31  # in all the files of other layouts


def sparse_members(archives: list[SparseArchive], config: DataConfig, progress: bool) -> list[Member]:
    others = [archive for archive in archives if archive.layout != "csr"]
    if sum(archive.size for archive in others) > MOST_LOADED_BYTES:
        raise UserError(
            f"{others[0].path} is in the {others[0].layout.upper()} layout, which must be loaded whole, and the limit "
            f"for that is {MOST_LOADED_BYTES >> 30} GB in all. Save x.tocsr(), which is streamed."
        )
    small = sum(archive.size for archive in archives) <= matrix.SMALL_BYTES
    return [
        _loaded(archive) if small or archive.layout != "csr" else _streamed(archive, config, progress)
        for archive in archives
    ]


def _loaded(archive: SparseArchive) -> Member:
    with archive.path.open("rb") as file, parsing(archive.path, "a sparse matrix"):
        rows = load_npz(file)
        if hasattr(rows, "check_format"):  # converting would trust the indices
            rows.check_format()
    check_real(str(archive.path), rows.dtype)
    return Member(SparseMatrix(csr_array(rows)))


def _streamed(archive: SparseArchive, config: DataConfig, progress: bool) -> Member:
    """Compressed vectors go into the cache, where any of their rows can be read at once."""
    from kmeans_lit.io.cache.unpacking import unpacked

    def vector(key: str) -> Source:
        member: Any = open_npz(archive.path, keyed := replace(config, key=key))
        source = Source(member.matrix, seekable=member.seekable)
        return source if member.seekable else unpacked(source, Snapshot(archive.path), keyed, progress)

    parts = [vector(key) for key in ("data", "indices", "indptr", "indptr")]
    values, columns, begins, ends = (part.features for part in parts)
    check_real(str(archive.path), values.dtype)
    if values.shape != columns.shape or begins.shape != (archive.shape[0] + 1, 1) or columns.dtype.kind != "i":
        raise damaged(archive.path, "a sparse matrix", "its vectors do not fit its shape")
    rows = StoredSparseMatrix(str(archive.path), archive.shape, values, columns, begins, ends)
    return Member(rows, [note for part in parts for note in part.notes], all(part.seekable for part in parts))

"""Open a file, a folder or a glob."""

from functools import partial
from pathlib import Path

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.arrays import array_source, side_files, with_side_arrays
from kmeans_lit.io.binary import check_real, open_npy, open_vecs
from kmeans_lit.io.fingerprint import content_digest, digest
from kmeans_lit.io.matrix import StackedMatrix
from kmeans_lit.io.paths import common_format, find_shards, reporting_os_errors
from kmeans_lit.io.source import Source, locate_in_array


def open_files(config: DataConfig, *, expected: list[str] | None = None, progress: bool = False) -> Source:
    """Open `config.path`. `expected` are a model's feature names, which pick and order a table's columns."""
    if not config.path:
        raise UserError("Set data.path to a file, a folder of shards or a glob.")
    with reporting_os_errors():
        files, notes = find_shards(config.path, side_files(config))
        file_format = common_format(files)
        if file_format in ("npy", "vecs"):
            source = array_source(config.path, _open_binary(files, file_format), config, progress)
        else:
            from kmeans_lit.io.tables.table_files import open_table_files

            source = open_table_files(files, file_format, config, expected, progress)
        source.notes.extend(notes)
        return with_side_arrays(source, config, progress)


def _open_binary(files: list[Path], file_format: str) -> Source:
    shards = [open_npy(file) if file_format == "npy" else open_vecs(file) for file in files]
    for file, shard in zip(files, shards, strict=True):
        check_real(str(file), shard.dtype)
        if shard.shape[1] != shards[0].shape[1]:
            raise UserError(
                f"{file} has {shard.shape[1]} columns, but {files[0]} has {shards[0].shape[1]}. "
                "Give data.path only shards of one width."
            )
    stacked = StackedMatrix(shards)
    return Source(
        features=stacked if len(shards) > 1 else shards[0],
        fingerprint=digest(content_digest(files)),
        locate=partial(_locate, files, stacked.edges),
    )


def _locate(files: list[Path], edges: np.ndarray, row: int, column: int | None) -> str:
    shard = np.searchsorted(edges, row, side="right") - 1
    return f"{files[shard]}, {locate_in_array(row - edges[shard], column)}"

"""Make a `Source` of arrays, and add the labels, weights and ids that come as arrays of their own."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kmeans_lit.config import DataConfig, is_side_file, names_a_column
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps, reporting_os_errors
from kmeans_lit.io.formats import SparseArchive
from kmeans_lit.io.formats.binary import check_real, matrix_shape, open_npy
from kmeans_lit.io.matrix import (
    ArrayMatrix,
    DerivedMatrix,
    Matrix,
    StackedMatrix,
    in_blocks,
    loaded_if_small,
    nonzeros_of,
)
from kmeans_lit.io.paths import side_files
from kmeans_lit.io.remote import is_streamed, locate
from kmeans_lit.io.source import OwnColumns, Source, locate_among, locate_in_array
from kmeans_lit.progress import progress_bar
from kmeans_lit.tabular.columns import ClassCoder, check_class_count, class_name, numbers_among
from kmeans_lit.tabular.roles import assign_roles, check_width, column_name

CELLS_PER_READ = 1 << 20


def stacked_files(files: list[Path], shards: list[Any], config: DataConfig, progress: bool) -> Source:
    """Join the shards, each of which is a `Source` or a `SparseArchive`, into one source."""
    if all(isinstance(shard, SparseArchive) for shard in shards):
        from kmeans_lit.io.formats.sparse import open_sparse

        shards = open_sparse(shards, config, progress)
    is_sparse = [isinstance(shard, SparseArchive) or nonzeros_of(shard.features) is not None for shard in shards]
    if any(is_sparse) and not all(is_sparse):
        dense, sparse = (files[is_sparse.index(kind)] for kind in (False, True))
        raise UserError(f"Of {dense} and {sparse}, only one is sparse. Give only shards of one kind.")
    matrices = [shard.features for shard in shards]
    for file, matrix in zip(files, matrices, strict=True):
        check_real(str(file), matrix.dtype)
        if (width := matrix.shape[1]) != (first := matrices[0].shape[1]):
            raise UserError(f"{file} has {width} columns, but {files[0]} has {first}. Give only shards of one width.")
    if is_sparse[0]:
        from kmeans_lit.io.formats.sparse import StackedSparseMatrix

        features: Matrix = StackedSparseMatrix(matrices) if len(shards) > 1 else matrices[0]
    else:
        features = loaded_if_small(StackedMatrix(matrices, is_streamed(files[0])) if len(shards) > 1 else matrices[0])
    return Source(
        features=features,
        notes=list(dict.fromkeys(note for shard in shards for note in shard.notes)),
        locate=partial(_locate_in_shards, files, np.cumsum([0, *(matrix.shape[0] for matrix in matrices)])),
        seekable=isinstance(features, ArrayMatrix) or all(shard.seekable for shard in shards),
        files=files,
        reading=shards[0].reading,
    )


def memory_array(name: str, data: Any) -> Source:
    if hasattr(data, "tocsr"):
        from kmeans_lit.io.formats.sparse import SparseMatrix

        return Source(SparseMatrix(data.tocsr()))
    array = _to_numpy(name, data)
    if array.dtype == object:
        try:
            array = array.astype(float)
        except (ValueError, TypeError) as error:
            raise UserError(f"{name} must hold only real numbers: {error}.") from error
    check_real(name, array.dtype)
    return Source(ArrayMatrix(array))


def array_source(name: str, whole: Source, config: DataConfig, progress: bool = False) -> Source:
    """Split the columns of `whole` into features, label and weight."""
    rows, width = whole.features.shape
    if not rows or not width:
        raise UserError(f"{name} is empty: it has {rows} rows of {width} columns.")
    roles = assign_roles(config, None, width, None)
    if nonzeros_of(whole.features) is not None:  # sparse rows may be of any width
        if roles.features is not None or roles.reserved:
            raise UserError(
                f"{name} is sparse, and all its columns are features. "
                "Leave data.columns out, and give data.label and data.weight as .npy files."
            )
        return whole
    check_width(name, len(roles.features or range(width)))
    if not whole.seekable:
        from kmeans_lit.io.cache.decoded import unpacked

        whole = unpacked(whole, FileStamps(*whole.files), config, progress)
    matrix = whole.features
    if roles.features is None and not roles.reserved:
        return whole
    features = roles.features or sorted(set(range(width)) - set(roles.reserved))
    if not features:
        raise UserError(f"{name} has no column besides data.label and data.weight.")
    reasons = dict.fromkeys(sorted(set(range(width)) - set(features)), "not in data.columns") | roles.reserved
    labels, classes = None, list[str]()
    if roles.label is not None:
        labels, classes = encode_labels(_columns(matrix, [roles.label]), width, progress)
    return replace(
        whole,
        features=_columns(matrix, features),
        labels=labels,
        classes=classes,
        weights=None if roles.weight is None else _columns(matrix, [roles.weight]),
        left_out={column_name(None, column): reason for column, reason in reasons.items()},
        locate=partial(locate_among, whole.locate, features),
        reading={"positions": features, "stored_width": width},
    )


@reporting_os_errors()
def with_side_arrays(source: Source, config: DataConfig, progress: bool = False) -> Source:
    """Add the labels, weights and ids that are given as a file or an array."""
    rows = source.features.shape[0]
    if config.missing_values and (source.own is None or source.embedded):  # a table's cells are emptied as text
        source = replace(source, features=_with_gaps(source.features, config.missing_values))
    if config.label is not None and not names_a_column(config.label):
        labels, classes = encode_labels(_open_vector("data.label", config.label, rows), 1, progress)
        source = replace(source, labels=labels, classes=classes)
    if config.weight is not None and not names_a_column(config.weight):
        weights = _open_vector("data.weight", config.weight, rows)
        check_real("data.weight", weights.dtype)
        source = replace(source, weights=weights)
    if config.ids is not None:
        source = replace(source, own=_with_ids(source, config))
    return replace(source, files=source.files + [file.absolute() for file in side_files(config)])


def _with_gaps(matrix: Matrix, missing_values: list[str]) -> Matrix:
    if not (numbers := numbers_among(missing_values)):
        return matrix
    if nonzeros_of(matrix) is not None:
        raise UserError("data.missing_values is for dense rows, and these are sparse. Leave it out.")
    gaps = np.array(numbers, np.promote_types(matrix.dtype, np.float32))
    return DerivedMatrix(matrix, partial(_as_nan, gaps), matrix.shape, gaps.dtype)


def _as_nan(gaps: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.where(np.isin(rows, gaps), np.nan, rows.astype(gaps.dtype))


def _with_ids(source: Source, config: DataConfig) -> OwnColumns:
    from kmeans_lit.io.ids import array_ids, text_ids, with_ids

    rows, given = source.features.shape[0], config.ids
    if isinstance(given, str | os.PathLike) and not str(given).lower().endswith(".npy"):
        return with_ids(source.own, text_ids(side_files(config)[-1], config.encoding, rows))
    return with_ids(source.own, array_ids(_open_vector("data.ids", given, rows)))


def _to_numpy(name: str, data: Any) -> np.ndarray:
    """Return an array, a tensor or a list as rows x columns, without a copy where NumPy can share the memory."""
    if hasattr(data, "tocsr") or "sparse" in str(getattr(data, "layout", "")):
        raise UserError(f"{name} is sparse, and must be dense. Pass x.toarray() or x.to_dense().")
    if hasattr(data, "detach"):
        from kmeans_lit.io.formats.tensors import as_numpy

        data = as_numpy(data)
    if np.ma.is_masked(data):
        data = data.astype(float).filled(np.nan)
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{name} must be rows of equal length: {error}") from error
    matrix_shape(name, array.shape)
    return array[:, None] if array.ndim == 1 else array


def _open_vector(option: str, given: Any, rows: int) -> Matrix:
    vector: Matrix
    if is_side_file(given):
        vector = loaded_if_small(open_npy(locate(given), DataConfig()).features)
    else:
        values = _to_numpy(option, given)
        if values.dtype.kind in "OT" and option == "data.label":
            values = np.array([class_name(value) for value in values.flat]).reshape(values.shape)
        elif values.dtype.kind in "OT" and option == "data.ids":
            values = np.array(values.tolist())
        vector = ArrayMatrix(values)
    if vector.shape != (rows, 1):
        raise UserError(f"{option} holds {vector.shape[0]:,} x {vector.shape[1]} values. Give one per row: {rows:,}.")
    return vector


def _columns(whole: Matrix, columns: list[int]) -> Matrix:
    return DerivedMatrix(whole, partial(np.take, indices=columns, axis=1), (whole.shape[0], len(columns)), whole.dtype)


def _locate_in_shards(files: list[Path], edges: np.ndarray, row: int, column: int | None) -> str:
    shard = np.searchsorted(edges, row, side="right") - 1
    return f"{files[shard]}, {locate_in_array(row - edges[shard], column)}"


def encode_labels(labels: Matrix, stored_width: int, progress: bool) -> tuple[Matrix, list[str]]:
    """Return the codes and the classes of one column, which is stored in rows of `stored_width` cells."""
    if labels.dtype.kind not in "biufSU":
        raise UserError(f"data.label holds {labels.dtype.name} values. Give numbers or strings.")
    values, coder = np.empty(0, labels.dtype), ClassCoder()
    with progress_bar("Reading labels", labels.shape[0], progress) as bar:
        for block in in_blocks(labels, CELLS_PER_READ // stored_width):
            values = np.union1d(values, block)
            check_class_count(len(values))
            bar.update(len(block))
    look_up = partial(_look_up, values, coder.encode(values))
    return DerivedMatrix(labels, look_up, labels.shape, np.dtype(np.int32)), list(coder.codes)


def _look_up(sorted_values: np.ndarray, codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return codes[np.searchsorted(sorted_values, labels)]

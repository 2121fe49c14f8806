"""Which rows of an input take part in a fit, and with what values."""

import os
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.config import DataConfig
from kmeans_lit.core.batch import Batch, as_tensor, pinned_like
from kmeans_lit.core.devices import picked, send
from kmeans_lit.core.model import Model
from kmeans_lit.core.stats import DatasetStats
from kmeans_lit.data.batch_plan import permute
from kmeans_lit.errors import UserError, plain, require_choice, require_whole
from kmeans_lit.io import open_builtin, open_files, open_memory
from kmeans_lit.io.changes import reporting_os_errors, stamp
from kmeans_lit.io.matrix import ArrayMatrix, DerivedMatrix, FileMatrix, Matrix, StackedMatrix, nonzeros_of, positions
from kmeans_lit.io.remote import is_streamed
from kmeans_lit.io.source import Source
from kmeans_lit.kernels.sparse import SparseRows, as_csr, is_sparse, row_cells
from kmeans_lit.tabular.columns import Expected
from kmeans_lit.tabular.preparation import Preparation

PREPARED_CELLS = 3  # a prepared value is float64, and is held beside what it is made from
MOST_READERS = 12  # threads; more do not copy any faster


@dataclass(frozen=True)
class Dataset:
    """It never changes: `first_read.surveyed` and `as_fitted` return other views of the same source."""

    source: Source
    config: DataConfig
    stamps: list[tuple] | None = None  # which any write to its files changes; None if some of it is in memory
    survey: DatasetStats | None = None  # what the first read found
    digest: str | None = None  # of the rows, their order, weights and classes
    first_read: dict[str, Any] | None = None  # both, as a checkpoint keeps them for as long as the stamps hold
    finite: bool = False  # whether every value is known to be
    resident: Tensor | None = None  # N x D: all the rows, on a GPU, where they are read in place of the source's
    fill: Tensor | None = None  # D: what stands in for a missing value; without it they stay NaN
    preparation: Preparation | None = None  # with one, `source` has the prepared rows and the model's columns
    unprepared: Matrix | None = None  # and these are the rows that they are made from

    @classmethod
    def open(
        cls, data: Any, config: DataConfig, columns: Expected = None, progress: bool = False, fitted: dict | None = None
    ) -> "Dataset":
        """Open rows in memory or, without them, what `config` names. A model gives `columns` and `fitted`."""
        if isinstance(data, Source):
            return cls(data, config)
        if data is not None:
            data = as_csr(data) if is_sparse(data) else data
            return cls(open_memory(data, config, expected=columns, fitted=fitted), config)
        if config.path is None:
            return cls(open_builtin(config), config)
        source = open_files(config, expected=columns, progress=progress, fitted=fitted)
        if not all(isinstance(given, str | int | os.PathLike | None) for given in (config.label, config.weight)):
            return cls(source, config)
        with reporting_os_errors():
            return cls(source, config, [stamp(file) for file in source.files])

    @classmethod
    def of_checked(cls, rows: Any, weights: np.ndarray | None = None, batch_size: int | None = None) -> "Dataset":
        """Take N x D rows that are known to be finite: an array, `SparseRows`, or a tensor on a GPU."""
        features: Matrix
        if isinstance(rows, SparseRows):
            from kmeans_lit.io.formats.sparse import SparseMatrix

            features = SparseMatrix(rows.csr)
        else:
            features = _TensorMatrix(rows) if isinstance(rows, Tensor) else ArrayMatrix(rows)
        source = Source(features, weights=None if weights is None else ArrayMatrix(weights[:, None]))
        config = read_options(source, {"batch_size": batch_size})[1]
        return cls(source, config, finite=True, resident=rows if isinstance(rows, Tensor) else None)

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.features.shape

    @property
    def readable(self) -> Matrix:
        """All N rows with a value per input column, and NaN where it is missing: see `tabular.preparation`."""
        return self.unprepared or self.source.features

    @property
    def nonzeros(self) -> float | None:
        """Per row, if the rows are sparse."""
        stored = nonzeros_of(self.source.features)
        return None if stored is None else stored / self.shape[0]

    @property
    def row_cells(self) -> int:
        """What a row takes in memory, by which batches and samples are sized."""
        derived = self.preparation is not None and self.preparation.changes_rows
        return PREPARED_CELLS * self.shape[1] if derived else row_cells(self.shape[1], self.nonzeros)

    @property
    def is_local(self) -> bool:
        matrices = self.source.features, self.source.weights, self.source.labels
        return all(_is_local(matrix) for matrix in matrices if matrix is not None)

    @property
    def readers(self) -> int:
        """How many threads may read it at once."""
        return min(torch.get_num_threads(), MOST_READERS) if self.is_local else 1

    def as_fitted(self, model: Model) -> "Dataset":
        """Return the view in which missing values are handled as they were when `model` was fitted."""
        if self.shape[1] != len(model.scaler.mean):
            raise UserError(f"The model has {len(model.scaler.mean)} columns, but this input has {self.shape[1]}.")
        missing = model.missing if self.config.missing == "error" else self.config.missing
        return replace(self, config=replace(self.config, missing=missing), fill=model.scaler.mean)

    def held_out(self, row_positions: np.ndarray) -> np.ndarray:
        if not (share := self.config.holdout):
            return np.zeros(len(row_positions), bool)
        rows, seed = self.shape[0], self.config.split_seed or 0
        return permute(row_positions, rows, (seed, 1)) < max(1, round(share * rows))

    def read(self, starts: np.ndarray, stops: np.ndarray, fitted_only: bool = True, pinned: bool = False) -> Batch:
        """Return the rows in the given ranges, less the dropped ones. Fitted rows are not held out, and have weight.

        `pinned` reads them straight into memory that a GPU can copy from.
        """
        if self.resident is not None:
            if len(starts) == 1:
                return self.batch_of(self.resident[int(starts[0]) : int(stops[0])], starts, stops, fitted_only)
            return self.gather(self.locate(starts, stops, fitted_only))
        pinned = pinned and self.nonzeros is None
        selects = fitted_only and self.config.holdout  # and then choosing the rows is the copy
        stored = read_matrix(self.source.features, starts, stops, pinned and not selects)
        batch = self.batch_of(stored, starts, stops, fitted_only, pinned)
        return batch.pin_memory() if pinned else batch

    def locate(self, starts: np.ndarray, stops: np.ndarray, fitted_only: bool = True) -> Batch:
        """`read` for resident rows, with each one's position in its place. It needs no device, and `gather` ends it."""
        return self.batch_of(positions(starts, stops)[:, None], starts, stops, fitted_only)

    def gather(self, located: Batch) -> Batch:
        assert self.resident is not None
        batch = copy(located)
        batch.rows = self.resident.index_select(0, send(located.rows[:, 0], self.resident.device))
        return batch

    def batch_of(
        self,
        stored: np.ndarray | Tensor,
        starts: np.ndarray,
        stops: np.ndarray,
        fitted_only: bool = True,
        pinned: bool = False,
    ) -> Batch:
        """`read`, for features that are at hand."""
        rows, kept, missing = as_tensor(stored), None, self.config.missing
        if isinstance(rows, SparseRows):
            kept = None if self.finite else self._complete_rows(rows, starts, stops)
        elif not (self.finite or all_finite(rows)):
            gaps = rows.isnan()
            if (bad := ~rows.isfinite() if missing == "error" else rows.isinf()).any():
                row, column = divmod(int(bad.flatten().byte().argmax()), bad.shape[1])
                raise self._not_finite(float(rows[row, column]), positions(starts, stops)[row], column)
            if missing == "drop":
                kept = ~gaps.any(1).numpy()
            else:
                # A row with no value in any of several columns, such as a heading, would only be a copy of the mean.
                if self.readable.shape[1] > 1 and (empty := gaps.all(1)).any():
                    kept = ~empty.numpy()
                rows = rows if self.fill is None else torch.where(gaps, self.fill.to(rows.dtype), rows)
        batch = Batch(rows, self._weights(starts, stops, kept))
        if fitted_only and batch.weights is not None and not batch.weights.all():
            kept = (batch.weights != 0).numpy() & (True if kept is None else kept)
        if fitted_only and self.config.holdout:
            fitted = ~self.held_out(positions(starts, stops))
            kept = fitted if kept is None else kept & fitted
        if kept is not None:
            batch = batch.select(torch.from_numpy(np.flatnonzero(kept)), pinned)
            batch.kept = kept
        return batch

    def read_span(self, span: range, pinned: bool = False) -> Batch:
        """Return consecutive rows, held-out ones too, with all that an evaluation needs to know of them."""
        ends = np.array([span.start]), np.array([span.stop])
        batch = self.read(*ends, fitted_only=False, pinned=pinned)
        batch.span = span
        if self.config.holdout:
            batch.held_out = torch.from_numpy(self.held_out(batch.positions().numpy()))
        if self.source.labels is not None:
            classes = self.source.labels.read(*ends)[:, 0].astype(np.int64)
            batch.classes = torch.from_numpy(classes if batch.kept is None else classes[batch.kept])
        return batch

    def _complete_rows(self, rows: SparseRows, starts: np.ndarray, stops: np.ndarray) -> np.ndarray | None:
        """Return which sparse rows have no NaN, unless all. Refuse what cannot be dropped."""
        if np.isfinite(values := rows.csr.data).all():
            return None
        if (bad := np.isinf(values) if self.config.missing == "drop" else ~np.isfinite(values)).any():
            at = bad.argmax()
            raise self._not_finite(values[at], rows.per_entry(positions(starts, stops))[at], int(rows.csr.indices[at]))
        return ~rows.reduced(np.logical_or, np.isnan(values))

    def _not_finite(self, value: float, row: int, column: int) -> UserError:
        place, fill = self.source.locate(int(row), column), ", or data.missing=mean to fill them in"
        if np.isinf(value):
            return UserError(f"There is an infinity at {place}. Remove it or give it a finite value.")
        return UserError(
            f"There is a missing value (NaN) at {place}. "
            f"Set data.missing=drop to leave such rows out{fill if self.nonzeros is None else ''}."
        )

    def _weights(self, starts: np.ndarray, stops: np.ndarray, kept: np.ndarray | None) -> Tensor | None:
        if self.source.weights is None:
            return None
        weights = self.source.weights.read(starts, stops)[:, 0].astype(np.float64)
        bad = ~(np.isfinite(weights) & (weights >= 0)) & (True if kept is None else kept)
        if bad.any():
            place = self.source.locate(int(positions(starts, stops)[bad.argmax()]), None)
            raise UserError(
                f"The weight at {place} is {weights[bad.argmax()]:g}. Weights must be finite and not negative."
            )
        return torch.from_numpy(weights)


class _TensorMatrix:
    """A tensor on a GPU, for whatever must have its rows on the host."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.shape = rows, (len(rows), rows.shape[1])
        self.type = torch.float32 if rows.dtype == torch.bfloat16 else rows.dtype  # NumPy has no bfloat16
        self.dtype = torch.empty(0, dtype=self.type).numpy().dtype

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return picked(self.rows, torch.from_numpy(positions(starts, stops))).to("cpu", self.type).numpy()


def read_matrix(matrix: Matrix, starts: np.ndarray, stops: np.ndarray, pinned: bool) -> np.ndarray | Tensor:
    """If `pinned`, read straight into memory that a GPU can copy from, where the matrix can do that."""
    if pinned and (bits := _bfloat16_bits(matrix)) is not None:
        return as_tensor(read_matrix(bits, starts, stops, pinned)).view(torch.bfloat16)
    out = pinned_like(matrix.dtype, int((stops - starts).sum()), matrix.shape[1]) if pinned else None
    buffer = None if out is None else out.numpy()
    if buffer is not None and len(starts) > 1 and isinstance(matrix, ArrayMatrix) and matrix.array.flags.c_contiguous:
        # In one call, since threads that copy range by range keep each other waiting for Python's lock.
        stored = matrix.array.take(positions(starts, stops), axis=0, out=buffer, mode="clip")
    else:
        stored = matrix.read(starts, stops, buffer)
    # Only through the tensor itself does torch learn to keep the memory until a queued copy has read it.
    return out if out is not None and stored is buffer else stored


def _bfloat16_bits(matrix: Matrix) -> Matrix | None:
    """NumPy has no bfloat16, so such files are read as integers and widened. A GPU is better off without that."""
    if isinstance(matrix, StackedMatrix):
        shards = [bits for shard in matrix.shards if (bits := _bfloat16_bits(shard)) is not None]
        return StackedMatrix(shards, streamed=matrix.at_once > 1) if len(shards) == len(matrix.shards) else None
    if isinstance(matrix, DerivedMatrix) and any(it is torch.bfloat16 for it in getattr(matrix.convert, "args", ())):
        return matrix.stored
    return None


def all_finite(rows: Tensor) -> bool:
    """The least and the greatest value show NaN and infinity far sooner than a mask does."""
    return not (rows.is_floating_point() and rows.numel()) or bool(torch.stack(rows.aminmax()).isfinite().all())


def _is_local(matrix: Matrix) -> bool:
    """Tell whether the numbers lie ready in memory or in a file. Any other kind may hold a decoder, or a connection."""
    if isinstance(matrix, DerivedMatrix):
        return _is_local(matrix.stored)
    if isinstance(matrix, StackedMatrix):
        return all(map(_is_local, matrix.shards))
    return isinstance(matrix, ArrayMatrix | _TensorMatrix) or (
        isinstance(matrix, FileMatrix) and not is_streamed(matrix.path)
    )


def read_options(data: Any, options: dict[str, Any]) -> tuple[Any, DataConfig]:
    """Return the rows, unless `data` is their path, and the checked `data.*` options."""
    if isinstance(data, str | os.PathLike):
        data, options = None, options | {"path": os.fspath(data)}
    config = DataConfig(**{name: plain(value) for name, value in options.items()})
    config.missing_values = [str(value) for value in np.atleast_1d(np.array(config.missing_values or [], object))]
    require_whole("data.last_year", config.last_year or 1100, 1100)
    require_choice("data.scale", config.scale, ("none", "standard", "auto"))
    require_choice("data.missing", config.missing, ("error", "drop", "mean"))
    require_choice("data.date_order", config.date_order or "dmy", ("dmy", "mdy"))
    require_whole("data.workers", config.workers, 0)
    require_whole("data.split_seed", config.split_seed or 0, 0)
    if config.batch_size is not None:
        require_whole("data.batch_size", config.batch_size, 1)
    if not 0 <= config.holdout < 1:
        raise UserError(f"data.holdout is a share of the rows, from 0 to below 1, not {config.holdout}.")
    return data, config

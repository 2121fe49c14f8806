"""Sparse rows, which stand in for an N x D tensor in the core. SciPy loads only once there are any."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.errors import UserError

CPU = torch.device("cpu")
STEP_CLUSTERS = 128  # with more, scoring an entry grows with K as the step's own cost does


def is_sparse(values: Any) -> bool:
    if isinstance(values, Tensor):
        return values.layout != torch.strided
    return isinstance(values, SparseRows) or hasattr(type(values), "tocsr")


def as_csr(values: Any) -> Any:
    """Return a CSR array with sorted, distinct and non-zero entries. It shares the memory of one that is so already."""
    from scipy.sparse import coo_array, csr_array

    if isinstance(values, SparseRows):
        return values.csr
    if values.ndim not in (1, 2):
        raise UserError(f"Sparse rows must be rows x columns, and these have the shape {tuple(values.shape)}.")
    try:
        if isinstance(values, Tensor):
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
            if values.layout == torch.sparse_csr and not values.dense_dim():
                parts = values.values(), values.col_indices(), values.crow_indices()
                values = csr_array(tuple(part.numpy() for part in parts), shape=values.shape)
            else:
                values = values.to_sparse_coo().coalesce()
                values = values.to_dense().to_sparse_coo() if values.dense_dim() else values
                values = coo_array((values.values().numpy(), tuple(values.indices().numpy())), shape=values.shape)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"they are {values.dtype}, not real numbers")
        csr = csr_array(values if values.ndim == 2 else values.reshape(-1, 1))
        csr.check_format()  # the kernel trusts the indices
    except ValueError as error:
        raise UserError(f"These sparse rows cannot be clustered: {error}.") from None
    if not (csr.has_canonical_format and csr.data.all()):
        csr = csr.copy()
        csr.sum_duplicates()
        csr.eliminate_zeros()
    return csr


def dense(rows: Any) -> Tensor:
    """Return a few rows of either kind as a plain tensor."""
    return torch.from_numpy(rows.csr.toarray()).to(rows.device) if isinstance(rows, SparseRows) else rows


def nonzeros_per_row(rows: Any) -> float | None:
    """Return the average, or None if the rows are dense."""
    return rows.csr.nnz / max(1, len(rows)) if isinstance(rows, SparseRows) else None


def row_keys(rows: Any, order: Iterable[int]) -> Iterable[bytes]:
    """Yield for rows of either kind, in this `order`, something that only equal ones share."""
    values = rows.cpu().numpy()
    if not isinstance(rows, SparseRows):
        return ((values[row] + 0.0).tobytes() for row in order)  # -0.0 and 0.0 are one value
    spans = (slice(*values.indptr[row : row + 2]) for row in order)
    return (values.indices[span].tobytes() + values.data[span].tobytes() for span in spans)


class SparseRows:
    """Has the few methods of a tensor that the core calls on rows, and is never changed in place.

    The entries stay on the host, as floats. `device` is where the tensors go that are made from them.
    """

    ndim = 2

    def __init__(self, csr: Any, device: torch.device = CPU) -> None:
        self.csr, self.shape, self.device, self.is_cpu = csr, csr.shape, device, device.type == "cpu"
        self.dtype = torch.float32 if csr.dtype == np.float32 else torch.float64

    @classmethod
    def of(cls, values: Any) -> Any:
        csr = as_csr(values)
        rows = cls(csr, getattr(values, "device", CPU) if isinstance(values, Tensor | cls) else CPU)
        return rows if csr.dtype in (np.float32, np.float64) else rows.holding(csr.data.astype(np.float64))

    def holding(self, values: np.ndarray) -> Any:
        """Return rows with other `values` in the same places."""
        return SparseRows(type(self.csr)((values, self.csr.indices, self.csr.indptr), shape=self.shape), self.device)

    def per_entry(self, of_rows: np.ndarray) -> np.ndarray:
        return np.repeat(of_rows, np.diff(self.csr.indptr))

    def reduced(self, how: np.ufunc, of_entries: np.ndarray) -> np.ndarray:
        """Return a value for each row, which is 0 for an empty one."""
        found, filled = np.zeros(len(self), of_entries.dtype), np.diff(self.csr.indptr) > 0
        found[filled] = how.reduceat(of_entries, self.csr.indptr[:-1][filled])
        return found

    def squared_lengths(self) -> np.ndarray:
        return self.reduced(np.add, np.square(self.csr.data, dtype=np.float64))

    def in_columns(self, used: np.ndarray) -> Any:
        """Return the rows in only the `used` columns, among which are all that have entries."""
        columns = (used.cumsum(dtype=self.csr.indices.dtype) - 1)[self.csr.indices]
        csr = type(self.csr)((self.csr.data, columns, self.csr.indptr), shape=(len(self), int(used.sum())))
        return SparseRows(csr, self.device)

    def as_coo(self) -> Tensor:
        places = torch.from_numpy(np.stack([self.per_entry(np.arange(len(self))), self.csr.indices]))
        return torch.sparse_coo_tensor(places, torch.tensor(self.csr.data), self.shape, check_invariants=False)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: Any) -> "SparseRows":
        if isinstance(chosen, slice) and chosen.indices(len(self)) == (0, len(self), 1):
            return self
        return SparseRows(self.csr[chosen.cpu().numpy() if isinstance(chosen, Tensor) else chosen], self.device)

    def index_select(self, dim: int, chosen: Tensor) -> "SparseRows":
        return self[chosen]

    def any(self, dim: int) -> Tensor:
        return torch.from_numpy(np.diff(self.csr.indptr) > 0).to(self.device)

    def to(self, *targets: Any) -> "SparseRows":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*targets)
        rows = SparseRows(self.csr, like.device)
        if like.dtype == self.dtype:
            return rows
        with np.errstate(over="ignore"):  # the kernel's distances tell
            return rows.holding(self.csr.data.astype(np.float32 if like.dtype == torch.float32 else np.float64))

    def cpu(self) -> "SparseRows":
        return SparseRows(self.csr)

    def double(self) -> "SparseRows":
        return self.to(torch.float64)

    def contiguous(self) -> "SparseRows":
        return self

    pin_memory = contiguous

    def numpy(self) -> Any:
        """Return a CSR array, which is to these rows what an array is to a tensor."""
        return self.csr

    def astype(self, dtype: type, order: str = "C") -> Any:
        """Return a copy as a CSR array, for a user's own code."""
        return self.csr.astype(dtype)

    def element_size(self) -> int:
        return self.dtype.itemsize

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple, kwargs: dict | None = None) -> Any:
        """Rows can be joined, with dense ones too. They can be written into a tensor, and lend it their type."""
        if function is torch.cat:
            from scipy.sparse import vstack

            parts = [SparseRows.of(part) for part in args[0]]
            return SparseRows(vstack([part.csr for part in parts], format="csr"), parts[0].device)
        if function is Tensor.__setitem__:
            return function(args[0], args[1], dense(args[2]))
        if function is Tensor.to:
            return args[0].to(args[1].device, args[1].dtype)
        return NotImplemented


def row_cells(width: int, nonzeros: float | None) -> int:
    """Return the 4-byte cells that a row takes. A sparse one has a value and a column for each of its `nonzeros`."""
    return width if nonzeros is None else 1 + math.ceil(2 * nonzeros)


def least_step_rows(k: int, width: int, nonzeros: float | None) -> int:
    """Return the rows that take about as long as moving K x D centers does, and hold no more values than those."""
    return 1 if nonzeros is None else math.ceil(min(k, STEP_CLUSTERS) * width / (nonzeros + 3))

"""The rows of one step, from our own loaders or from a user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import computing_device, picked, send
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import SparseRows, is_sparse

TORCH_DTYPES = frozenset(map(np.dtype, ("f2", "f4", "f8", "u1", "i1", "i2", "i4", "i8")))


def pinned_like(dtype: np.dtype, *shape: int) -> Tensor | None:
    """Return pinned memory for values of `dtype`, unless they must be converted first."""
    if dtype not in TORCH_DTYPES:
        return None
    return torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)


def as_tensor(values: Any) -> Tensor:
    """Return real numbers as a tensor that shares their memory where it can, and is only to be read.

    Sparse ones become `SparseRows`.
    """
    if is_sparse(values):
        return SparseRows.of(values)
    if isinstance(values, Tensor):
        return values.detach().to(computing_device(values.device))
    array = np.asarray(values)
    native = array.dtype.newbyteorder("=")
    array = np.ascontiguousarray(array, native if native in TORCH_DTYPES else np.float64)
    # Torch has no read-only tensors, and warns when it is handed such an array.
    return torch.from_numpy(array if array.flags.writeable else array.copy())


class Batch:
    """Not a dataclass or a tuple, so that Lightning's precision plugins leave the rows alone."""

    last: bool | None = None  # whether it ends a pass; None leaves that to the Trainer
    whole = False  # whether each process has all the rows of the step, and not just its share
    span: range | None = None  # of a batch in input order: the positions that it covers
    kept: np.ndarray | None = None  # and which of those are in `rows`, unless all are
    held_out: Tensor | None = None  # N, unless none is
    classes: Tensor | None = None  # N: the true ones, or -1

    def __init__(self, rows: Tensor, weights: Tensor | None = None) -> None:
        self.rows = rows  # N x D, in the input's units and dtype
        self.weights = weights  # N, float64

    @classmethod
    def of(cls, batch: Any) -> "Batch":
        """Read a user's batch: rows, a tuple that begins with them, or {"rows": ..., "weights": ...}."""
        if isinstance(batch, cls):
            return batch
        weights = None
        if isinstance(batch, dict) and "rows" in batch:
            batch, weights = batch["rows"], batch.get("weights")
        elif isinstance(batch, tuple | list) and batch and _holds_rows(batch[0]):
            if len(batch) > 1 and all(getattr(part, "ndim", 0) == 1 and part.dtype == batch[0].dtype for part in batch):
                raise UserError(
                    "This batch could be the columns of rows that are lists, or (x, y) with one feature. "
                    "Make each row a tensor or an array, even one of a single value."
                )
            batch = batch[0]
        if not _holds_rows(batch):
            raise UserError(
                f"A batch must be a tensor, (tensor, ...) or {{'rows': tensor}}, not {type(batch).__name__}."
            )
        rows = as_tensor(batch)
        rows = rows[:, None] if rows.ndim == 1 else rows if rows.ndim == 2 else rows.flatten(1)
        if weights is not None:
            weights = as_tensor(weights).flatten().cpu().double()
            if len(weights) != len(rows) or not (weights.isfinite() & (weights >= 0)).all():
                raise UserError("A batch's weights must be one finite number per row, and none negative.")
        return cls(rows, weights)

    def select(self, chosen: Tensor, pinned: bool = False) -> "Batch":
        """Return the rows at the `chosen` positions."""
        if pinned and not is_sparse(self.rows):
            out = torch.empty(len(chosen), self.rows.shape[1], dtype=self.rows.dtype, pin_memory=True)
            rows = torch.index_select(self.rows, 0, chosen, out=out)
        else:
            rows = self.rows.index_select(0, send(chosen, self.rows.device))
        batch = Batch(rows, None if self.weights is None else picked(self.weights, chosen))
        if self.classes is not None and chosen.is_cpu:  # they stay on the host, and only scores want them
            batch.classes = self.classes[chosen]
        return batch

    def weights_or_ones(self) -> Tensor:
        return torch.ones(len(self.rows), dtype=torch.float64) if self.weights is None else self.weights

    def fitted(self) -> Tensor | slice:
        """Pick the rows that scores and bounds cover: those that are not held out, and have some weight."""
        if self.weights is None or (weighted := (self.weights > 0).cpu()).all():
            return slice(None) if self.held_out is None else ~self.held_out
        return weighted if self.held_out is None else weighted & ~self.held_out

    def positions(self) -> Tensor:
        span = self.span or range(len(self.rows))
        covered = torch.arange(span.start, span.stop)
        return covered if self.kept is None else covered[torch.from_numpy(self.kept)]

    def spread(self, values: Tensor, gap: float) -> Tensor:
        """Return one of `values` for each row covered, on the CPU, with `gap` for a dropped row."""
        if self.kept is None:
            return values.cpu()
        spread = torch.full((len(self.kept), *values.shape[1:]), gap, dtype=values.dtype)
        return spread.index_put_((torch.from_numpy(self.kept),), values.cpu())

    def pin_memory(self) -> "Batch":
        self.rows = self.rows.pin_memory()
        self.weights = None if self.weights is None else self.weights.pin_memory()
        return self

    def to(self, device: torch.device) -> "Batch":
        """Move in place, so that a batch which its loader keeps stays on the device."""
        device = computing_device(device)
        self.rows = _send(self.rows, device)
        self.weights = None if self.weights is None else _send(self.weights, device)
        return self


def _holds_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or is_sparse(value)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    if is_sparse(tensor) or device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # On a stream of its own, the copy runs while the step before is still computing.
    compute, copy = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copy):
        tensor = send(tensor, device)
    compute.wait_stream(copy)
    tensor.record_stream(compute)
    return tensor


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@contextmanager
def without_autocast() -> Iterator[None]:
    """A caller's autocast would round our products, and refuses to join float16 rows."""
    gpu = torch.accelerator.current_accelerator(check_available=True)
    with torch.autocast("cpu", enabled=False), torch.autocast("cpu" if gpu is None else gpu.type, enabled=False):
        yield

"""The coordinates in which the kernels work, and the way back to the input's units."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.devices import CPU, read, send
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import SparseRows, dense
from kmeans_lit.kernels.torch import careful_directions

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FAR = 4.0  # rows that lie this many of their spreads from the origin are centered, at the price of a copy
SAFE_SPREAD = 2.0**30  # beyond this, or its inverse, squares come near the limits of float32
MEDIAN_ROWS = 1024
ROUNDING_MARGIN = 16  # over the measured squares, since their effect on the inertia is a matter of chance
RIGHT_ANGLE = 2.0  # the squared distance between unit vectors whose cosine is 0
MOST_CENTERED_CELLS = 2**26  # of sparse rows at once, for a model of dense ones


@dataclass
class Scaler:
    """Rows are centered and scaled in float64 and only then rounded, so that a large offset costs no digits."""

    mean: Tensor
    deviation: Tensor
    offset: Tensor
    unit: float  # a distance between points, times this, is the distance that users are told
    standardized: bool
    cosine: bool

    def __post_init__(self) -> None:
        self.scale = self.deviation if self.standardized else torch.full_like(self.mean, self.unit)
        self.factor = torch.where(self.scale > 0, 1 / self.scale, 0)  # a constant column has no effect
        self._scales = self.standardized or self.unit != 1
        self._shifts = self._scales or bool(self.offset.any())
        self._placed: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __getstate__(self) -> dict:
        return vars(self) | {"_placed": {}}

    @classmethod
    def around(cls, sample: Tensor, mean: Tensor, deviation: Tensor, standardized: bool, cosine: bool) -> "Scaler":
        """Choose coordinates for rows with this `mean` and `deviation`, of which `sample` is in random order."""
        if standardized or cosine:
            return cls(mean, deviation, mean * standardized, 1.0, standardized, cosine)
        unit, spread = 1.0, float(deviation.norm())
        if 0 < spread < math.inf and not 1 / SAFE_SPREAD < spread < SAFE_SPREAD:
            unit = 2.0 ** round(math.log2(spread / SAFE_SPREAD))
        if isinstance(sample, SparseRows):  # centering would fill in the zeros
            return cls(mean, deviation, torch.zeros_like(mean), unit, standardized, cosine)
        # Medians, since a few stand-ins such as 0 among timestamps pull the mean far from where digits are needed.
        some = sample[:MEDIAN_ROWS].double()
        # CUDA has no deterministic `median` along a dimension.
        middle = some.median(0).values if some.is_cpu else some.sort(0).values[(len(some) - 1) // 2]
        middle, radii = read(middle, (some - middle).norm(dim=1))
        usual = float(radii.median())
        far = float(middle.norm()) > FAR * min(usual, spread)
        return cls(mean, deviation, middle * far, unit, standardized, cosine)

    def transform(self, rows: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return `rows` as points for a kernel that works on `device` in `dtype`. `rows` is left as it is."""
        if isinstance(rows, SparseRows):
            return self._transform_sparse(rows, device, dtype)
        if self._shifts:
            offset, factor = self._on(device)
            if self._shifts_in_float32 and rows.dtype == dtype == torch.float32:  # which rounds just as float64 would
                offset = offset.float()
            rows = rows.to(device) - offset
            rows = rows.mul_(factor) if self._scales else rows
        if self.cosine:
            rows = directions(rows, dtype)
        as_they_are = rows.dtype in KERNEL_DTYPES and dtype == torch.float32
        return rows.to(device, rows.dtype if as_they_are else dtype).contiguous()

    def rounds(self, rows: Tensor) -> bool:
        """Tell whether such rows may lose digits on their way to float32."""
        return self._shifts or self.cosine or (rows.element_size() > 2 and rows.dtype != torch.float32)

    def rounding(self, rows: Tensor, points: Tensor) -> Tensor:
        """Return how far, squared and with a margin, rounding to its point moved each of these dense rows."""
        exact = self.transform(rows, points.device, torch.float64)
        return ROUNDING_MARGIN * (exact - points).square_().sum(1)

    def inverse_transform(self, points: Tensor, device: torch.device = CPU) -> Tensor:
        """Return `points` in the input's units, as float64."""
        rows = points.to(device).to(torch.float64, copy=True)
        return rows.mul_(send(self.scale, device)).add_(send(self.offset, device)) if self._shifts else rows

    def zero_rows(self, points: Tensor) -> Tensor | None:
        """Under cosine, mark the points that have no direction."""
        return ~has_direction(points) if self.cosine else None

    def settle_zero_rows(self, points: Tensor, squares: Tensor, labels: Tensor | None = None) -> None:
        """Put zero rows at right angles to every center, in their N or N x n `squares` and `labels`.

        All centers then tie, and so come in order of their numbers.
        """
        if (zero := self.zero_rows(points)) is None:
            return
        zero = zero.to(squares.device).view(-1, *[1] * (squares.ndim - 1))
        squares.masked_fill_(zero, RIGHT_ANGLE)
        if labels is not None:
            in_order = torch.arange(math.prod(labels.shape[1:]), dtype=labels.dtype, device=labels.device)
            labels.copy_(torch.where(zero, in_order, labels))

    def _transform_sparse(self, rows: SparseRows, device: torch.device, dtype: torch.dtype) -> Any:
        if self._shifts and self.offset.any():
            if len(rows) * rows.shape[1] > max(MOST_CENTERED_CELLS, 4 * rows.csr.nnz):
                raise UserError(
                    "This model was fitted on dense rows and centers them, which would fill in these sparse ones. "
                    "Pass them dense, or fit on sparse rows."
                )
            return self.transform(dense(rows), device, dtype)
        values = rows.csr.data * self.factor.numpy()[rows.csr.indices] if self._scales else rows.csr.data
        if self.cosine:  # as in `directions`
            values = values / rows.per_entry(rows.reduced(np.maximum, np.abs(values))).astype(np.float64)
            values /= rows.per_entry(np.sqrt(rows.reduced(np.add, np.square(values))))
        return (rows if values is rows.csr.data else rows.holding(values)).to(device, dtype)

    @cached_property
    def _shifts_in_float32(self) -> bool:
        return not self._scales and torch.equal(self.offset.float().double(), self.offset)

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._placed:
            self._placed[device] = send(self.offset, device), send(self.factor, device)
        return self._placed[device]


def has_direction(points: Tensor) -> Tensor:
    return points.any(1) if isinstance(points, SparseRows) or points.is_cuda else points.norm(dim=1) != 0  # the quicker


def directions(rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return unit vectors in `dtype` or a wider one, and zero for a zero row."""
    dtype = torch.promote_types(rows.dtype, dtype)
    if rows.is_cuda and rows.is_floating_point() and dtype == torch.float32:
        wide = torch.float32 if rows.dtype == torch.float16 else torch.float64  # which can hold the squares
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=wide)
        return torch.div(rows, lengths.clamp_(min=torch.finfo(wide).tiny), out=torch.empty_like(rows, dtype=dtype))
    if not (rows := rows.to(dtype)).is_cpu:  # the host would wait to learn which rows need care
        return careful_directions(rows)
    lengths = rows.norm(dim=-1, keepdim=True)
    found = rows / lengths
    if (extreme := ~((lengths > 1 / SAFE_SPREAD) & (lengths < SAFE_SPREAD))[..., 0]).any():
        found[extreme] = careful_directions(rows[extreme])
    return found

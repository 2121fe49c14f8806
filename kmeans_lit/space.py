"""The float32 coordinates in which the kernels work, and the way back to the input's units."""

import math

import torch
from torch import Tensor

from kmeans_lit.kernels.base import totals_device

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FAR = 4.0  # data whose mean is this many spreads from the origin is centered, at the price of a copy
SAFE_SPREADS = (2.0**-30, 2.0**30)  # outside these, squares come near the limits of float32


class Space:
    """Rows are centered and scaled in float64 and only then rounded, so that a large offset costs no digits."""

    def __init__(self, mean: Tensor, deviation: Tensor, standardized: bool = False, cosine: bool = False) -> None:
        self.mean, self.deviation, self.standardized, self.cosine = mean, deviation, standardized, cosine
        spread = float(deviation.norm())
        centered = standardized or (not cosine and float(mean.norm()) > FAR * spread)
        extreme = not (standardized or cosine) and spread > 0 and not SAFE_SPREADS[0] < spread < SAFE_SPREADS[1]
        # A distance between points, times `unit`, is the distance that users are told.
        self.unit = 2.0 ** round(math.log2(spread)) if extreme else 1.0
        self.offset = mean if centered else torch.zeros_like(mean)
        self.scale = deviation if standardized else torch.full_like(mean, self.unit)
        self._shifts, self._scales = centered or extreme, standardized or extreme
        self._placed: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def state(self) -> dict:
        return {name: getattr(self, name) for name in ("mean", "deviation", "standardized", "cosine")}

    def project(self, rows: Tensor, device: torch.device) -> Tensor:
        """Return `rows` as points for a kernel on `device`. `rows` is left as it is."""
        if self._shifts:
            offset, factor = self._on(totals_device(device))
            rows = rows.to(offset.device) - offset
            rows = rows.mul_(factor) if self._scales else rows
        if self.cosine:
            rows = _directions(rows if rows.dtype == torch.float64 else rows.float())
        return (rows if rows.dtype in KERNEL_DTYPES else rows.float()).to(device).contiguous()

    def restore(self, points: Tensor) -> Tensor:
        """Return `points` in the input's units, as float64 on the CPU."""
        return points.cpu().double() * self.scale + self.offset

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._placed:
            factor = torch.where(self.scale > 0, 1 / self.scale, 0)  # a constant column has no effect
            self._placed[device] = self.offset.to(device), factor.to(device)
        return self._placed[device]


def _directions(rows: Tensor) -> Tensor:
    """Return unit vectors, and zero for a zero row. Dividing by the largest entry first keeps the squares in range."""
    peaks = rows.abs().amax(1, keepdim=True)
    rows = rows / torch.where(peaks > 0, peaks, 1)
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp(min=1))

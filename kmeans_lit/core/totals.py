"""What follows from a kernel's totals."""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, WEIGHT


def means(totals: Tensor, fallback: Tensor, cosine: bool) -> Tensor:
    """Return the center that each row of `totals` asks for, or that of `fallback` where it has no rows."""
    sums = totals[..., :-EXTRAS]
    divisor = sums.norm(dim=-1, keepdim=True) if cosine else totals[..., WEIGHT, None]
    # Totals that have been forgotten down to denormals no longer hold a mean.
    known = (divisor > 1e-290).to(fallback.device)
    return torch.where(known, (sums / divisor).float().to(fallback.device), fallback)


def squared_shifts(before: Tensor, after: Tensor, like: Tensor) -> Tensor:
    """Return how far each center moved, squared, with the device and dtype of `like`."""
    return (after - before).square().sum(-1).to(like.device).double()

"""The guard of precision: could rounding to float32 change the inertia by a millionth? If so, a fit uses float64.

The *blur* is the part of the inertia that may come from that rounding.
"""

import torch
from torch import Tensor

from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.core.totals import residuals

TOLERATED_ROUNDING = 1e-6  # of the inertia
ROUNDING = 2.0**-24  # of a value in float32
OVERFLOW = 1e37  # with more inertia or weight in a batch, its sums in float32 may be infinite


def rounding_squares(points: Tensor) -> Tensor:
    """Return how far, squared, rounding to float32 may have moved each point."""
    return (points.norm(dim=1) * ROUNDING).square()


def blur_bound(found: Measurement) -> float:
    """Return about the most error that rounding can have added to a batch, from its totals alone."""
    return ROUNDING**2 * (found.magnitude + found.inertia)


def measured_blur(exact: Tensor, batch: PointBatch, found: Measurement) -> float:
    """Return a closer bound, from the batch's `exact` points. A value that is its center's own loses nothing.

    That spares float64 to a column with a huge code for "missing", whose rows get a cluster of their own.
    """
    gaps = residuals(exact, found.centers.double(), found.labels).abs_()
    blurs = torch.minimum(gaps, exact.abs() * ROUNDING, out=gaps).square_().sum(1)
    return float(batch.world.all_reduce(batch.errors(blurs).sum())[0])


def precision_lost(blur: Tensor | float, inertia: Tensor | float, rows: float = torch.inf) -> bool:
    """Rounding adds its square to a row's error, and a cross term of either sign, which evens out over `rows`."""
    cross_term = (blur * inertia / rows) ** 0.5 if rows < torch.inf else 0
    return bool(blur + cross_term > TOLERATED_ROUNDING * inertia)

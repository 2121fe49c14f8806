"""What a fit must know of its input before it starts."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Survey:
    """Of the fitted rows. A dataset measures all of them, and a stream its first batches."""

    count: int
    weight: float
    mean: Tensor  # D
    deviation: Tensor  # D
    seekable: bool = True  # in every process: one node may lack the space to cache a table
    standardize: bool = False
    columns: list[str] | None = None
    missing: str = "error"

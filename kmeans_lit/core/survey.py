"""What a fit must know of its input before it starts."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class DatasetStats:
    """Of the fitted rows. A dataset measures all of them, and a stream its first batches."""

    count: int
    weight: float  # infinite for a stream
    mean: Tensor  # D
    deviation: Tensor  # D
    shuffled: bool  # whether batches can be fair draws. Rows that some process can only read in order cannot.
    standardize: bool = False
    columns: list[str] | None = None
    missing: str = "error"
    nonzeros: float | None = None  # per row, if the rows are sparse

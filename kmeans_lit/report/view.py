"""The bounded part of a finished run that pictures and profiles are made from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RunView:
    """Rows and centers are float64, in the input's units."""

    columns: list[str] | None
    sample: np.ndarray  # M x D: at most 10,000 fitted rows, the same ones for every job of a sweep
    sample_labels: np.ndarray  # M
    centers: np.ndarray  # K x D
    representatives: np.ndarray  # K x D: the row nearest each center; NaN for an empty cluster
    mean: np.ndarray  # D, over the fitted rows
    deviation: np.ndarray  # D, likewise; 0 for a constant column
    standardized: bool  # distances were measured after (row - mean) / deviation
    cosine: bool  # and then between unit vectors

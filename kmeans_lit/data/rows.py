"""Which rows of a source take part in a fit, and with what values."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.data.batch import as_tensor
from kmeans_lit.data.plan import permute
from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import positions
from kmeans_lit.io.source import Source


class Block(NamedTuple):
    rows: Tensor
    weights: Tensor | None
    kept: np.ndarray | None  # which of the rows asked for are here, unless all are


@dataclass(frozen=True)
class Rows:
    source: Source
    missing: str = "error"
    held_out_count: int = 0
    split_seed: int = 0
    fill: Tensor | None = None  # D: what stands in for a missing value; without it they stay NaN
    complete: bool = False  # known to hold only finite numbers, so that there is no need to look

    def held_out(self, row_positions: np.ndarray) -> np.ndarray:
        if not self.held_out_count:
            return np.zeros(len(row_positions), bool)
        return permute(row_positions, self.source.features.shape[0], (self.split_seed, 1)) < self.held_out_count

    def read(self, starts: np.ndarray, stops: np.ndarray, fitted_only: bool = True) -> Block:
        """Return the rows in the given ranges, less the dropped ones and, if `fitted_only`, the held-out ones."""
        rows, kept = as_tensor(self.source.features.read(starts, stops)), None
        # One sum finds NaN and infinity far sooner than a mask does. An overflow only leads to the closer look.
        if not self.complete and rows.is_floating_point() and not rows.sum(dtype=torch.float32).isfinite():
            gaps = rows.isnan()
            self._refuse(~rows.isfinite() if self.missing == "error" else rows.isinf(), rows, starts, stops)
            if self.missing == "drop":
                kept = ~gaps.any(1).numpy()
            elif self.fill is not None:
                rows = torch.where(gaps, self.fill.to(rows.dtype), rows)
        weights = self._weights(starts, stops, kept)
        if fitted_only and self.held_out_count:
            fitted = ~self.held_out(positions(starts, stops))
            kept = fitted if kept is None else kept & fitted
        if kept is None:
            return Block(rows, weights, None)
        chosen = torch.from_numpy(np.flatnonzero(kept))
        return Block(rows.index_select(0, chosen), None if weights is None else weights[chosen], kept)

    def _refuse(self, bad: Tensor, rows: Tensor, starts: np.ndarray, stops: np.ndarray) -> None:
        if bad.any():
            row, column = divmod(int(bad.flatten().byte().argmax()), bad.shape[1])
            place = self.source.locate(int(positions(starts, stops)[row]), column)
            if rows[row, column].isinf():
                raise UserError(f"There is an infinity at {place}. Remove it or give it a finite value.")
            raise UserError(
                f"There is a missing value (NaN) at {place}. "
                "Set data.missing=drop to leave such rows out, or data.missing=mean to fill them in."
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

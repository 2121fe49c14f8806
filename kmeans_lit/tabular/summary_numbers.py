"""Measure how well a row's numbers agree with the sums or the means of other rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-3  # the rows may be rounded, and the total not
DECIMALS = np.arange(13)[:, None]


class Agreement(NamedTuple):
    share: float  # of the row's numbers that agree
    chance: float  # roughly, that as many would by accident


@dataclass(frozen=True)
class ColumnSums:
    """The sums, counts and ranges of some rows, by column. Missing values do not count."""

    sums: np.ndarray
    counts: np.ndarray
    nonzero: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: np.ndarray) -> "ColumnSums":
        columns = np.ascontiguousarray(rows.T)  # NumPy reduces narrow rows slowly
        filled = np.isfinite(columns)
        values = columns if filled.all() else np.where(filled, columns, 0)
        low, high = np.fmin.reduce(columns, 1, initial=np.inf), np.fmax.reduce(columns, 1, initial=-np.inf)
        return cls(values.sum(1), filled.sum(1), (values != 0).sum(1), low, high)

    @np.errstate(all="ignore")
    def __add__(self, other: "ColumnSums") -> "ColumnSums":
        added = self.sums + other.sums, self.counts + other.counts, self.nonzero + other.nonzero
        return ColumnSums(*added, np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(-self.low, self.high).clip(0)

    @np.errstate(all="ignore")
    def as_sums(self, row: np.ndarray, least_terms: int = 2) -> Agreement:
        """A row of totals may hold a mean where a sum makes no sense, but at least one sum of `least_terms` numbers."""
        judged = np.isfinite(row) & ((row != 0) | (self.sums != 0))
        if least_terms == 2 and self.counts.max() == 1:  # the subtotal of one row repeats it
            same = np.isclose(row, self.sums, rtol=1e-5, atol=1e-6)
            return Agreement(float(np.isfinite(row).any() and same[judged].all()), 1)
        summed, error = _near(row, self.sums, np.abs(row))
        telling = summed & (self.nonzero >= least_terms) & (row != 0)
        if not telling.any():
            return Agreement(float(least_terms == 2 and self.counts.any() and (row == self.sums).all()), 1)
        averaged, _ = _near(row, self.sums / self.counts, self._scale(row))
        # A sum that is hardly more than its largest term proves little, and one far beyond every term a lot.
        size = np.abs(row)
        beyond = np.minimum(size, np.abs(size - self.largest))
        chances = (error / beyond).clip(0, 1) * (self.largest / size).clip(0, 1) ** 2
        return Agreement((summed | averaged)[judged].mean(), chances[telling].prod())

    @np.errstate(all="ignore")
    def as_means(self, row: np.ndarray) -> Agreement:
        averaged, error = _near(row, self.sums / self.counts, self._scale(row))
        if not (telling := averaged & (self.high > self.low) & (row != 0)).any():
            return Agreement(0, 1)
        return Agreement(averaged[np.isfinite(row)].mean(), (error / self._scale(row))[telling].clip(0, 1).prod())

    @np.errstate(all="ignore")
    def running_sums(self, rows: np.ndarray) -> np.ndarray:
        """Return which of the rows that follow these equal, in half of their numbers, the sum of all before them."""
        records = np.abs(rows) > self.largest
        if not records.any():
            return np.empty(0, int)
        values = np.where(filled := np.isfinite(rows), rows, 0)
        before = self.sums + values.cumsum(0) - values
        equal = (records & (np.abs(values - before) <= TOLERANCE * np.abs(values))).sum(1)
        return np.flatnonzero((equal > 0) & (2 * equal >= filled.sum(1)))

    def _scale(self, row: np.ndarray) -> np.ndarray:
        """How widely an ordinary value might miss the mean. The range alone would let one outlier decide."""
        return np.minimum(self.high - self.low, np.abs(row).clip(1))


def _near(row: np.ndarray, wanted: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which numbers equal `wanted` up to rounding, and the width of the range that each had to hit."""
    whole = np.abs(row * 10.0**DECIMALS - np.round(row * 10.0**DECIMALS)) < 1e-6
    last_digit = np.where(whole, 10.0**-DECIMALS, 0).max(0)
    error = np.abs(row - wanted)
    near = np.isfinite(row) & (error <= np.maximum(0.501 * last_digit, TOLERANCE * scale))
    return near, np.maximum(last_digit, 2 * error)

"""Hartigan's method: move a row wherever that lowers the inertia, given that both centers follow it.

Lloyd's algorithm ignores that a row pulls its own center, so it stops at partitions that such moves still improve.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

LEAST_GAIN = 1e-14  # of the rows' sum of squares. Less may be rounding.
BORDER_ROWS, BORDER_SHARE = 256, 8  # so many rows, or one in so many, are watched between two looks at all
LEAST_LEFT = 1e-6  # of a cluster's weight, after a move. Less may be rounding too.
MOST_ROUNDS = 16  # of either loop, which bounds the work


@dataclass
class Partition:
    """Float64 rows in K clusters. The inertia is a constant less the clusters' `_worth`."""

    rows: np.ndarray  # N x D
    weights: np.ndarray  # N
    labels: np.ndarray  # N
    k: int
    cosine: bool
    settled: bool = False  # whether no move pays

    def __post_init__(self) -> None:
        self.norms = np.einsum("ij,ij->i", self.rows, self.rows)
        self.squares = self.norms @ self.weights
        self.sums, self.masses = self._totals(slice(None), np.arange(self.k)[:, None] == self.labels)

    @property
    def inertia(self) -> float:
        return float(self.squares + self.cosine * self.weights.sum()) - self._total_worth(self.sums, self.masses)

    def centers(self, fallback: np.ndarray) -> np.ndarray:
        divisors = (np.linalg.norm(self.sums, axis=1) if self.cosine else self.masses)[:, None]
        return np.divide(self.sums, divisors, out=fallback.astype(np.float64), where=divisors > 0)

    def polish(self, sweeps: int = MOST_ROUNDS) -> Self:
        """Move rows until no move pays. Between two `sweeps` of all rows, look at those that came closest to moving."""
        count = len(self.rows)
        watched = min(count, max(BORDER_ROWS, count // BORDER_SHARE))
        for _ in range(0 if self.settled else sweeps):
            gains = self._gains(slice(None))
            border = np.argpartition(gains.max(0), -watched)[-watched:]
            if not self._move(border, gains[:, border]):
                self.settled = True
                break
            for _ in range(MOST_ROUNDS):
                if not self._move(border, self._gains(border)):
                    break
        return self

    def _gains(self, some: np.ndarray | slice) -> np.ndarray:
        """Return what each of `some` rows would gain in each cluster, as K x rows."""
        weights, labels, places = self.weights[some], self.labels[some], np.arange(len(self.weights[some]))
        squares, own = np.square(self.sums).sum(1), weights**2 * self.norms[some]
        worth, crossed = self._worth(squares, self.masses), self.sums @ self.rows[some].T
        crossed *= 2 * weights
        left = self.masses[labels] - weights
        leaving = self._worth(squares[labels] - crossed[labels, places] + own, left) - worth[labels]
        leaving[left <= LEAST_LEFT * weights] = -np.inf  # a cluster keeps its last row
        crossed += squares[:, None]
        crossed += own
        gains = self._worth(crossed, self.masses[:, None] + weights)
        gains -= worth[:, None]
        gains += leaving
        gains[labels, places] = -np.inf
        return gains

    def _move(self, some: np.ndarray, gains: np.ndarray) -> bool:
        """Make all moves that pay alone, or the better half of them until they also pay together."""
        best, least = gains.max(0), LEAST_GAIN * self.squares
        paying = np.flatnonzero(best > least)
        paying, clusters = paying[np.argsort(-best[paying], kind="stable")], np.arange(self.k)[:, None]
        while len(paying):
            moved, targets = some[paying], gains[:, paying].argmax(0)
            sums, masses = self._totals(moved, 1.0 * (clusters == targets) - (clusters == self.labels[moved]))
            sums, masses = sums + self.sums, masses + self.masses
            gain = self._total_worth(sums, masses) - self._total_worth(self.sums, self.masses)
            if gain > least and (masses >= LEAST_LEFT * self.masses).all():
                self.sums, self.masses, self.labels[moved] = sums, masses, targets
                return True
            paying = paying[: len(paying) // 2]
        return False

    def _totals(self, some: np.ndarray | slice, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shares = shares * self.weights[some]
        return shares @ self.rows[some], shares.sum(1)

    def _total_worth(self, sums: np.ndarray, masses: np.ndarray) -> float:
        return float(self._worth(np.square(sums).sum(1), masses).sum())

    def _worth(self, squared_sums: np.ndarray, masses: np.ndarray) -> np.ndarray:
        if self.cosine:
            return 2 * np.sqrt(np.abs(squared_sums))
        return squared_sums / np.maximum(masses, 1e-300)

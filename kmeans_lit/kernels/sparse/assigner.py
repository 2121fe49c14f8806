"""The kernel for sparse rows, compiled by Numba. It runs on the CPU, wherever the centers are.

An entry scores all K centers at once, so a row costs its non-zeros times K. A `csr` is (values, columns, row starts).
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT, Assigner, Assignment, StepTotals
from kmeans_lit.kernels.cpu.jit import VALUE_WORK, compiled, inlined, spread
from kmeans_lit.kernels.cpu.tally import sort_by_label
from kmeans_lit.kernels.sparse import SparseRows

ROUNDING = 2.0**-51  # that each entry may add to a score, as a share of |row|^2 + |center|^2
CANCELLED = 1e-5  # a squared distance below this share of the same has lost five of its digits
TILE_COLUMNS = 64  # transposed at a time
exact = compiled(fastmath=False)  # reordering would undo the sums that keep their rounding errors


def arrays_of(rows: SparseRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return rows.csr.data, rows.csr.indices, rows.csr.indptr


def _weights(rows: SparseRows, weights: Tensor | None) -> np.ndarray:
    return np.ones(len(rows)) if weights is None else weights.cpu().contiguous().numpy()


class SparseAssigner(Assigner):
    """Takes centers and rows of either precision, and ranks in float64. It scores every center, despite any routes."""

    @classmethod
    def follows_routes(cls, k: int, width: int) -> bool:
        return False

    @cached_property
    def _centers(self) -> np.ndarray:
        return self.centers.cpu().numpy()

    @cached_property
    def _norms(self) -> np.ndarray:
        return _long_norms(self._centers)

    @cached_property
    def _table(self) -> np.ndarray:
        _transpose(self._centers, table := np.empty(self._centers.shape[::-1], self._centers.dtype))
        return table

    def assign(self, rows: Any, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        rows = rows if isinstance(rows, SparseRows) else SparseRows.of(rows)
        labels, squares, margins = self._nearest(rows)
        totals = self._totals(rows, weights, labels, squares, margins) if tally else self.empty_totals(False)
        return Assignment(self._sent(labels), self._sent(squares), totals)

    def step_totals(self, rows: Any, weights: Tensor | None, axes: Tensor) -> StepTotals:
        rows = rows if isinstance(rows, SparseRows) else SparseRows.of(rows)
        k, width = self.centers.shape
        labels, squares, margins = self._nearest(rows)
        pulls, spreads, extras = np.empty_like(self._centers), np.empty_like(self._centers), np.zeros((k, EXTRAS))
        spread(
            _pull_clusters, k, VALUE_WORK * (width + rows.csr.nnz // k),
            arrays_of(rows), _weights(rows, weights), squares, margins, *sort_by_label(labels, k),
            self._centers, axes.cpu().numpy(), pulls, spreads, extras,
        )  # fmt: skip
        sent = map(self._sent, (labels, squares, pulls, spreads))
        return StepTotals._make([*sent, torch.from_numpy(extras).to(self.centers.device)])

    def _sent(self, values: np.ndarray) -> Tensor:
        """Return a tensor on the centers' device, and of their dtype unless it holds labels."""
        typed = values if values.dtype == np.int32 else values.astype(self._centers.dtype, copy=False)
        return torch.from_numpy(typed).to(self.centers.device)

    def _nearest(self, rows: SparseRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows' labels, squared distances and margins."""
        found = np.empty(len(rows), np.int32), np.empty(len(rows)), np.empty(len(rows))
        spread(_label, *self._job(rows), self.prices.cpu().double().numpy(), *found)
        return found

    def squares_to(self, rows: SparseRows, labels: Tensor) -> Tensor:
        """Return each row's squared distance to the center of its label, as float64 on the CPU."""
        return torch.from_numpy(_measure(arrays_of(rows), self._centers, self._norms, labels.cpu().int().numpy()))

    def totals_of(self, rows: SparseRows, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the totals of rows whose labels are given. They have no UTILITY."""
        found = labels.cpu().int().numpy(), self.squares_to(rows, labels).numpy(), np.zeros(len(rows))
        return self._totals(rows, weights, *found)

    def all_squares(self, rows: SparseRows) -> np.ndarray:
        """Return N x K squared distances, in float64."""
        spread(_score, *self._job(rows), squares := np.empty((len(rows), len(self.centers))))
        return squares

    def _job(self, rows: SparseRows) -> tuple[Any, ...]:
        work = (len(self.centers) + VALUE_WORK) * (4 + 4 * rows.csr.nnz // max(1, len(rows)))
        return len(rows), work, arrays_of(rows), self._table, self._norms

    def _totals(
        self, rows: SparseRows, weights: Tensor | None, labels: np.ndarray, squares: np.ndarray, margins: np.ndarray
    ) -> Tensor:
        totals = np.zeros((len(self.centers), self.centers.shape[1] + EXTRAS))
        _tally(arrays_of(rows), _weights(rows, weights), labels, squares, margins, totals)
        return torch.from_numpy(totals).to(self.centers.device)


@inlined
def multiply(csr: Any, row: int, table: np.ndarray, products: np.ndarray) -> float:
    """Set the row's `products` with the K columns of `table`, and return its squared length."""
    values, columns, starts = csr
    at, stop, length = starts[row], starts[row + 1], 0.0
    for j in range(len(products)):
        products[j] = 0
    while at + 4 <= stop:  # four at once spare most loads and stores of the products
        a, b, c, d = table[columns[at]], table[columns[at + 1]], table[columns[at + 2]], table[columns[at + 3]]
        w, x = np.float64(values[at]), np.float64(values[at + 1])
        y, z = np.float64(values[at + 2]), np.float64(values[at + 3])
        for j in range(len(products)):
            products[j] += w * a[j] + x * b[j] + y * c[j] + z * d[j]
        length += w * w + x * x + y * y + z * z
        at += 4
    for rest in range(at, stop):
        a, w = table[columns[rest]], np.float64(values[rest])
        for j in range(len(products)):
            products[j] += w * a[j]
        length += w * w
    return length


@compiled()
def _label(
    csr: Any, table: np.ndarray, norms: np.ndarray, prices: np.ndarray,
    labels: np.ndarray, squares: np.ndarray, margins: np.ndarray, start: int, stop: int,
) -> None:  # fmt: skip
    products, lengths, price_range = np.empty(len(norms)), norms[:, 0] + prices, 3 * np.abs(prices).max()
    for row in range(start, stop):
        length = multiply(csr, row, table, products)
        label, best, second = 0, np.inf, np.inf
        for j in range(len(norms)):
            score = lengths[j] - 2 * products[j]
            if score < second:
                second = max(best, score)
                if score < best:
                    label, best = j, score
        least, margin = _square(csr, row, table[:, label], norms[label]), second - best
        # A center that rivals the best is no longer than the row and their distance together.
        slack = 8 * ROUNDING * (csr[2][row + 1] - csr[2][row] + 4) * (length + lengths[label] + price_range)
        if margin <= slack:
            least, second = least + prices[label], np.inf
            for j in range(len(norms)):
                if j != label:
                    square = length + lengths[j] - 2 * products[j]
                    if square <= length + best + 2 * slack:
                        square = _square(csr, row, table[:, j], norms[j]) + prices[j]
                    if square < least or (square == least and j < label):
                        label, least, square = j, square, least
                    second = min(second, square)
            least, margin = _square(csr, row, table[:, label], norms[label]), second - least
        labels[row], squares[row], margins[row] = label, least, margin if len(norms) > 1 else 0.0


@compiled()
def _score(csr: Any, table: np.ndarray, norms: np.ndarray, squares: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        length = multiply(csr, row, table, squares[row])
        for j in range(len(norms)):
            square = length + norms[j, 0] - 2 * squares[row, j]
            sure = square > CANCELLED * (length + norms[j, 0])
            squares[row, j] = square if sure else _square(csr, row, table[:, j], norms[j])


@compiled()
def _measure(csr: Any, centers: np.ndarray, norms: np.ndarray, labels: np.ndarray) -> np.ndarray:
    squares = np.empty(len(labels))
    for row, label in enumerate(labels):
        squares[row] = _square(csr, row, centers[label], norms[label])
    return squares


@compiled()
def _tally(csr: Any, weights: Any, labels: Any, squares: Any, margins: Any, totals: Any) -> None:
    values, columns, starts = csr
    for row, label in enumerate(labels):
        total, weight = totals[label], weights[row]
        for at in range(starts[row], starts[row + 1]):
            total[columns[at]] += weight * values[at]
        total[WEIGHT] += weight
        total[ERROR] += weight * squares[row]
        total[UTILITY] += weight * margins[row]


@compiled()
def _pull_clusters(
    csr: Any, weights: Any, squares: Any, margins: Any, order: Any, bounds: Any, centers: Any, axes: Any,
    pulls: Any, spreads: Any, extras: Any, start: int, stop: int,
) -> None:  # fmt: skip
    """Sum each cluster's entries in float64, and take its center off at the end."""
    values, columns, starts = csr
    sums, stretched = np.zeros(centers.shape[1]), np.zeros(centers.shape[1])
    for j in range(start, stop):
        center, axis, length, plane = centers[j], axes[j], 0.0, 0.0
        for d in range(len(center)):
            length += np.float64(axis[d]) ** 2
            plane += np.float64(axis[d]) * center[d]
        moved = stretches = 0.0
        for row in order[bounds[j] : bounds[j + 1]]:
            weight = weights[row]
            extras[j, WEIGHT] += weight
            extras[j, ERROR] += weight * squares[row]
            extras[j, UTILITY] += weight * margins[row]
            if squares[row] == 0:  # adds exactly nothing
                continue
            along = -plane
            for at in range(starts[row], starts[row + 1]):
                along += np.float64(values[at]) * axis[columns[at]]
            stretch = weight * along / np.sqrt(length) if length > 0 else 0.0
            for at in range(starts[row], starts[row + 1]):
                sums[columns[at]] += weight * values[at]
                stretched[columns[at]] += stretch * values[at]
            moved, stretches = moved + weight, stretches + stretch
        for d in range(len(center)):
            pulls[j, d], spreads[j, d] = sums[d] - moved * center[d], stretched[d] - stretches * center[d]
            sums[d] = stretched[d] = 0


@exact
def _square(csr: Any, row: int, center: np.ndarray, norm: np.ndarray) -> float:
    """Return a squared distance: by differences where the row has entries, plus the rest of the center's `norm`.

    Both sums of the center's squares have twice the digits of float64, so that little is lost when they cancel.
    """
    values, columns, starts = csr
    square, high, low = 0.0, 0.0, 0.0
    for at in range(starts[row], starts[row + 1]):
        part = np.float64(center[columns[at]])
        square += (values[at] - part) ** 2
        high, low = _add(high, low, part * part)
    return square + abs((norm[0] - high) + (norm[1] - low))


@exact
def _long_norms(centers: np.ndarray) -> np.ndarray:
    """Return each center's squared length, and what rounding took from that."""
    norms = np.empty((len(centers), 2))
    for j in range(len(centers)):
        high, low = 0.0, 0.0
        for part in centers[j]:
            high, low = _add(high, low, np.float64(part) * np.float64(part))
        norms[j, 0], norms[j, 1] = high, low
    return norms


@exact
def _add(high: float, low: float, term: float) -> tuple[float, float]:
    """Knuth's two-sum."""
    total = high + term
    taken = total - high
    return total, low + ((high - (total - taken)) + (term - taken))


@compiled()
def _transpose(centers: np.ndarray, table: np.ndarray) -> None:
    for first in range(0, len(table), TILE_COLUMNS):
        for j in range(len(centers)):
            for d in range(first, min(first + TILE_COLUMNS, len(table))):
                table[d, j] = centers[j, d]

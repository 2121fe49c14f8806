"""The kernel in Triton, for NVIDIA GPUs: find the nearest centers, measure the rows against them, total them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assignment, Routes
from kmeans_lit.kernels.torch import TiledAssigner, sort_into_runs, sum_between
from kmeans_lit.kernels.triton.search import REGISTERS, Search, column_block, row_block


class TritonAssigner(TiledAssigner):
    exact = True
    # The least K x (D + 128) at which routes are followed. Below it, tensor cores score every center in less time
    # than sorting the rows into groups takes. Estimated from the cards' data sheets.
    least_routed_work = 2**21

    @classmethod
    def follows_routes(cls, k: int, width: int) -> bool:
        return k * (width + 128) >= cls.least_routed_work

    def __init__(
        self, centers: Tensor, axes: Tensor | None = None, routes: Routes | None = None, prices: Tensor | None = None
    ) -> None:
        pays = self.follows_routes(*centers.shape)
        super().__init__(centers, None if axes is None else axes.contiguous(), routes if pays else None, prices)
        self._priced = prices is not None
        with torch.cuda.device_of(centers):  # Triton launches on the current device, wherever the tensors are
            self._search = Search(centers, self.routes, self.exact)

    def assign(
        self, rows: Tensor, weights: Tensor | None = None, tally: bool = True, out: Tensor | None = None
    ) -> Assignment:
        if self._priced:
            return super().assign(rows, weights, tally, out)
        (k, width), sides = self.centers.shape, self.sides(tally)
        with torch.cuda.device_of(rows):
            labels, margins = self._search.nearest(rows)
            distances, slots = _measure(rows, self.centers, labels, self.axes if tally else None)
            if tally:
                totals = _total(rows, weights, distances, margins, slots, k * sides)
            else:
                totals = rows.new_empty(0, dtype=torch.float64)
        totals = totals.view(k, sides, width + EXTRAS)
        return Assignment(labels, distances, totals if out is None else self.empty_totals(tally, out).copy_(totals))


class TritonTF32Assigner(TritonAssigner):
    """Ranks the centers at the precision of TF32: the screen without the check."""

    exact = False


class AlwaysRoutedAssigner(TritonAssigner):
    """Follows routes at any size, so that small cases can try them."""

    least_routed_work = 0


def _measure(rows: Tensor, centers: Tensor, labels: Tensor, axes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each row's squared distance to its center, and its slot among the totals."""
    count, width = rows.shape
    distances = centers.new_empty(count)
    slots = labels if axes is None else torch.empty_like(labels)
    block = row_block(16)
    _measure_rows[(triton.cdiv(count, block),)](
        rows, centers, axes, labels, distances, slots, count,
        WIDTH=width, ROWS=block, COLUMNS=column_block(width, 64), maxnreg=REGISTERS,
    )  # fmt: skip
    return distances, slots


def _total(
    rows: Tensor, weights: Tensor | None, distances: Tensor, margins: Tensor, slots: Tensor, count: int
) -> Tensor:
    width = rows.shape[1]
    runs = sort_into_runs(slots, count)
    pieces = rows.new_empty(len(runs.cuts) - 1, width + EXTRAS, dtype=torch.float64)
    columns = column_block(width + EXTRAS, row_block(64))
    _total_pieces[(len(pieces), triton.cdiv(width + EXTRAS, columns))](
        rows, None if weights is None else weights.contiguous(), distances, margins, runs.order, runs.cuts, pieces,
        WIDTH=width, TERMS=width + EXTRAS, ROWS=row_block(32), COLUMNS=columns, maxnreg=REGISTERS,
    )  # fmt: skip
    return sum_between(pieces, runs.first_pieces)


@triton.jit(do_not_specialize=["count"])
def _measure_rows(
    rows: tl.tensor, centers: tl.tensor, axes: tl.tensor, labels: tl.tensor,
    distances: tl.tensor, slots: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    label = tl.load(labels + row, row < count, 0)
    squares = tl.full([ROWS, COLUMNS], 0, tl.float32)
    along = squares
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        present = (row < count)[:, None] & (column < WIDTH)
        cell = label.to(tl.int64)[:, None] * WIDTH + column
        values = tl.load(rows + row[:, None] * WIDTH + column, present, 0).to(tl.float32)
        residuals = values - tl.load(centers + cell, present, 0)
        squares += residuals * residuals
        if axes is not None:
            along += residuals * tl.load(axes + cell, present, 0)
    tl.store(distances + row, tl.sum(squares, 1), row < count)
    if axes is not None:
        tl.store(slots + row, 2 * label + (tl.sum(along, 1) > 0).to(tl.int32), row < count)


@triton.jit
def _total_pieces(
    rows: tl.tensor, weights: tl.tensor, distances: tl.tensor, margins: tl.tensor,
    order: tl.tensor, cuts: tl.tensor, pieces: tl.tensor,
    WIDTH: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    piece = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, stop = tl.load(cuts + piece), tl.load(cuts + piece + 1)
    sums = tl.full([ROWS, COLUMNS], 0, tl.float64)
    while start < stop:
        place = start + tl.arange(0, ROWS)[:, None]
        present = place < stop
        row = tl.load(order + place, present, 0)
        terms = tl.load(rows + row * WIDTH + column, present & (column < WIDTH), 0).to(tl.float32)
        if (tl.program_id(1) + 1) * COLUMNS > WIDTH:
            terms = tl.where(column == WIDTH, present.to(tl.float32), terms)
            terms = tl.where(column == WIDTH + 1, tl.load(distances + row, present, 0), terms)
            terms = tl.where(column == WIDTH + 2, tl.load(margins + row, present, 0), terms)
        if weights is None:
            sums += terms.to(tl.float64)
        else:
            sums += terms.to(tl.float64) * tl.load(weights + row, present, 0)
        start += ROWS
    tl.store(pieces + piece * TERMS + column, tl.sum(sums, 0)[None, :], column < TERMS)

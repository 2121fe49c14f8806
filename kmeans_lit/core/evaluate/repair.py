"""However a fit ended, every cluster must have a row."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.devices import picked, send
from kmeans_lit.core.evaluate.labelling import Labelled, LabelRule, evaluate
from kmeans_lit.core.evaluate.nearest import squares_between
from kmeans_lit.core.farthest import COSINE_ROUNDING, without_copies
from kmeans_lit.core.model import Model
from kmeans_lit.kernels import kernel_for
from kmeans_lit.parallel.distributed import World

LEAST_WANTED = 32  # far rows that a census keeps before it knows how many clusters are empty
BLOCK_ROWS = 128  # that it looks at in one go
CLOSE_CALL = 1.01  # a squared distance within this factor of a row's own may, after rounding, be the lesser


def fill_empty_clusters(
    model: Model, batches: Iterable, world: World, rule: LabelRule | None = None, expected: int = 0
) -> None:
    """Read `batches`, more than once if need be, only until every cluster has shown a row.

    The center of an empty one goes onto a row that no center lies on. It keeps that row, so K rounds are enough.
    Knowing how many are `expected` to be empty saves a read.
    """
    wanted = max(LEAST_WANTED, expected)
    while True:
        census = _Census(model, world, wanted)
        evaluate(model, census.until_full(map(Batch.of, batches)), [census], rule)
        if not len(empty := (~census.occupied).nonzero()[:, 0]) or not census.batches:  # a loader may be used up
            return
        if len(empty) > wanted:
            wanted = len(empty)
            continue
        for found in world.all_gather((census.rows, census.squares)):
            census.keep(*found)
        if len(rows := census.rows[: len(empty)]):
            model.state.centers = model.state.centers.clone()
            model.state.centers[empty[: len(rows)]] = model.points(rows)
        else:
            model.state.tell_rows_apart(len(empty))


class KnownLabels:
    """A `LabelRule` that scores each batch against all the centers only once. The batches must be in input order.

    When some centers have moved since, it scores those, and labels again only the rows that they may win or lose.
    `store` maps where a batch starts to its labels and squares. It may be a dict, or keep them on disk.
    """

    def __init__(self, model: Model, store: Any, rule: LabelRule | None = None) -> None:
        self.model, self.store, self.centers = model, store, model.state.centers
        self.rule = rule or (lambda batch, points: model.nearest(points))

    def __call__(self, batch: Batch, points: Tensor) -> tuple[Tensor, Tensor]:
        assert batch.span is not None
        centers, place = self.model.state.centers, batch.span.start
        if centers.dtype != self.centers.dtype:
            self.store.clear()
            self.centers = centers
        if place not in self.store:
            found = self.rule(batch, points)
            if centers is self.centers:
                self.store[place] = found
            return found
        labels, squares = (send(part, points.device) for part in self.store[place])
        if centers is self.centers or not (moved := (centers != self.centers).any(1)).any():
            return labels, squares
        # Centers move onto rows, so float32 holds them if it holds those.
        dtype = torch.float32 if points.dtype == torch.float32 else centers.dtype
        to_movers = _squares_to_nearest(points.to(dtype).contiguous(), centers[moved].to(dtype))
        close = (to_movers <= CLOSE_CALL * squares) | ~to_movers.isfinite()
        doubtful = (close | moved[labels]).nonzero()[:, 0]
        if not len(doubtful):
            return labels, squares
        new_labels, new_squares = self.rule(batch.select(doubtful), points[doubtful])
        return labels.index_put((doubtful,), new_labels), squares.index_put((doubtful,), new_squares.to(squares))


def _squares_to_nearest(points: Tensor, centers: Tensor) -> Tensor:
    """Return each point's squared distance from the nearest of a few centers."""
    if isinstance(points, Tensor) and points.dtype == torch.float64:  # one product, where the kernel takes many
        return torch.cat([tile.amin(1) for _, tile in squares_between(points, centers)])
    return kernel_for("auto", points, len(centers))(centers).assign(points, tally=False).distances


class _Census:
    """An observer that notes which clusters have rows, and keeps up to `wanted` of the farthest rows, all different."""

    def __init__(self, model: Model, world: World, wanted: int) -> None:
        self.world, self.wanted, self.cosine = world, wanted, model.scaler.cosine
        self.batches = 0
        self.occupied = torch.zeros(model.k, dtype=torch.bool)
        self.rows = torch.empty(0, len(model.scaler.mean), dtype=torch.float64)
        self.squares = torch.empty(0, dtype=torch.float64)

    def until_full(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            if self.occupied.all():
                return

    def update(self, labelled: Labelled) -> None:
        members, self.batches = labelled.members, self.batches + 1
        labels = picked(labelled.labels, members).long()
        (found,) = self.world.all_reduce(labels.new_zeros(len(self.occupied)).index_fill_(0, labels, 1))
        self.occupied |= found.cpu() > 0
        if self.occupied.all():
            return
        squares = picked(labelled.squares, members)
        rounding = COSINE_ROUNDING[labelled.points.dtype] if self.cosine else 0
        far = (squares > max(rounding, self._least())).nonzero()[:, 0]
        squares, order = squares[far].sort(descending=True, stable=True)
        places = torch.arange(len(labelled.squares))[members][far[order].cpu()]
        squares, size = squares.cpu(), max(self.wanted, BLOCK_ROWS)
        for start in range(0, len(places), size):  # more than once only if many are copies
            if squares[start] <= self._least():
                break
            self.keep(picked(labelled.batch.rows, places[start : start + size]).cpu(), squares[start : start + size])

    def keep(self, rows: Tensor, squares: Tensor) -> None:
        rows, squares = torch.cat([self.rows, rows.double()]), torch.cat([self.squares, squares.double()])
        order = squares.argsort(descending=True, stable=True)
        order = order[without_copies(rows[order])[: self.wanted]]
        self.rows, self.squares = rows[order], squares[order]

    def _least(self) -> float:
        """The squared distance that a further row must exceed to be kept."""
        return float(self.squares[-1]) if len(self.squares) == self.wanted else 0.0

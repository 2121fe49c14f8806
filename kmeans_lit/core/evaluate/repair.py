"""However a fit ended, every cluster must have a row and the inertia must be true."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.evaluate.labelling import Labelled, LabelRule, Representatives, evaluate
from kmeans_lit.core.farthest import COSINE_ROUNDING, too_few_distinct, without_copies
from kmeans_lit.core.model import Model
from kmeans_lit.core.transfers import picked
from kmeans_lit.parallel.distributed import World

if TYPE_CHECKING:  # torchmetrics takes seconds to import, and a fit needs no scores
    from kmeans_lit.core.evaluate.metrics import Inertia


def repair(model: Model, inertia: "Inertia", nearest: Representatives, batches: Iterable, world: World) -> bool:
    """Mend what an evaluation of the fitted rows has shown to be wrong. If anything was, it must be made again."""
    blurred, has_empty = inertia.is_blurred(), model.state.prices is None and bool((nearest.compute() < 0).any())
    if blurred:
        model.state.use_float64()
    if has_empty:
        fill_empty_clusters(model, batches, world)
    return blurred or has_empty


def fill_empty_clusters(model: Model, batches: Iterable, world: World, rule: LabelRule | None = None) -> None:
    """Read `batches`, more than once if need be, only until every cluster has shown a row.

    The center of an empty one goes onto a row that no center lies on. It keeps that row, so K rounds are enough.
    """
    wanted = 0
    while True:
        census = _Census(model, world, wanted)
        evaluate(model, census.until_full(map(Batch.of, batches)), [census], rule)
        if not len(empty := (~census.occupied).nonzero()[:, 0]) or not census.batches:  # a loader may be used up
            return
        if wanted:
            for found in world.all_gather((census.rows, census.squares)):
                census.keep(*found)
            if not len(census.rows) and model.state.centers.dtype == torch.float64:
                raise too_few_distinct(model.k, model.k - len(empty), model.scaler.cosine)
            if len(census.rows):
                model.state.centers, model.state.trial = model.state.centers.clone(), None
                model.state.centers[empty[: len(census.rows)]] = model.points(census.rows[: len(empty)])
            else:  # rows may differ by less than float32 shows
                model.state.use_float64()
        wanted = len(empty)


class _Census:
    """An observer that notes which clusters have rows, and keeps up to `wanted` of the farthest rows, all different."""

    def __init__(self, model: Model, world: World, wanted: int) -> None:
        self.world, self.wanted = world, wanted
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
        if self.wanted:
            squares = labelled.squares.cpu()[members]
            rounding = COSINE_ROUNDING[squares.dtype] if labelled.cosine else 0
            self.keep(picked(labelled.batch.rows, members).cpu(), squares * (squares > rounding))

    def keep(self, rows: Tensor, squares: Tensor) -> None:
        rows, squares = (
            torch.cat([self.rows, rows[squares > 0].double()]),
            torch.cat([self.squares, squares[squares > 0].double()]),
        )
        order = squares.argsort(descending=True, stable=True)
        order = order[without_copies(rows[order])[: self.wanted]]
        self.rows, self.squares = rows[order], squares[order]

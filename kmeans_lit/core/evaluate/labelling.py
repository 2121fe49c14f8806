"""The one loop that labels rows for results. Scores and result files are its observers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.devices import picked, send
from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.parallel.distributed import World

LabelRule = Callable[[Batch, Tensor], tuple[Tensor, Tensor]]  # labels and squared distances for a batch's points


@dataclass
class Labelled:
    """A batch with its exact labels."""

    batch: Batch
    points: Tensor  # N x D: the rows as the kernel saw them
    labels: Tensor  # N, or N x M codes
    squares: Tensor  # likewise: squared distances between points
    scaler: Scaler | None = None  # that made the points

    @property
    def rounded(self) -> bool:
        """Whether the points may have lost digits of the rows."""
        return self.scaler is not None and self.points.dtype != torch.float64 and self.scaler.rounds(self.batch.rows)

    @cached_property
    def fitted(self) -> Tensor | slice:
        return self.batch.fitted()

    @cached_property
    def members(self) -> Tensor | slice:
        """Picks the fitted rows that can stand for their cluster, as a zero row under cosine cannot."""
        if self.scaler is None or (zero := self.scaler.zero_rows(self.points)) is None:
            return self.fitted
        directed = ~zero.cpu()
        return directed if isinstance(self.fitted, slice) else directed & self.fitted

    @cached_property
    def weights(self) -> Tensor:
        if self.batch.weights is None:
            return torch.ones(len(self.points), dtype=torch.float64, device=self.points.device)
        return self.batch.weights.to(self.points.device)


class Observer(Protocol):
    def update(self, labelled: Labelled, /) -> None:
        """Take this process's share of a batch. All processes call at the same time."""


def labelling(
    model: Model, batches: Iterable[Batch], rule: LabelRule | None = None, rows_are_points: bool = False
) -> Iterator[Labelled]:
    """Without a `rule`, rows go to their nearest centers. Rows that serve as points are spared a copy."""
    for batch in batches:
        rows = batch.to(model.device).rows
        points = rows if rows_are_points else model.points(rows)
        found = model.nearest(points) if rule is None else rule(batch, points)
        yield Labelled(batch, points, *found, model.scaler)


@without_autocast()
def evaluate(
    model: Model, batches: Iterable[Batch], observers: Sequence[Observer], rule: LabelRule | None = None
) -> None:
    for labelled in labelling(model, batches, rule):
        for observer in observers:
            observer.update(labelled)


class Representatives:
    """The position of the fitted row nearest each center, the first of several that tie; -1 for an empty cluster."""

    NONE = torch.iinfo(torch.int64).max

    def __init__(self, world: World, centers: Tensor) -> None:
        self.world = world
        self.squares = torch.full_like(centers[:, 0], torch.inf, dtype=torch.float64)
        self.positions = torch.full_like(self.squares, self.NONE, dtype=torch.int64)

    def update(self, labelled: Labelled) -> None:
        members = labelled.members
        labels, squares = picked(labelled.labels, members).long(), picked(labelled.squares, members).double()
        positions = send(labelled.batch.positions()[members], labels.device)
        nearest = self.squares.scatter_reduce(0, labels, squares, "amin")
        winners = positions.masked_fill(squares != nearest.index_select(0, labels), self.NONE)
        outdone = self.positions.masked_fill(nearest < self.squares, self.NONE)
        self.squares, self.positions = nearest, outdone.scatter_reduce(0, labels, winners, "amin")

    def compute(self) -> Tensor:
        (least,) = self.world.all_reduce(self.squares, op="MIN")
        (first,) = self.world.all_reduce(self.positions.masked_fill(self.squares > least, self.NONE), op="MIN")
        return first.masked_fill(first == self.NONE, -1).cpu()

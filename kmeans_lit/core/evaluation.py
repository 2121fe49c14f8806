"""The one loop that labels rows for results. Scores and result files are its sinks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.model import Model


@dataclass
class Labelled:
    """A batch with its exact labels."""

    batch: Batch
    points: Tensor  # N x D: the rows as the kernel saw them
    labels: Tensor  # N
    squares: Tensor  # N: squared distances between points

    @cached_property
    def fitted(self) -> Tensor | slice:
        """Picks the rows that scores cover."""
        return slice(None) if self.batch.held_out is None else ~self.batch.held_out


class Sink(Protocol):
    def update(self, labelled: Labelled, /) -> None:
        """Take this process's share of a batch. All processes call at the same time."""


@without_autocast()
def evaluate(model: Model, batches: Iterable[Batch], sinks: Sequence[Sink]) -> None:
    for batch in batches:
        points = model.points(batch.to(model.device).rows)
        labelled = Labelled(batch, points, *model.nearest(points))
        for sink in sinks:
            sink.update(labelled)

"""The one loop that labels rows for results. Scores and result files are its sinks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.model import Model
from kmeans_lit.kernels.base import totals_device

LabelRule = Callable[[Batch, Tensor], tuple[Tensor, Tensor]]  # labels and squared distances for a batch's points


@dataclass
class Labelled:
    """A batch with its exact labels."""

    batch: Batch
    points: Tensor  # N x D: the rows as the kernel saw them
    labels: Tensor  # N, or N x M codes
    squares: Tensor  # likewise: squared distances between points
    cosine: bool = False
    rounded: bool = False  # whether the points lost digits of the rows

    @cached_property
    def fitted(self) -> Tensor | slice:
        return self.batch.fitted()

    @cached_property
    def members(self) -> Tensor | slice:
        """Picks the fitted rows that can stand for their cluster, as a zero row under cosine cannot."""
        if not self.cosine:
            return self.fitted
        directed = self.points.any(1).cpu()
        return directed if isinstance(self.fitted, slice) else directed & self.fitted

    @cached_property
    def weights(self) -> Tensor:
        weights, device = self.batch.weights, totals_device(self.points.device)
        return (
            torch.ones(len(self.points), dtype=torch.float64, device=device) if weights is None else weights.to(device)
        )


class Sink(Protocol):
    def update(self, labelled: Labelled, /) -> None:
        """Take this process's share of a batch. All processes call at the same time."""


def labelling(model: Model, batches: Iterable[Batch], rule: LabelRule | None = None) -> Iterator[Labelled]:
    """Without a `rule`, rows go to their nearest centers."""
    for batch in batches:
        points = model.points(batch.to(model.device).rows)
        rounded = points.dtype != torch.float64 and model.scaler.rounds(batch.rows)
        found = model.nearest(points) if rule is None else rule(batch, points)
        yield Labelled(batch, points, *found, model.scaler.cosine, rounded)


@without_autocast()
def evaluate(model: Model, batches: Iterable[Batch], sinks: Sequence[Sink], rule: LabelRule | None = None) -> None:
    for labelled in labelling(model, batches, rule):
        for sink in sinks:
            sink.update(labelled)

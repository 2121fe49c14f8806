"""The row that stands for each cluster. Unlike the scores it needs no torchmetrics, so a fit can afford it."""

import torch
from torch import Tensor

from kmeans_lit.core.evaluate.labelling import Labelled
from kmeans_lit.core.transfers import picked, send
from kmeans_lit.parallel.distributed import World


class Representatives:
    """The position of the fitted row nearest each center, the first of several that tie; -1 for an empty cluster."""

    NONE = torch.iinfo(torch.int64).max

    def __init__(self, world: World, centers: Tensor) -> None:
        self.world = world
        self.squares = torch.full_like(centers[:, 0], torch.inf)
        self.positions = torch.full_like(self.squares, self.NONE, dtype=torch.int64)

    def update(self, labelled: Labelled) -> None:
        labels, squares = picked(labelled.labels, labelled.members).long(), picked(labelled.squares, labelled.members)
        positions = send(labelled.batch.positions()[labelled.members], labels.device)
        nearest = self.squares.scatter_reduce(0, labels, squares, "amin")
        winners = (squares == nearest.index_select(0, labels)).nonzero()[:, 0]
        outdone = self.positions.masked_fill(nearest < self.squares, self.NONE)
        self.squares, self.positions = nearest, outdone.scatter_reduce(0, labels[winners], positions[winners], "amin")

    def compute(self) -> Tensor:
        (least,) = self.world.all_reduce(self.squares, op="MIN")
        (first,) = self.world.all_reduce(self.positions.masked_fill(self.squares > least, self.NONE), op="MIN")
        return first.masked_fill(first == self.NONE, -1).cpu()

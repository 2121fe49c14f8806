"""The score of codebooks. It is apart from the model, since torchmetrics takes seconds to import."""

import torch
from torch import Tensor

from kmeans_lit.core.devices import picked
from kmeans_lit.core.evaluate.labelling import Labelled
from kmeans_lit.core.evaluate.metrics import Summed, count_labels
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.codebooks import Codebooks


class BookErrors(Summed):
    """The weighted squared error of the reconstructions. Also knows each book's, and the rows of each entry."""

    errors: Tensor
    sizes: Tensor

    def __init__(self, world: World, model: Codebooks) -> None:
        super().__init__(world, model.state.centers[:1], errors=(len(model.books),), sizes=(len(model.books), model.k))
        self.error = model.error

    def update(self, labelled: Labelled) -> None:
        (count, k), weights = self.sizes.shape, picked(labelled.weights, labelled.fitted)
        self.errors += weights @ labelled.squares[labelled.fitted].to(weights)
        codes = picked(labelled.labels, labelled.fitted).to(weights.device)
        entries = codes + k * torch.arange(count, device=weights.device)
        self.sizes += count_labels(entries.flatten(), count * k).view(count, k)

    def compute(self) -> Tensor:
        return self.error(self.errors)

    def by_book(self) -> tuple[list[float], list[list[int]]]:
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self.errors.tolist(), self.sizes.long().tolist()

"""A user's DataLoader over rows in memory would spend longer fetching them one by one than k-means does on them."""

from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset, default_collate


class Gathering(DataLoader):
    """Yields what a DataLoader would, with one indexing for each batch."""

    def __iter__(self) -> Any:
        dataset: Any = SimpleNamespace(__getitems__=partial(_gather, self.dataset))
        options: Any = {name: getattr(self, name) for name in ("batch_sampler", "generator", "pin_memory")}
        return iter(DataLoader(dataset, collate_fn=lambda batch: batch, **options))


def gathering(loader: Any) -> Any:
    """Return a `Gathering` in place of a plain DataLoader over dense tensors or an array."""
    plain = type(loader) is DataLoader and loader.collate_fn is default_collate and loader.batch_sampler is not None
    if plain and _in_memory(loader.dataset):
        loader = copy(loader)
        loader.__class__ = Gathering
    return loader


def _in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _in_memory(dataset.dataset)
    if type(dataset) is TensorDataset:
        return all(map(_in_memory, dataset.tensors))
    if type(dataset) is StackDataset:
        parts: Any = dataset.datasets
        return all(map(_in_memory, parts.values() if isinstance(parts, dict) else parts))
    if type(dataset) in (np.ndarray, np.memmap):
        return dataset.dtype.kind in "fiu"
    return type(dataset) is torch.Tensor and dataset.layout == torch.strided


def _gather(dataset: Any, places: Any) -> Any:
    if isinstance(dataset, Subset):
        return _gather(dataset.dataset, [dataset.indices[place] for place in places])
    if isinstance(dataset, TensorDataset | StackDataset):
        parts = dataset.tensors if isinstance(dataset, TensorDataset) else dataset.datasets
        if isinstance(parts, dict):
            return {name: _gather(part, places) for name, part in parts.items()}
        return [_gather(part, places) for part in parts]
    places = np.array(places, np.int64) % len(dataset)
    if isinstance(dataset, np.ndarray):
        return torch.from_numpy(dataset[places])
    return dataset.index_select(0, torch.from_numpy(places).to(dataset.device))

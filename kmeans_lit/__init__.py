"""K-means as a PyTorch Lightning module."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kmeans_lit.estimator import KMeans, MiniBatchKMeans, Quantizer
    from kmeans_lit.estimator.batched import kmeans
    from kmeans_lit.layer import VectorQuantizer
    from kmeans_lit.lightning.datamodule import KMeansDataModule
    from kmeans_lit.lightning.module import KMeansModule

__all__ = ["KMeans", "KMeansDataModule", "KMeansModule", "MiniBatchKMeans", "Quantizer", "VectorQuantizer", "kmeans"]

_HOMES = {
    "KMeans": "estimator",
    "MiniBatchKMeans": "estimator",
    "Quantizer": "estimator",
    "kmeans": "estimator.batched",
    "KMeansDataModule": "lightning.datamodule",
    "KMeansModule": "lightning.module",
    "VectorQuantizer": "layer",
}


def __getattr__(name: str) -> Any:
    # Lightning takes seconds to import, which `--help` and a misspelt option should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

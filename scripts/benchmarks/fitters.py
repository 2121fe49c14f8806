"""Each library's default fit, labels included. A fitter imports its library and returns `fit(rows, k, seed)`."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

Fit = Callable[[np.ndarray, int, int], np.ndarray]


def warn_of_slow_blas() -> None:
    """The old OpenBLAS in faiss's wheel does not know recent CPUs, and then runs four times slower than it could."""
    if any(library.get("architecture") == "Prescott" for library in threadpool_info()):
        print("This is unfair to faiss: set OPENBLAS_CORETYPE to SkylakeX (AVX-512) or Haswell (AVX2).", flush=True)


def ours(**options: Any) -> Fit:
    from kmeans_lit import KMeans

    return lambda rows, k, seed: KMeans(k, random_state=seed, **options).fit(rows).cluster_centers_


def ours_streamed() -> Fit:
    """From a file, with no batch kept in memory and a sample of at most a quarter of the rows."""
    from kmeans_lit import KMeansDataModule, KMeansModule
    from kmeans_lit.core.init.start import default_sample_size
    from kmeans_lit.data import loader
    from kmeans_lit.io import matrix
    from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning

    loader.KEPT_BYTES = matrix.SMALL_BYTES = 0

    @quiet_lightning()
    def fit(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "rows.npy"), rows)
            module = KMeansModule(k, seed=seed, sample_size=min(len(rows) // 4, default_sample_size(k, rows.shape[1])))
            trainer, data = make_trainer({"max_epochs": -1, "enable_progress_bar": False}, []), KMeansDataModule(folder)
            module.fills_empty_clusters = False  # as the command, which labels the rows next
            trainer.fit(module, data)
            trainer.predict(module, data)
        return module.centers.numpy()

    return fit


def scikit_learn(name: str) -> Fit:
    import sklearn.cluster

    return lambda rows, k, seed: getattr(sklearn.cluster, name)(k, random_state=seed).fit(rows).cluster_centers_


def faiss(name: str = "Kmeans") -> Fit:
    import faiss

    warn_of_slow_blas()

    def fit(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        model = getattr(faiss, name)(rows.shape[1], k, seed=seed)
        model.train(rows)
        model.assign(rows)
        return model.centroids

    return fit


def e_means(epochs: int) -> Fit:
    from faiss.contrib.e_means import NumpyEmeans

    warn_of_slow_blas()

    def fit(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        model = NumpyEmeans(rows.shape[1], k, nepochs=epochs, seed=seed)
        centers = model.train(rows)[0]
        model.assign(rows)  # the labels of `train` are not all the nearest centers
        return centers

    return fit


def superkmeans(**options: Any) -> Fit:
    from superkmeans import SuperKMeans

    def fit(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        model = SuperKMeans(k, rows.shape[1], seed=seed, **options)
        centers = model.train(rows)
        model.assign_training_points(rows, centers)  # its quickest labels
        return centers

    return fit


def rabitq() -> Fit:
    from rabitqlib import QGKMeans

    def fit(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        model = QGKMeans(rows.shape[1], k, seed=seed, final_assignment="exact")
        model.train(rows)
        return model.centroids

    return fit


def bkmeans() -> Fit:
    from bkmeans import BKMeans

    return lambda rows, k, seed: BKMeans(n_clusters=k, random_state=seed).fit(rows).cluster_centers_


def torchgmm() -> Fit:
    import torch
    from torchgmm.clustering import KMeans

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    def fit(rows: np.ndarray, k: int, seed: int) -> np.ndarray:
        torch.manual_seed(seed)
        model = KMeans(k, trainer_params={"accelerator": "cpu", "enable_progress_bar": False}).fit(rows)
        model.predict(rows)
        return model.model_.centroids.numpy()

    return fit


FITTERS: dict[str, Callable[[], Fit]] = {
    "kmeans_lit": ours,
    "kmeans_lit, streamed": ours_streamed,
    "kmeans_lit, 5 epochs": partial(ours, max_iter=5),
    "kmeans_lit, 4 epochs": partial(ours, max_iter=4),
    "kmeans_lit, 3 epochs": partial(ours, max_iter=3),
    "kmeans_lit, 2 epochs": partial(ours, max_iter=2),
    "kmeans_lit, 1 epoch": partial(ours, max_iter=1),
    "e-means, 25 epochs": partial(e_means, 25),
    "e-means": partial(e_means, 5),
    "e-means, 2 epochs": partial(e_means, 2),
    "e-means, 1 epoch": partial(e_means, 1),
    "scikit-learn KMeans": partial(scikit_learn, "KMeans"),
    "MiniBatchKMeans": partial(scikit_learn, "MiniBatchKMeans"),
    "faiss": faiss,
    "faiss.SuperKmeans": partial(faiss, "SuperKmeans"),
    "superkmeans": superkmeans,
    "superkmeans, 8 bits": partial(superkmeans, quantizer="sq8"),
    "QGKMeans": rabitq,
    "bkmeans": bkmeans,
    "torchgmm": torchgmm,
}

"""The scikit-learn face: arrays in and out, over the same module and Trainer."""

import signal
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
from torch import Tensor
from torch.utils.data import DataLoader

from kmeans_lit.data.batch import Batch, as_tensor
from kmeans_lit.data.datamodule import KMeansDataModule
from kmeans_lit.data.plan import Plan
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.source import Source
from kmeans_lit.metrics import Inertia, Representatives
from kmeans_lit.module import KMeansModule
from kmeans_lit.training.trainer import QuietWhenSpawned, make_trainer, quiet_lightning


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """K-means on rows in memory. It prints nothing and leaves no files.

    Args:
        n_clusters: K.
        init: "k-means++", "random", or K x D starting centers.
        algorithm: "minibatch", or "lloyd" for the textbook algorithm.
        max_iter: The most passes over the rows.
        tol, distance, kernel, sample_size: As the `model.*` options in docs/options.md.
        batch_size: Rows per step; chosen from K and the row width by default.
        accelerator, devices: Lightning's.
        random_state: A seed, a NumPy RandomState, or None for NumPy's global one.

    Attributes:
        cluster_centers_, labels_, inertia_, n_iter_: As in scikit-learn.
        representatives_: For each cluster, the position of the row nearest its center.
        module_: The fitted `KMeansModule`.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        algorithm: str = "minibatch",
        max_iter: int = 300,
        tol: float | None = None,
        distance: str = "euclidean",
        kernel: str = "auto",
        sample_size: int | None = None,
        batch_size: int | None = None,
        accelerator: str = "cpu",
        devices: Any = 1,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.init, self.algorithm, self.max_iter, self.tol = n_clusters, init, algorithm, max_iter, tol
        self.distance, self.kernel, self.sample_size, self.batch_size = distance, kernel, sample_size, batch_size
        self.accelerator, self.devices, self.random_state = accelerator, devices, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        # The data module's survey looks for NaN, and says where it is.
        rows, weights = self._validate(X, sample_weight, reset=True, ensure_all_finite=False)
        require_whole("max_iter", self.max_iter, 1)
        module = self._new_module(rows)
        source = Source(ArrayMatrix(rows), weights=None if weights is None else ArrayMatrix(weights[:, None]))
        self._train(module, KMeansDataModule(source, batch_size=self.batch_size), self.max_iter, self.devices)
        self.n_iter_ = module.model.fit.passes
        return self._describe(module, rows, weights)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one mini-batch step on these rows, which are part of a stream with no end."""
        first = not hasattr(self, "module_")
        if self.algorithm == "lloyd":
            raise UserError("partial_fit needs algorithm='minibatch': Lloyd's algorithm updates once per whole pass.")
        rows, weights = self._validate(X, sample_weight, reset=first)
        module = self._new_module(rows) if first else self.module_
        batch = Batch(as_tensor(rows), None if weights is None else as_tensor(weights), last=False)
        self._train(module, DataLoader([batch], batch_size=None, generator=torch.Generator()), 1, 1)  # type: ignore[arg-type]
        if isinstance(self.init, str):  # seeds from a first batch with few distinct rows lie on top of each other
            module.model.fit.revive()
        self.n_iter_ = 1 if first else self.n_iter_ + 1
        return self._describe(module, rows, weights)

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._label(*self._validate(X, None, reset=False))[0]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the inertia of these rows, negated so that higher is better."""
        check_is_fitted(self)
        return -self._label(*self._validate(X, sample_weight, reset=False))[1]

    def transform(self, X: Any) -> np.ndarray:
        """Return N x K distances to the centers: Euclidean, or 1 - cos."""
        check_is_fitted(self)
        rows, model = self._validate(X, None, reset=False)[0], self.module_.model
        if model.space.cosine:
            distances = (
                1 - model.space.project(as_tensor(rows), torch.device("cpu")).double() @ model.centers.T
            ).clamp(0, 2)
        else:
            distances = torch.cdist(
                as_tensor(rows).double(), model.centers, compute_mode="donot_use_mm_for_euclid_dist"
            )
        return distances.numpy().astype(_float_type(rows), copy=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate(self, X: Any, sample_weight: Any, **options: Any) -> tuple[np.ndarray, np.ndarray | None]:
        if isinstance(X, Tensor):
            if X.layout != torch.strided:
                raise TypeError("Sparse data was passed, but dense data is required. Use `.to_dense()`.")
            X = X.detach().cpu()
            X = (X.float() if X.dtype == torch.bfloat16 else X).numpy()
        rows = validate_data(self, X, **options)
        if sample_weight is None:
            return rows, None
        return rows, _check_sample_weight(sample_weight, rows, dtype=np.float64, ensure_non_negative=True)

    def _new_module(self, rows: np.ndarray) -> KMeansModule:
        require_whole("n_clusters", self.n_clusters, 1)
        if len(rows) < self.n_clusters and isinstance(self.init, str):
            raise UserError(f"n_clusters={self.n_clusters} is more than the rows: n_samples={len(rows)}.")
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        return KMeansModule(
            self.n_clusters,
            self.algorithm,
            self.init,
            self.distance,
            self.tol,
            self.kernel,
            int(seed),
            self.sample_size,
        )

    @quiet_lightning()
    def _train(self, module: KMeansModule, data: Any, epochs: int, devices: Any) -> None:
        options = {"accelerator": self.accelerator, "devices": devices, "max_epochs": int(epochs)}
        # Spawned, so that the user's script is not run again; and alone, even inside a SLURM or torchrun job.
        options |= {"strategy": "auto" if devices == 1 else "ddp_spawn", "enable_progress_bar": False}
        trainer = make_trainer(options, [QuietWhenSpawned()], plugins=[LightningEnvironment()])
        try:
            trainer.fit(module, data)
        except SystemExit as stop:  # Lightning's answer to Ctrl-C, and to SIGTERM, for which it reports success
            raise (SystemExit(128 + signal.SIGTERM) if trainer.received_sigterm else KeyboardInterrupt) from stop
        finally:
            module.trainer = None  # type: ignore[assignment]  # which holds on to the rows
        self._device = trainer.strategy.root_device

    def _describe(self, module: KMeansModule, rows: np.ndarray, weights: np.ndarray | None) -> Self:
        self.module_, self._n_features_out = module.to(self._device), self.n_clusters
        self.labels_, self.inertia_, self.representatives_ = self._label(rows, weights)
        self.cluster_centers_: np.ndarray = module.cpu().centers.numpy().astype(_float_type(rows))
        return self

    def _label(self, rows: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, float, np.ndarray]:
        model, step = self.module_.model, Plan.in_order(*rows.shape).batch_size
        labels = np.empty(len(rows), np.int32)
        inertia, nearest = (
            Inertia(sync_on_compute=False),
            Representatives(len(model.fit.centers), sync_on_compute=False),
        )
        for start in range(0, len(rows), step):
            span = slice(start, start + step)
            _, found, squares = model.label(Batch(as_tensor(rows[span])).to(self.module_.device).rows)
            labels[span] = found.cpu().numpy()
            inertia.update(squares, None if weights is None else as_tensor(weights[span]))
            nearest.update(found, squares, torch.arange(start, start + len(found)))
        return labels, float(inertia.compute()) * model.space.unit**2, nearest.compute().view(-1).numpy()


def _float_type(rows: np.ndarray) -> type:
    return np.float32 if rows.dtype == np.float32 else np.float64

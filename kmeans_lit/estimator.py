"""The scikit-learn face: arrays in and out, over the same `Fitter` as the module."""

from dataclasses import fields
from itertools import chain, repeat
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from kmeans_lit.config import DataConfig, ModelConfig
from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.evaluation import Labelled, Sink, evaluate
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.metrics import Inertia, Representatives
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.repair import repair
from kmeans_lit.data.dataset import Dataset, read_options
from kmeans_lit.data.first_read import start_fit, surveyed
from kmeans_lit.data.loader import Batches, Loader, plan_training
from kmeans_lit.data.user_values import read_init
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.source import Source

CPU = torch.device("cpu")


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """K-means on N x D rows in memory. It prints nothing and leaves no files.

    Args:
        n_clusters: K.
        init: "k-means++", "random", or K x D starting centers.
        algorithm: "minibatch", or "lloyd" for the textbook algorithm.
        max_iter: The most passes over the rows.
        tol, distance, kernel, sample_size, relocate, routing: As the `model.*` options in docs/options.md.
        batch_size: Rows per step; chosen from K and the row width by default.
        accelerator, devices: Lightning's.
        random_state: A seed, a NumPy RandomState, or None for NumPy's global one.

    Attributes:
        cluster_centers_ (K x D), labels_ (N), inertia_, n_iter_: As in scikit-learn.
        representatives_ (K): For each cluster, the position of the row nearest its center.
        module_: The fitted model as a `KMeansModule`.

    >>> model = KMeans(2, random_state=0).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_[model.predict([[3], [9]])].tolist(), model.inertia_
    ([[1.0], [11.0]], 4.0)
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
        relocate: str | bool = "auto",
        routing: str = "auto",
        batch_size: int | None = None,
        accelerator: str = "cpu",
        devices: Any = 1,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.init, self.algorithm, self.max_iter, self.tol = n_clusters, init, algorithm, max_iter, tol
        self.distance, self.kernel, self.sample_size, self.batch_size = distance, kernel, sample_size, batch_size
        self.accelerator, self.devices, self.random_state = accelerator, devices, random_state
        self.relocate, self.routing = relocate, routing

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        # The survey looks for NaN, and says where it is.
        rows, weights = self._validate(X, sample_weight, reset=True, ensure_all_finite=False)
        fitter, passes = self._new_fitter(rows), require_whole("max_iter", self.max_iter, 1)
        dataset = Dataset.open(*read_options(_source(rows, weights), {"batch_size": self.batch_size}))
        if self.accelerator == "cpu" and self.devices == 1:
            dataset = _fit_here(fitter, dataset, passes)
        else:
            from kmeans_lit.lightning.spawning import fit_under_trainer

            fitter = fit_under_trainer(fitter.params, dataset, passes, self.accelerator, self.devices)
        self._fitter = fitter
        self.n_iter_ = self._model.state.passes
        # Rounding centers to float32 may empty a cluster again, where rows differ by no more than that.
        for dtype in chain([_float_type(rows)] * 3, repeat(np.float64)):
            inertia, nearest = self._describe(dataset, dtype)
            if not repair(self._model, inertia, nearest, Loader.in_order(dataset, World(), CPU), World()):
                break
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one mini-batch step on these rows, which are part of a stream with no end."""
        first = not hasattr(self, "_fitter")
        if self.algorithm == "lloyd":
            raise UserError("partial_fit needs algorithm='minibatch': Lloyd's algorithm updates once per whole pass.")
        rows, weights = self._validate(X, sample_weight, reset=first)
        fitter = self._new_fitter(rows) if first else self._fitter
        if fitter.model is not None:
            fitter.model.state.as_stream()
        fitter.begin(World(), self._device(), resume=True)
        fitter.step(Batch(as_tensor(rows), None if weights is None else as_tensor(weights)).to(fitter.device), False)
        fitter.finish()
        self._fitter, self.n_iter_ = fitter, 1 if first else self.n_iter_ + 1
        self._describe(Dataset(_source(rows, weights), DataConfig()), _float_type(rows))
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        self._evaluate(Dataset(_source(*self._validate(X, None, reset=False)), DataConfig()), labels := _Labels())
        return np.concatenate(labels)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the inertia of these rows, negated so that higher is better."""
        check_is_fitted(self)
        inertia = Inertia(World(), self._model.state.centers, self._model.scaler.unit)
        self._evaluate(Dataset(_source(*self._validate(X, sample_weight, reset=False)), DataConfig()), inertia)
        return -float(inertia.compute())

    def transform(self, X: Any) -> np.ndarray:
        """Return N x K distances to the centers: Euclidean, or 1 - cos."""
        check_is_fitted(self)
        rows, model = self._validate(X, None, reset=False)[0], self._model
        if model.scaler.cosine:
            distances = (1 - model.points(as_tensor(rows)).double() @ model.centers.T).clamp(0, 2)
        else:
            distances = torch.cdist(
                as_tensor(rows).double(), model.centers, compute_mode="donot_use_mm_for_euclid_dist"
            )
        return distances.numpy().astype(_float_type(rows), copy=False)

    @property
    def module_(self) -> Any:
        from kmeans_lit.lightning.module import KMeansModule

        module = KMeansModule(**vars(self._fitter.params))
        module.fitter = self._fitter
        return module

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
        weights = np.full(len(rows), sample_weight) if np.isscalar(sample_weight) else sample_weight
        weights = check_array(weights, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="weight")
        check_consistent_length(rows, weights)
        if weights.ndim > 1:
            raise UserError(f"sample_weight must be one number per row, and has the shape {weights.shape}.")
        return rows, weights

    def _new_fitter(self, rows: np.ndarray) -> Fitter:
        k, seed = require_whole("n_clusters", self.n_clusters, 1), self.random_state
        if len(rows) < k and isinstance(self.init, str):
            raise UserError(f"n_clusters={k} is more than the rows: n_samples={len(rows)}.")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        options: dict[str, Any] = {option.name: getattr(self, option.name) for option in fields(ModelConfig)}
        options["init"] = read_init(self.init)
        return Fitter(Hyperparameters(k=k, seed=seed, **options))

    def _device(self) -> torch.device:
        if self.accelerator == "cpu":
            return CPU
        from kmeans_lit.lightning.spawning import first_device

        return first_device(self.accelerator, self.devices)

    @property
    def _model(self) -> Model:
        assert self._fitter.model is not None
        return self._fitter.model

    def _describe(self, dataset: Dataset, dtype: type) -> tuple[Inertia, Representatives]:
        """Set the fitted attributes, and return the scores behind them."""
        model, labels = self._model.to(self._fitter.device), _Labels()
        model.columns = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        self.cluster_centers_: np.ndarray = (exact := model.centers.numpy()).astype(dtype)
        if (self.cluster_centers_ != exact).any():  # the figures must be those of the centers that users get
            model.state.centers = model.points(torch.from_numpy(self.cluster_centers_))
        centers = model.state.centers
        inertia, nearest = Inertia(World(), centers, self._model.scaler.unit), Representatives(World(), centers)
        self._evaluate(dataset, labels, inertia, nearest)
        self.labels_, self.inertia_ = np.concatenate(labels), float(inertia.compute())
        self.representatives_, self._n_features_out = nearest.compute().numpy(), len(centers)
        model.to(CPU)
        return inertia, nearest

    def _evaluate(self, dataset: Dataset, *sinks: Sink) -> None:
        evaluate(self._model, Loader.in_order(dataset, World(), self._model.device), sinks)


class _Labels(list[np.ndarray]):
    def update(self, labelled: Labelled) -> None:
        self.append(labelled.labels.cpu().numpy())


def _fit_here(fitter: Fitter, dataset: Dataset, passes: int) -> Dataset:
    """Make the module's steps without a Trainer, whose import and start cost more than a small fit."""
    start_fit(fitter, dataset := surveyed(dataset, World(), identify=False))
    plan = plan_training(dataset, fitter.params, World(), CPU)
    loader = Loader(Batches(dataset, plan, World(), "fitted"), CPU, fitter.model)
    while passes and not fitter.stopped:
        passes -= 1
        for batch in loader:
            fitter.step(batch, bool(batch.last), passes)
    return dataset


def _source(rows: np.ndarray, weights: np.ndarray | None) -> Source:
    return Source(ArrayMatrix(rows), weights=None if weights is None else ArrayMatrix(weights[:, None]))


def _float_type(rows: np.ndarray) -> type:
    return np.float32 if rows.dtype == np.float32 else np.float64

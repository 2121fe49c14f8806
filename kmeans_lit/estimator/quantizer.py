"""Residual and product codebooks, as a scikit-learn transformer."""

from copy import deepcopy
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from kmeans_lit.core.devices import CPU
from kmeans_lit.core.evaluate.labelling import labelling
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.errors import UserError
from kmeans_lit.estimator.fitting import Problem
from kmeans_lit.estimator.inputs import (
    CONSTRAINTS,
    check_rows,
    check_weights,
    devices_for,
    float_type,
    hyperparameters,
    labelling_device,
    require_samples,
)
from kmeans_lit.estimator.labeller import batches_of
from kmeans_lit.export import PlainModel, decoded
from kmeans_lit.variants import fitter_for
from kmeans_lit.variants.codebooks import code_type


class Quantizer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Turns N x D rows into N x M codes, and back. docs/codebooks.md has the details.

    Args:
        n_clusters: K, the entries of each codebook.
        levels: M residual codebooks, each of what those before it left over.
        parts: M product codebooks, each of an equal slice of the columns. With neither there is one codebook.
        The others: As in `KMeans`.

    Attributes:
        codebooks_ (M x K x width): Read-only, in the rows' units. Under cosine the codes stand for directions.
        errors_ (M): The fitted rows' squared error that is left after each level, or in each part.
        inertia_: That of the whole reconstruction.
        n_iter_, n_features_in_, feature_names_in_, module_: As in `KMeans`.

    >>> quantizer = Quantizer(2, levels=2, random_state=0).fit(rows := [[0], [2], [10], [12]])
    >>> quantizer.inverse_transform(quantizer.transform(rows)).tolist(), quantizer.errors_.tolist()
    ([[0.0], [2.0], [10.0], [12.0]], [4.0, 0.0])
    """

    _parameter_constraints: ClassVar = {name: CONSTRAINTS[name] for name in ("n_clusters", "max_iter", "random_state")}

    def __init__(
        self,
        n_clusters: int = 256,
        *,
        levels: int | None = None,
        parts: int | None = None,
        init: Any = "k-means++",
        max_iter: int = 300,
        tol: float | None = None,
        random_state: Any = None,
        distance: str = "euclidean",
        kernel: str = "auto",
        sample_size: int | None = None,
        routing: str = "auto",
        balance: bool = False,
        batch_size: int | None = None,
        accelerator: str = "cpu",
        devices: Any = 1,
    ) -> None:
        self.n_clusters, self.levels, self.parts, self.init, self.max_iter = n_clusters, levels, parts, init, max_iter
        self.tol, self.random_state, self.kernel, self.sample_size = tol, random_state, kernel, sample_size
        self.routing, self.batch_size, self.accelerator, self.devices = routing, batch_size, accelerator, devices
        self.distance, self.balance = distance, balance

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._fit(X, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self._fit(X, sample_weight)

    def transform(self, X: Any) -> np.ndarray:
        """Return N x M codes, in the smallest unsigned type that holds them."""
        check_is_fitted(self)
        return self._encode_new(X, None)[0]

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Return the rows that N x M codes stand for."""
        check_is_fitted(self)
        codes, (count, k, _) = check_array(X, dtype=None), self.codebooks_.shape
        if codes.dtype.kind not in "iu" or codes.shape[1] != count or not 0 <= codes.min() <= codes.max() < k:
            raise UserError(f"Codes must be {count} whole numbers per row, each from 0 to {k - 1}.")
        return decoded(self.codebooks_, codes, self._model.residual)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the squared error of these rows' reconstruction, negated so that higher is better."""
        check_is_fitted(self)
        return -float(self._model.error(self._encode_new(X, sample_weight)[1]))

    def export(self) -> torch.nn.Module:
        """Return the codebooks as a plain module, as `KMeansModule.export` does."""
        check_is_fitted(self)
        return PlainModel(self._model)

    @property
    def module_(self) -> Any:
        check_is_fitted(self)
        from kmeans_lit.lightning.module import KMeansModule

        module = KMeansModule(**vars(self._params))
        module.fitter = fitter_for(self._params, deepcopy(self._model))
        return module

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    def _fit(self, X: Any, sample_weight: Any) -> np.ndarray:
        self._validate_params()
        rows = check_rows(self, X, reset=True)
        devices = devices_for(self, rows)
        require_samples(rows, self.n_clusters)
        problem = Problem(rows, check_weights(sample_weight, rows), devices, self.max_iter, self.batch_size)
        self._params = hyperparameters(self, **{"levels": 1} if self.levels is None and self.parts is None else {})
        with torch.accelerator.device_index(devices[0].index):
            self._model: Any = problem.train(self._params)
            codes, errors = _encode(self._model, problem.dataset)
        model: Any = self._model.to(CPU)
        self.codebooks_: np.ndarray = model.centers.numpy().astype(float_type(rows))
        self.codebooks_.flags.writeable = False
        self.errors_, self.inertia_, self.n_iter_ = errors.numpy(), float(model.error(errors)), model.state.passes
        self._n_features_out = len(errors)
        return codes

    def _encode_new(self, X: Any, sample_weight: Any) -> tuple[np.ndarray, torch.Tensor]:
        rows = check_rows(self, X, reset=False)
        device = labelling_device(self, rows)
        model = self._model if device == CPU else deepcopy(self._model).to(device)
        return _encode(model, Dataset.of_checked(rows, check_weights(sample_weight, rows)))


def _encode(model: Any, dataset: Dataset) -> tuple[np.ndarray, torch.Tensor]:
    """Return the codes, and each book's squared error."""
    codes, errors = [], torch.zeros(())
    for part in labelling(model, batches_of(dataset, model.device)):
        codes.append(part.labels.cpu().numpy().astype(code_type(model.k)))
        errors = errors + part.weights.cpu() @ part.squares
    return np.concatenate(codes), errors

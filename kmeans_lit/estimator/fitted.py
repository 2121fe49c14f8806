"""What an estimator can do once it has `cluster_centers_`, whoever put them there."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from kmeans_lit.core.lloyd import Lloyd, Textbook
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.transfers import CPU
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.estimator.history import History, checksum
from kmeans_lit.estimator.inputs import check_centers, check_rows, check_weights, hyperparameters, labelling_device
from kmeans_lit.estimator.labeller import Labeller
from kmeans_lit.export import PlainModel
from kmeans_lit.variants import fitter_for

UNBOUNDED = {"min_size": None, "max_size": None}


class FittedCenters(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    distance: str
    kernel: str
    cluster_centers_: np.ndarray
    _history: History | None = None
    _prepared: Labeller | None = None  # for the centers as they were at the last call

    def predict(self, X: Any) -> np.ndarray:
        """Return the number of each row's nearest center."""
        labeller, rows = self._labeller_and_rows(X)
        return labeller.labels(rows)

    def transform(self, X: Any) -> np.ndarray:
        """Return N x K distances to the centers: Euclidean, or 1 - cos."""
        labeller, rows = self._labeller_and_rows(X)
        return labeller.all_distances(rows)

    def nearest(self, X: Any, n: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's n nearest centers, nearest first, and its distances to them. Both are N x n."""
        labeller, rows = self._labeller_and_rows(X)
        if (n := require_whole("n", n, 1)) > len(labeller.centers):
            raise UserError(f"n={n} is more than the {len(labeller.centers)} centers.")
        return labeller.nearest(rows, n)

    def export(self) -> torch.nn.Module:
        """Return the centers as a plain module, as `KMeansModule.export` does."""
        labeller = self._labeller()
        return PlainModel(labeller.quick if labeller.centers.dtype == np.float32 else labeller.exact)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the inertia of these rows, negated so that higher is better."""
        labeller, rows = self._labeller_and_rows(X)
        return -labeller.describe(rows, check_weights(sample_weight, rows)).inertia

    @property
    def module_(self) -> Any:
        """A copy of the model, as a `KMeansModule`."""
        labeller, history = self._labeller(), self._history
        from kmeans_lit.lightning.module import KMeansModule

        fitter = history.fitter if history is not None and history.checksum == checksum(labeller.centers) else None
        if fitter is not None and fitter.model is not None:
            params, model = fitter.params, deepcopy(fitter.model)
        else:
            seed = 0 if history is None else history.seed
            params = self._hyperparameters(k=len(labeller.centers), init="k-means++", seed=seed, **UNBOUNDED)
            model = deepcopy(labeller.exact)
            model.state = replace(model.state, method=Textbook() if params.algorithm == "lloyd" else Lloyd())
        model.columns = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        module = KMeansModule(**vars(params))
        module.fitter = fitter_for(params, model)
        return module

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        return tags

    def __dir__(self) -> list[str]:
        """A notebook reads every listed attribute to show an estimator, and this one would import Lightning."""
        return [name for name in object.__dir__(self) if name != "module_" and hasattr(self, name)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_prepared"}

    def _hyperparameters(self, **overrides: Any) -> Hyperparameters:
        return hyperparameters(self, **overrides)

    def _require_centers(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's own check takes as long as a small `predict`
            check_is_fitted(self)

    def _labeller(self, device: torch.device = CPU) -> Labeller:
        """The centers may have been edited in place, which only their values show."""
        self._require_centers()
        centers, known = self.cluster_centers_, self._prepared
        if (
            known is None
            or (known.distance, known.kernel, known.device) != (self.distance, self.kernel, device)
            or getattr(centers, "dtype", None) != known.centers.dtype
            or not np.array_equal(centers, known.centers)
        ):
            centers = check_centers(centers, "cluster_centers_")
            known = self._prepared = Labeller(centers, self.distance, self.kernel, device)
        return known

    def _labeller_and_rows(self, X: Any) -> tuple[Labeller, np.ndarray]:
        self._require_centers()
        rows = check_rows(self, X, reset=False)
        labeller = self._labeller(labelling_device(self, rows))
        if rows.shape[1] != (width := labeller.centers.shape[1]):
            raise UserError(f"X has {rows.shape[1]} features, but cluster_centers_ has {width}.")
        return labeller, rows

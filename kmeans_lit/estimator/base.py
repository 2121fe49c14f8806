"""What both estimators share: their fits, and what they do with `cluster_centers_`, whoever put those there."""

import warnings
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.devices import CPU
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.init.seeding import SEEDINGS
from kmeans_lit.core.lloyd import Lloyd, Textbook
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.estimator.fitting import Fit, Problem
from kmeans_lit.estimator.history import History, checksum, start_stream
from kmeans_lit.estimator.inputs import (
    call_init,
    check_centers,
    check_rows,
    check_weights,
    devices_for,
    float_type,
    hyperparameters,
    labelling_device,
    require_samples,
    restarts,
)
from kmeans_lit.estimator.labeller import Description, Labeller
from kmeans_lit.export import PlainModel
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for

ANY_SIZES = {"min_size": None, "max_size": None, "balance": False}


class BaseKMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    n_clusters: int
    init: Any
    n_init: Any
    max_iter: int
    verbose: int
    random_state: Any
    relocate: str | bool
    accelerator: str
    devices: Any
    distance: str
    kernel: str
    routing: str
    cluster_centers_: np.ndarray
    balance = False
    _history: History | None = None
    _prepared: Labeller | None = None  # for the centers as they were at the last call
    _auto_n_init: int  # what n_init="auto" means for a random or callable init

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).transform(X)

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
        check_is_fitted(self)
        labeller = self._labeller()
        return PlainModel(labeller.quick if labeller.centers.dtype == np.float32 else labeller.exact)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the inertia of these rows, negated so that higher is better."""
        labeller, rows = self._labeller_and_rows(X)
        return -labeller.describe(rows, check_weights(sample_weight, rows)).inertia

    @property
    def module_(self) -> Any:
        """A copy of the model, as a `KMeansModule`."""
        check_is_fitted(self)
        labeller, history = self._labeller(), self._history
        from kmeans_lit.lightning.module import KMeansModule

        fitter = history.fitter if history is not None and history.checksum == checksum(labeller.centers) else None
        if fitter is not None and fitter.model is not None:
            params, model = fitter.params, deepcopy(fitter.model)
        else:
            seed = 0 if history is None else history.seed
            params = self._hyperparameters(k=len(labeller.centers), init="k-means++", seed=seed, **ANY_SIZES)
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

    def _labeller(self, device: torch.device = CPU) -> Labeller:
        """The centers may have been edited in place, which only their values show."""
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
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        rows = check_rows(self, X, reset=False)
        labeller = self._labeller(labelling_device(self, rows))
        if rows.shape[1] != (width := labeller.centers.shape[1]):
            raise UserError(f"X has {rows.shape[1]} features, but cluster_centers_ has {width}.")
        return labeller, rows

    def _fit(self, X: Any, sample_weight: Any, batch_size: int | None) -> Fit:
        self._validate_params()
        rows = check_rows(self, X, reset=True)
        weights, devices = check_weights(sample_weight, rows), devices_for(self, rows)
        problem = Problem(rows, weights, devices, self.max_iter, batch_size, bool(self.verbose))
        require_samples(rows, self.n_clusters)
        best = min(map(problem.fit, self._starts(rows, weights)), key=lambda fit: fit.found.inertia)
        found, fitter = best.found, Fitter(best.params, best.model)
        self.cluster_centers_, self.n_iter_ = best.centers, best.passes
        self._history = History(checksum(best.centers), best.params.seed, found.weights, found.errors, fitter)
        self._prepared = Labeller(best.centers.copy(), self.distance, self.kernel)  # `predict` may add no attribute
        self._publish(found)
        if (filled := np.count_nonzero(found.weights)) < self.n_clusters and not best.params.bounded:
            warnings.warn(
                f"Number of distinct clusters ({filled}) is below n_clusters ({self.n_clusters}), since X has no more "
                "distinct rows than that. The other centers get none.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return best

    @torch.inference_mode(False)  # or else the stream's totals could never again be changed outside that mode
    def _step(self, X: Any, sample_weight: Any, describe: bool = True) -> Self:
        self._validate_params()
        first = not self.__sklearn_is_fitted__()
        labeller, rows = (None, check_rows(self, X, reset=True)) if first else self._labeller_and_rows(X)
        device = devices_for(self, rows)[0]
        weights, dtype = check_weights(sample_weight, rows), float_type(rows if labeller is None else labeller.centers)
        batch = Batch(as_tensor(rows), None if weights is None else as_tensor(weights))
        with torch.accelerator.device_index(device.index):
            fitter = self._new_stream(rows, weights) if labeller is None else self._stream(labeller, batch, device)
            fitter.begin(World(), device, resume=True)
            fitter.step(batch.to(device))
            fitter.finish()
            assert fitter.model is not None
            centers: np.ndarray = fitter.model.centers.numpy().astype(dtype, copy=False)
            self.cluster_centers_, self._history = centers, History.of_stream(centers, fitter)
        if describe:
            self._publish(self._labeller(device).describe(rows, weights))
        if self.verbose:
            print(f"Step {fitter.model.state.steps}: {len(rows)} rows", flush=True)
        return self

    def _starts(self, rows: np.ndarray, weights: np.ndarray | None) -> Iterable[Hyperparameters]:
        """Return the fits to make, of which the best is kept."""
        if callable(self.init):
            return [self._hyperparameters(init=centers) for centers in self._called_centers(rows, weights)]
        params = self._hyperparameters()
        if not isinstance(params.init, str) and self.n_init not in ("auto", 1):
            message = f"init gives the centers, so there is only one start, and n_init={self.n_init} has no effect."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return restarts(params, self._n_init())

    def _called_centers(self, rows: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
        random = check_random_state(self.random_state)
        found = (call_init(self.init, rows, self.n_clusters, random) for _ in range(self._n_init()))
        return list({centers.tobytes(): centers for centers in found}.values())

    def _n_init(self) -> int:
        if self.n_init != "auto":
            return self.n_init
        return self._auto_n_init if callable(self.init) or (self._seeds() and self.init == "random") else 1

    def _seeds(self) -> bool:
        return isinstance(self.init, str) and self.init in SEEDINGS

    def _new_stream(self, rows: np.ndarray, weights: np.ndarray | None) -> Fitter:
        if self._seeds() or callable(self.init):
            require_samples(rows, self.n_clusters)
        params = next(iter(self._starts(rows, weights)))
        params.relocate = self._stream_relocation(params.relocate)
        return fitter_for(params)

    def _stream(self, labeller: Labeller, batch: Batch, device: torch.device) -> Fitter:
        """Return the fitter of the stream under way, or else of one that starts from the present centers."""
        history, centers = self._history, labeller.centers
        ours = history is not None and history.checksum == checksum(centers)
        fitter = history.fitter if history is not None and history.streaming else None
        if ours and fitter is not None and self._still_asks_for(fitter.params):
            return fitter
        params = self._hyperparameters(k=len(centers), init=centers, seed=0 if history is None else history.seed)
        params.relocate = self._stream_relocation(params.relocate)
        if params.relocate == "auto":  # centers that the user gave keep their numbers
            params.relocate = ours and self._seeds()
        return start_stream(params, history, batch, device)

    def _still_asks_for(self, params: Hyperparameters) -> bool:
        """`set_params` may have been called since a stream began."""
        names = "distance", "kernel", "routing", "balance"
        same = all(getattr(self, name) == getattr(params, name) for name in names)
        return same and self._stream_relocation(self.relocate) in ("auto", params.relocate)

    def _stream_relocation(self, relocate: str | bool) -> str | bool:
        return relocate

    def _publish(self, found: Description) -> None:
        self.labels_, self.inertia_, self.representatives_ = found.labels, found.inertia, found.representatives

"""The fits that both estimators make, and the attributes that they leave."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.init.seeding import SEEDINGS
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.transfers import CPU
from kmeans_lit.estimator.fitted import FittedCenters
from kmeans_lit.estimator.fitting import Fit, Problem
from kmeans_lit.estimator.history import History, checksum, start_stream
from kmeans_lit.estimator.inputs import (
    call_init,
    check_rows,
    check_weights,
    devices_for,
    float_type,
    require_samples,
    restarts,
)
from kmeans_lit.estimator.labeller import Description, Labeller
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for


class BaseKMeans(FittedCenters):
    n_clusters: int
    init: Any
    n_init: Any
    max_iter: int
    verbose: int
    random_state: Any
    relocate: str | bool
    accelerator: str
    devices: Any
    _auto_n_init: int  # what n_init="auto" means for a random or callable init

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        self.fit(X, sample_weight=sample_weight)
        return self.labels_ if hasattr(self, "labels_") else self.predict(X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def _fit(self, X: Any, sample_weight: Any, batch_size: int | None) -> Fit:
        self._validate_params()
        rows = check_rows(self, X, reset=True)
        devices = devices_for(self, rows)
        problem = Problem(
            rows, check_weights(sample_weight, rows), devices, self.max_iter, batch_size, bool(self.verbose)
        )
        require_samples(rows, self.n_clusters)
        best = min(map(problem.fit, self._starts(rows, problem.weights)), key=lambda fit: fit.found.inertia)
        found, fitter = best.found, Fitter(best.params, best.model)
        self.cluster_centers_, self.n_iter_ = best.centers, best.passes
        self._history = History(checksum(best.centers), best.params.seed, found.weights, found.errors, fitter)
        self._prepared = Labeller(best.centers.copy(), self.distance, self.kernel)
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
            self._prepared = labeller = Labeller(centers.copy(), self.distance, self.kernel)
            if describe:
                if device != CPU:
                    labeller = Labeller(centers, self.distance, self.kernel, device)
                self._publish(labeller.describe(rows, weights))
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
        if ours and fitter is not None and fitter.params.distance == self.distance:
            return fitter
        params = self._hyperparameters(k=len(centers), init=centers, seed=0 if history is None else history.seed)
        params.relocate = self._stream_relocation(params.relocate)
        if params.relocate == "auto":  # centers that the user gave keep their numbers
            params.relocate = ours and self._seeds()
        return start_stream(params, history, batch, device)

    def _stream_relocation(self, relocate: str | bool) -> str | bool:
        return relocate

    def _publish(self, found: Description) -> None:
        self.labels_, self.inertia_, self.representatives_ = found.labels, found.inertia, found.representatives

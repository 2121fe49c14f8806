"""In place of `sklearn.cluster.MiniBatchKMeans`: the same fit as `KMeans`, under that class's arguments."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state

from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.estimator.base import BaseKMeans
from kmeans_lit.estimator.inputs import CONSTRAINTS, NOT_NEGATIVE, call_init, whole
from kmeans_lit.estimator.labeller import Labeller


class MiniBatchKMeans(BaseKMeans):
    """K-means on N x D rows in memory or in a stream, with scikit-learn's interface. See docs/scikit-learn.md.

    Args:
        compute_labels: False leaves out `labels_` and `representatives_`, and spares `partial_fit` the labelling.
        init_size: The rows that a callable `init` gets; by default three times `batch_size`, or K if that is more.
        n_init: A callable `init` is called so often, and the fit starts from the best. Otherwise as in `KMeans`.
        reassignment_ratio: 0 keeps `partial_fit` from relocating centers. Other values are all alike.
        batch_size, tol, max_no_improvement: No effect on training, which sizes its steps and stops by itself.
        The others: As in `KMeans`.

    Attributes:
        n_steps_: The batches that were trained on.
        The others: As in `KMeans`.

    >>> model = MiniBatchKMeans(2, random_state=0).partial_fit([[0], [2], [10], [12]]).partial_fit([[1], [11]])
    >>> sorted(model.cluster_centers_.tolist()), model.n_steps_
    ([[1.0], [11.0]], 2)
    """

    _parameter_constraints: ClassVar = CONSTRAINTS | {
        "batch_size": [whole(1)],
        "compute_labels": ["boolean"],
        "max_no_improvement": [whole(0), None],
        "init_size": [whole(1), None],
        "reassignment_ratio": [NOT_NEGATIVE],
    }
    _auto_n_init = 3

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        max_iter: int = 100,
        batch_size: int = 1024,
        verbose: int = 0,
        compute_labels: bool = True,
        random_state: Any = None,
        tol: float = 0.0,
        max_no_improvement: int | None = 10,
        init_size: int | None = None,
        n_init: int | str = "auto",
        reassignment_ratio: float = 0.01,
        distance: str = "euclidean",
        kernel: str = "auto",
        sample_size: int | None = None,
        relocate: str | bool = "auto",
        routing: str = "auto",
        accelerator: str = "cpu",
        devices: Any = 1,
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.verbose, self.random_state, self.compute_labels = verbose, random_state, compute_labels
        self.batch_size, self.max_no_improvement, self.init_size = batch_size, max_no_improvement, init_size
        self.reassignment_ratio, self.relocate, self.routing = reassignment_ratio, relocate, routing
        self.distance, self.kernel, self.sample_size = distance, kernel, sample_size
        self.accelerator, self.devices = accelerator, devices

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster these rows, and forget any before them."""
        self.n_steps_ = self._fit(X, sample_weight, batch_size=None).steps
        if not self.compute_labels:
            del self.labels_, self.representatives_
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one mini-batch step on these rows, which are part of a stream with no end."""
        self._step(X, sample_weight, self.compute_labels)
        self.n_steps_ = getattr(self, "n_steps_", 0) + 1
        return self

    def _hyperparameters(self, **overrides: Any) -> Hyperparameters:
        return super()._hyperparameters(tol=None, **overrides)  # theirs is about one step, and ours about a pass

    def _validate_params(self) -> None:
        super()._validate_params()
        if self.init_size is not None and self.init_size < self.n_clusters:
            message = f"init_size={self.init_size} is below n_clusters={self.n_clusters}, and so is raised."
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    def _called_centers(self, rows: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
        random, k, size = check_random_state(self.random_state), self.n_clusters, self.init_size or 3 * self.batch_size
        size = size if size >= k else 3 * k

        def sample() -> np.ndarray:
            return random.choice(len(rows), size, replace=False) if size < len(rows) else np.arange(len(rows))

        judges = sample()
        judging = rows[judges], None if weights is None else weights[judges]
        found = (call_init(self.init, rows[sample()], k, random) for _ in range(self._n_init()))
        return [min(found, key=lambda start: Labeller(start, self.distance, self.kernel).describe(*judging).inertia)]

    def _stream_relocation(self, relocate: str | bool) -> str | bool:
        return False if relocate == "auto" and not self.reassignment_ratio else relocate

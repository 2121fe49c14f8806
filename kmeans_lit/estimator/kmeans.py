"""In place of scikit-learn's `KMeans` and `MiniBatchKMeans`: one fit, under the arguments of either."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import StrOptions

from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError
from kmeans_lit.estimator.base import BaseKMeans
from kmeans_lit.estimator.inputs import CONSTRAINTS, NOT_NEGATIVE, call_init, whole
from kmeans_lit.estimator.labeller import Labeller


class KMeans(BaseKMeans):
    """K-means on N x D rows in memory, with scikit-learn's interface. docs/scikit-learn.md has the details.

    Args:
        n_clusters: K.
        init: "k-means++", "random", K x D starting centers, or `init(X, n_clusters, random_state)` to give them.
        n_init: The restarts of Lloyd's algorithm that the result must be worth. One "minibatch" fit stands for ten.
        max_iter: The most passes over the rows.
        verbose: Print a line per pass.
        random_state: A seed, a NumPy RandomState, or None for NumPy's global one.
        copy_x: No effect: the rows are never changed.
        algorithm: "minibatch", or "lloyd" or "elkan" for the textbook algorithm.
        tol, distance, kernel, sample_size, relocate, routing: As the `model.*` options in docs/options.md.
        min_size, max_size: Bounds on each cluster's rows in `labels_`. `predict` gives the nearest center.
        batch_size: Rows per step; chosen from K and the row width by default.
        accelerator, devices: As in Lightning.

    Attributes:
        cluster_centers_ (K x D): The model. `predict`, `transform`, `score` and `partial_fit` follow any change to it.
        labels_ (N), inertia_, n_iter_, n_features_in_, feature_names_in_: As in scikit-learn.
        representatives_ (K): For each cluster, the position of the row nearest its center, or -1 if it has none.
        module_: The fitted model as a `KMeansModule`.

    >>> model = KMeans(2, random_state=0).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_[model.predict([[3], [9]])].tolist(), model.inertia_
    ([[1.0], [11.0]], 4.0)
    """

    _parameter_constraints: ClassVar = CONSTRAINTS | {
        "copy_x": ["boolean"],
        "algorithm": [StrOptions({"minibatch", "lloyd", "elkan"})],
    }
    _auto_n_init = 10

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float | None = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "minibatch",
        distance: str = "euclidean",
        kernel: str = "auto",
        sample_size: int | None = None,
        relocate: str | bool = "auto",
        routing: str = "auto",
        min_size: int | None = None,
        max_size: int | None = None,
        batch_size: int | None = None,
        accelerator: str = "cpu",
        devices: Any = 1,
    ) -> None:
        self.n_clusters, self.init, self.n_init, self.max_iter, self.tol = n_clusters, init, n_init, max_iter, tol
        self.verbose, self.random_state, self.copy_x, self.algorithm = verbose, random_state, copy_x, algorithm
        self.distance, self.kernel, self.sample_size, self.batch_size = distance, kernel, sample_size, batch_size
        self.relocate, self.routing, self.accelerator, self.devices = relocate, routing, accelerator, devices
        self.min_size, self.max_size = min_size, max_size

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster these rows, and forget any before them."""
        if self.algorithm == "elkan" and self.n_clusters == 1:
            warnings.warn("With one cluster, algorithm='elkan' is the same as 'lloyd'.", RuntimeWarning, stacklevel=2)
        self._fit(X, sample_weight, self.batch_size)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one mini-batch step on these rows, which are part of a stream with no end."""
        if self.algorithm in ("lloyd", "elkan"):
            raise UserError("partial_fit needs algorithm='minibatch': Lloyd's algorithm updates once per whole pass.")
        if self.min_size is not None or self.max_size is not None:
            raise UserError("Size bounds need all the rows, and partial_fit never has them. Use fit.")
        self._step(X, sample_weight)
        self.n_iter_ = getattr(self, "n_iter_", 0) + 1
        return self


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

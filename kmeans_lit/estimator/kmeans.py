"""In place of `sklearn.cluster.KMeans`."""

import warnings
from typing import Any, ClassVar, Self

from sklearn.utils._param_validation import StrOptions

from kmeans_lit.errors import UserError
from kmeans_lit.estimator.base import BaseKMeans
from kmeans_lit.estimator.inputs import CONSTRAINTS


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
        tol, distance, kernel, sample_size, relocate, routing: As the `model.*` options in docs/reference/options.md.
        balance: Place the centers so that each is the nearest for about as many rows.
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
        balance: bool = False,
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
        self.balance, self.min_size, self.max_size = balance, min_size, max_size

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

"""From an estimator's arguments to the `Hyperparameters` of each fit that they ask for."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from torch import Tensor

from kmeans_lit.config import ModelConfig
from kmeans_lit.core.init.seeding import SEEDINGS
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.user_values import read_init
from kmeans_lit.errors import UserError
from kmeans_lit.estimator.inputs import check_centers, float_type

RESTARTS_PER_FIT = 10  # of Lloyd's algorithm, that one of our fits stands for. scripts/benchmarks/drop_in.py checks it.


class _SeedingOrFile(StrOptions):
    def is_satisfied_by(self, val: Any) -> bool:
        return super().is_satisfied_by(val) or (isinstance(val, str) and "." in val)


def whole(least: int) -> Interval:
    return Interval(Integral, least, None, closed="left")


NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
# The arguments that both estimators share with scikit-learn's, which must raise its error. The core checks the others.
CONSTRAINTS = {
    "n_clusters": [whole(1)],
    "init": [_SeedingOrFile(set(SEEDINGS)), "array-like", callable, os.PathLike],
    "n_init": [whole(1), StrOptions({"auto"})],
    "max_iter": [whole(1)],
    "tol": [NOT_NEGATIVE, None],
    "random_state": ["random_state"],
    "verbose": ["verbose"],
}


def hyperparameters(estimator: Any, **overrides: Any) -> Hyperparameters:
    """Take each `model.*` option from the argument of its name, where the estimator has one."""
    names = (option.name for option in fields(ModelConfig))
    options = {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}
    options |= {"k": estimator.n_clusters} | overrides
    if "seed" not in options:
        seed = estimator.random_state
        options["seed"] = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
    if options.get("algorithm") == "elkan":  # only a quicker way to Lloyd's result
        options["algorithm"] = "lloyd"
    options["init"] = read_init(options.get("init", ModelConfig.init))
    return Hyperparameters(**options)


def restarts(params: Hyperparameters, n_init: int) -> Iterator[Hyperparameters]:
    """Yield fits of which the best is worth `n_init` runs of Lloyd's algorithm. The first is `params` itself."""
    yield params
    if not isinstance(params.init, Tensor):
        relocates = params.algorithm == "minibatch" and params.relocate
        count = math.ceil(n_init / RESTARTS_PER_FIT) if relocates else n_init
        for seed in np.random.default_rng(params.seed).integers(2**31, size=count - 1):
            yield replace(params, seed=seed)


def call_init(init: Callable, rows: np.ndarray, k: int, random: np.random.RandomState) -> np.ndarray:
    """Return the centers that a user's function chooses. It gets a copy of the rows, which it may shuffle."""
    centers = check_centers(init(rows.astype(float_type(rows), order="C"), k, random_state=random), "init")
    if centers.shape != (k, rows.shape[1]):
        raise UserError(f"init must return centers of the shape {(k, rows.shape[1])}, not {centers.shape}.")
    return centers

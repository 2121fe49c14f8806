"""What a script passes to an estimator: arguments, rows, weights and centers, checked as scikit-learn checks them."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, check_random_state, get_tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import validate_data
from torch import Tensor

from kmeans_lit.config import ModelConfig
from kmeans_lit.core.devices import CPU
from kmeans_lit.core.init.seeding import SEEDINGS
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.dataset import all_finite
from kmeans_lit.data.user_values import read_init
from kmeans_lit.errors import UserError
from kmeans_lit.gpus import choose_devices
from kmeans_lit.kernels.sparse import SparseRows, as_csr, dense, is_sparse

RESTARTS_PER_FIT = 10  # of Lloyd's algorithm, that one of our fits stands for. scripts/benchmarks/drop_in.py checks it.
# Rows of these types are read a batch at a time, with no copy of the whole. Any other becomes the first.
KEPT_DTYPES = [np.float64, np.float32, np.float16, np.uint8, np.int8, np.int16, np.int32, np.int64]
KEPT_ON_GPU = {torch.bfloat16, *(getattr(torch, dtype.__name__) for dtype in KEPT_DTYPES)}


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
    copied: Any = (on_host(rows) if isinstance(rows, Tensor) else rows).astype(float_type(rows), order="C")
    centers = check_centers(init(copied, k, random_state=random), "init")
    if centers.shape != (k, rows.shape[1]):
        raise UserError(f"init must return centers of the shape {(k, rows.shape[1])}, not {centers.shape}.")
    return centers


def check_rows(estimator: BaseEstimator, X: Any, reset: bool) -> np.ndarray:
    """With `reset` the estimator notes the columns, and otherwise they must be those that it noted.

    Sparse rows come back as `SparseRows`, if the estimator's tags allow them. A CUDA tensor stays where it is.
    """
    if isinstance(X, Tensor) and X.is_cuda and not is_sparse(X) and X.ndim == 2 and X.numel() and not X.is_complex():
        tensor = X.detach() if X.dtype in KEPT_ON_GPU else X.detach().double()
        if all_finite(tensor):  # or else scikit-learn words the refusal
            return validate_data(estimator, tensor, reset=reset, skip_check_array=True)
    if not is_sparse(X) and not hasattr(X, "sparse"):  # which a pandas frame has if all its columns are
        return validate_data(estimator, on_host(X), reset=reset, dtype=KEPT_DTYPES)
    if X.ndim != 2:
        raise UserError(f"Expected 2D input, and X is sparse with the shape {tuple(X.shape)}. Reshape your data.")
    rows, accepted = as_csr(X) if is_sparse(X) else X, get_tags(estimator).input_tags.sparse
    checked = validate_data(estimator, rows, reset=reset, dtype=KEPT_DTYPES, accept_sparse=accepted)
    return SparseRows.of(checked) if is_sparse(checked) else checked  # a column may be named "sparse"


def devices_for(estimator: Any, rows: Any) -> list[torch.device]:
    """Return the estimator's devices. Unless it has several, a CUDA tensor is worked on where it is."""
    devices = choose_devices(estimator.accelerator, estimator.devices)
    return [rows.device] if isinstance(rows, Tensor) and len(devices) == 1 else devices


def labelling_device(estimator: Any, rows: Any) -> torch.device:
    """Return where a fitted estimator labels these rows. It may have been unpickled on a machine without its GPU."""
    if isinstance(rows, Tensor):
        return rows.device
    if estimator.accelerator != "cpu" and not is_sparse(rows) and torch.cuda.is_available():
        with suppress(UserError):
            return choose_devices(estimator.accelerator, estimator.devices)[0]
    return CPU


def require_samples(rows: Any, k: int) -> None:
    if len(rows) < k:
        raise UserError(f"n_samples={len(rows)} should be >= n_clusters={k}. Choose fewer clusters.")


def check_weights(sample_weight: Any, rows: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.full(len(rows), sample_weight) if np.isscalar(sample_weight) else on_host(sample_weight)
    weights = check_array(
        weights, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="sample_weight"
    )
    check_consistent_length(range(len(rows)), weights)
    if weights.ndim > 1:
        raise UserError(f"sample_weight must be one number per row, and has the shape {weights.shape}.")
    return weights


def check_centers(centers: Any, name: str) -> np.ndarray:
    """Return a copy, as K x D finite floats."""
    return check_array(on_host(centers), dtype=KEPT_DTYPES[:2], order="C", copy=True, input_name=name)


def float_type(values: np.ndarray) -> type:
    return np.float32 if str(values.dtype) in ("float32", "torch.float32", "torch.bfloat16") else np.float64


def on_host(values: Any) -> Any:
    """Return a tensor or sparse values as an array, and anything else as it is."""
    values = dense(SparseRows.of(values)) if is_sparse(values) else values
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

"""Rows, weights and centers as a script passes them, checked as scikit-learn checks them."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, get_tags
from sklearn.utils.validation import validate_data
from torch import Tensor

from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import SparseRows, as_csr, dense, is_sparse

# Rows of these types are read a batch at a time, with no copy of the whole. Any other becomes the first.
KEPT_DTYPES = [np.float64, np.float32, np.float16, np.uint8, np.int8, np.int16, np.int32, np.int64]


def check_rows(estimator: BaseEstimator, X: Any, reset: bool) -> np.ndarray:
    """With `reset` the estimator notes the columns, and otherwise they must be those that it noted.

    Sparse rows come back as `SparseRows`, if the estimator's tags allow them.
    """
    if not is_sparse(X) and not hasattr(X, "sparse"):  # which a pandas frame has if all its columns are
        return validate_data(estimator, _from_torch(X), reset=reset, dtype=KEPT_DTYPES)
    if X.ndim != 2:
        raise UserError(f"Expected 2D input, and X is sparse with the shape {tuple(X.shape)}. Reshape your data.")
    rows, accepted = as_csr(X) if is_sparse(X) else X, get_tags(estimator).input_tags.sparse
    checked = validate_data(estimator, rows, reset=reset, dtype=KEPT_DTYPES, accept_sparse=accepted)
    return SparseRows.of(checked) if is_sparse(checked) else checked  # a column may be named "sparse"


def require_samples(rows: Any, k: int) -> None:
    if len(rows) < k:
        raise UserError(f"n_samples={len(rows)} should be >= n_clusters={k}. Choose fewer clusters.")


def check_weights(sample_weight: Any, rows: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.full(len(rows), sample_weight) if np.isscalar(sample_weight) else _from_torch(sample_weight)
    weights = check_array(
        weights, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="sample_weight"
    )
    check_consistent_length(range(len(rows)), weights)
    if weights.ndim > 1:
        raise UserError(f"sample_weight must be one number per row, and has the shape {weights.shape}.")
    return weights


def check_centers(centers: Any, name: str) -> np.ndarray:
    """Return a copy, as K x D finite floats."""
    return check_array(_from_torch(centers), dtype=KEPT_DTYPES[:2], order="C", copy=True, input_name=name)


def float_type(values: np.ndarray) -> type:
    return np.float32 if values.dtype is torch.float32 or values.dtype == np.float32 else np.float64


def _from_torch(values: Any) -> Any:
    values = dense(SparseRows.of(values)) if is_sparse(values) else values  # centers or weights
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()

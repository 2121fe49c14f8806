"""The n nearest centers, against differences in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from kmeans_lit.core.evaluate import nearest
from kmeans_lit.core.evaluate.nearest import nearest_centers
from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.state import TrainingState


def model_of(centers, cosine=False):
    zeros = torch.zeros(centers.shape[1], dtype=torch.float64)
    state = TrainingState.__new__(TrainingState)
    state.centers = torch.from_numpy(centers)
    return Model(Scaler(zeros, zeros + 1, zeros, 1.0, False, cosine), state, "torch")


def assert_exact(points, centers, n):
    found, squares = nearest_centers(model_of(centers), torch.from_numpy(points), n)
    true = cdist(points.astype(float), centers.astype(float), "sqeuclidean")
    np.testing.assert_array_equal(found, true.argsort(1, kind="stable")[:, :n])
    np.testing.assert_allclose(squares, np.sort(true, 1)[:, :n], rtol=1e-5)
    assert found.dtype == torch.int32 and squares.dtype == torch.float64


@pytest.mark.parametrize("n", [1, 2, 7, 60])
@pytest.mark.parametrize(("dtype", "far"), [("f4", 0), ("f4", 1e2), ("f4", 1e4), ("f8", 1e4), ("f8", 1e10)])
def test_tight_clusters_at_any_distance_from_the_origin(dtype, far, n, monkeypatch):
    monkeypatch.setattr(nearest, "CPU_TILE_CELLS", 2**12)
    rng = np.random.default_rng(0)
    places = far * rng.standard_normal((3, 9))
    points, centers = (
        (places[np.arange(rows) % 3] + rng.normal(0, 0.1, (rows, 9))).astype(dtype) for rows in (700, 60)
    )
    assert_exact(points, centers, n)


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 3), st.integers(0, 30))
def test_ties_go_to_the_lower_number(seed, k, width, rows):
    rng = np.random.default_rng(seed)
    points, centers = (rng.integers(-2, 3, (count, width)).astype("f4") for count in (rows, k))
    assert_exact(points, centers, int(rng.integers(1, k + 1)))


def test_a_setting_that_rounds_products_changes_nothing():
    points, centers = np.split(np.random.default_rng(0).normal(3, 1, (600, 64)).astype("f4"), [400])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert_exact(points, centers, 5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_under_cosine_a_zero_row_is_at_right_angles_to_all():
    model = model_of(np.array([[0.6, 0.8], [0, 1], [1, 0]], "f4"), cosine=True)
    found, squares = nearest_centers(model, model.points(torch.tensor([[0.0, 0], [5, 0]])), 3)
    assert found.tolist() == [[0, 1, 2], [2, 0, 1]]
    np.testing.assert_allclose(model.distances(squares), [[1, 1, 1], [0, 0.4, 1]], atol=1e-6)

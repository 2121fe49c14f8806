import numpy as np
import pytest
import sklearn.cluster
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans_lit import KMeans
from tests.support import blobs


@pytest.mark.parametrize("batch_size", [37, 500, None])
@pytest.mark.parametrize("tol", [None, 0.0, 1e-2])
def test_matches_scikit_learn_from_the_same_centers(batch_size, tol):
    rows = np.random.default_rng(0).permutation(blobs(900, 4, 6, spread=4)[0])
    theirs = sklearn.cluster.KMeans(9, init=rows[:9], tol=1e-4 if tol is None else tol).fit(rows)
    ours = KMeans(9, init=rows[:9], algorithm="lloyd", tol=tol, batch_size=batch_size).fit(rows)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-5)
    assert ours.n_iter_ == theirs.n_iter_
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)


def test_repairs_an_empty_cluster_as_scikit_learn_does():
    rows = blobs(500, 2, 4, spread=3)[0]
    start = np.r_[rows[::170], [[1e3, 1e3]]]
    theirs = sklearn.cluster.KMeans(4, init=start, max_iter=1).fit(rows)
    ours = KMeans(4, init=start, algorithm="lloyd", max_iter=1, batch_size=64).fit(rows)
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-5)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_integer_weights_equal_repeated_rows(seed):
    rng = np.random.default_rng(seed)
    rows, weights = rng.standard_normal((80, 2)), rng.integers(0, 4, 80)
    options = {"init": rows[weights > 0][:4], "algorithm": "lloyd"}
    weighted = KMeans(4, **options).fit(rows, sample_weight=weights)
    repeated = KMeans(4, **options).fit(rows.repeat(weights, axis=0))
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-6)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_, rel=1e-6)


def test_cosine_is_spherical_k_means():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((400, 5)) * rng.uniform(0.1, 100, (400, 1))
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    centers = units[:4]
    for _ in range(100):
        sums = np.eye(4)[(units @ centers.T).argmax(1)].T @ units
        centers = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    ours = KMeans(4, init=rows[:4], algorithm="lloyd", distance="cosine", tol=0).fit(rows)
    np.testing.assert_allclose(ours.cluster_centers_, centers, atol=1e-6)
    np.testing.assert_allclose(ours.transform(rows), 1 - units @ centers.T, atol=1e-6)
    assert ours.inertia_ == pytest.approx(2 * (1 - (units @ centers.T).max(1)).sum(), rel=1e-6)

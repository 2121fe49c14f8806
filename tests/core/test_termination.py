"""Under defaults every fit ends by itself, with a row in every cluster."""

import os
from unittest.mock import Mock

import numpy as np
import pytest
import sklearn.cluster
import torch
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.core.evaluate import repair
from kmeans_lit.core.lloyd import Lloyd
from kmeans_lit.errors import UserError
from tests.support import blobs, brute_force, inertia, stock_trainer, train

CASES = int(os.environ.get("PROPERTY_CASES", 120))
NO_LIMIT = 10**6
algorithms = pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])


def small_table(seed):
    """Return rows, weights, and the estimator's options, with K from 1 to the number of distinct rows."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 150), rng.integers(1, 6)
    rows = [
        rng.normal(size=shape),
        rng.integers(-2, 3, shape).astype(float),
        rng.standard_cauchy(shape),
        rng.lognormal(0, 4, shape),
        1.7e9 * rng.integers(0, 2, (shape[0], 1)) + rng.integers(0, 90, shape),
    ][rng.integers(5)]
    rows = rows[rng.integers(len(rows), size=rng.integers(1, 300))] if rng.random() < 0.5 else rows
    rows = (rows * (rng.random((len(rows), 1)) > rng.choice([0, 0.3, 0.9]))).astype(rng.choice(["f4", "f8"]))
    weights = [np.ones(len(rows)), rng.integers(0, 4, len(rows)), rng.lognormal(0, 3, len(rows))][rng.integers(3)]
    rows[0], weights[0], cosine = rows[0] + (not rows[0].any()), weights[0] or 1, rng.random() < 0.3
    counted = rows[weights > 0].astype(float)
    if cosine:
        counted = counted[counted.any(1)]
        counted = (counted / np.linalg.norm(counted, axis=1, keepdims=True)).round(5)
    distinct = len(np.unique(counted + 0.0, axis=0))
    k = distinct if rng.random() < 0.25 else rng.integers(1, distinct + 1)
    options = {"n_clusters": k, "distance": "cosine" if cosine else "euclidean", "random_state": seed}
    if rng.random() < 0.5:  # as if the table were large
        options |= {"sample_size": k, "batch_size": int(rng.integers(20, 100))}
    return rows, weights, options | {"algorithm": rng.choice(["minibatch", "lloyd"], p=[0.8, 0.2]).item()}


@pytest.mark.parametrize("first", range(0, CASES, 20))
def test_any_small_table_ends_by_itself_with_k_clusters_and_their_true_inertia(first):
    for seed in range(first, first + 20):
        rows, weights, options = small_table(seed)
        for limit in (NO_LIMIT, 1):
            model = KMeans(max_iter=limit, **options).fit(rows, sample_weight=weights)
            assert model.n_iter_ < 200 and len(set(model.labels_[weights > 0])) == model.n_clusters, seed
            if options["distance"] == "euclidean":
                true = weights @ brute_force(rows, model.cluster_centers_)[1]
                assert model.inertia_ == pytest.approx(true, rel=1e-5, abs=1e-24 * (weights @ rows**2).sum()), seed


@pytest.mark.parametrize("seed", [1151, 3315, 4533])
def test_centers_that_differ_by_rounding_leave_no_cluster_empty(seed):
    rows, weights, options = small_table(seed)
    model = KMeans(max_iter=1, **options).fit(rows, sample_weight=weights)
    assert len(set(model.labels_[weights > 0])) == model.n_clusters
    np.testing.assert_array_equal(model.labels_, model.predict(rows))


@pytest.mark.parametrize("seed", range(4))
def test_once_the_mini_batches_are_over_the_inertia_never_rises(seed, monkeypatch):
    met, end_pass = [], Lloyd.end_pass

    def recorded(method, state, budget):
        met.extend([inertia(rows, state.centers)] * (not met))
        end_pass(method, state, budget)
        met.append(inertia(rows, state.centers))

    rng = np.random.default_rng(seed)
    rows = (rng.standard_t(3, (3000, 2)) * (rng.random((3000, 1)) > 0.5)).astype(np.float32)
    monkeypatch.setattr(Lloyd, "end_pass", recorded)
    KMeans(150, sample_size=300, tol=0, max_iter=NO_LIMIT, random_state=seed).fit(rows)
    assert len(met) >= 3 and (np.diff(met) <= 1e-6 * met[0]).all()


def test_as_many_clusters_as_rows(tmp_path):
    rows = np.random.default_rng(0).normal(size=(100, 5))
    summary, model = train(tmp_path / "out", {"path": rows}, k=100), KMeans(100, random_state=0).fit(rows)
    assert (summary["sizes"], summary["inertia"]) == ([1] * 100, 0) and summary["epochs"] < 5
    assert len(set(model.labels_)) == 100 and model.inertia_ == 0 and model.n_iter_ < 5


def test_a_thousand_skewed_rows_among_zeros():
    rng = np.random.default_rng(0)
    rows = rng.lognormal(size=(100000, 3)) * (rng.random((100000, 1)) > 0.99)
    ours = KMeans(500, max_iter=NO_LIMIT, random_state=0).fit(rows)
    assert len(set(ours.labels_)) == 500 and ours.n_iter_ < 100
    assert inertia(rows, ours.cluster_centers_) <= sklearn.cluster.KMeans(500, random_state=0).fit(rows).inertia_


def mostly_copies():
    rng = np.random.default_rng(0)
    return rng.permutation(np.r_[np.zeros((20_000, 2)), rng.normal(size=(60, 2)).repeat(3, 0)])


@algorithms
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 1}])
def test_a_limit_leaves_no_cluster_empty(tmp_path, algorithm, limit):
    rows, options = mostly_copies(), {"algorithm": algorithm, "sample_size": 200}
    summary = train(tmp_path / "out", {"path": rows, "batch_size": 5000}, options, limit, k=50)
    labels = brute_force(rows, KMeansModule.load_from_checkpoint(tmp_path / "out/model.ckpt").centers)[0]
    np.testing.assert_array_equal(np.load(tmp_path / "out/labels.npy"), labels)
    assert summary["sizes"] == np.bincount(labels).tolist() and min(summary["sizes"]) > 0
    assert len(set(KMeans(50, max_iter=1, **options).fit_predict(rows))) == 50
    for data in (KMeansDataModule(rows, batch_size=5000), DataLoader(torch.from_numpy(rows), 5000)):
        stock_trainer(**limit).fit(module := KMeansModule(50, **options), data)
        assert len(module(rows).unique()) == 50


@algorithms
def test_five_far_rows_that_the_sample_misses(algorithm):
    rows = blobs(300_000, 4, 5)[0]
    rows[np.random.default_rng(1).choice(300_000, 5)] = np.random.default_rng(0).standard_normal((5, 4)) * 1e4
    ours = KMeans(10, algorithm=algorithm, random_state=0).fit(rows)
    assert ours.inertia_ <= 1.001 * sklearn.cluster.KMeans(10, random_state=0).fit(rows).inertia_


@pytest.mark.parametrize("k", [8, 16])
def test_directions_that_differ_only_by_the_rounding_of_float32(k):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(3, 3))[rng.integers(0, 3, 60)] * rng.uniform(1, 9, (60, 1))).astype(np.float32)
    assert len(set(KMeans(k, distance="cosine", random_state=0).fit_predict(rows))) == k


def test_a_zero_row_does_not_fill_a_cluster_under_cosine(tmp_path):
    rows, given = np.array([[0, 0], [1, 0], [0, 1], [1, 0.1]]), np.array([[-1.0, -1], [1, 0], [0, 1]])
    np.save(tmp_path / "given.npy", given)
    train(
        tmp_path / "out",
        {"path": rows},
        {"init": str(tmp_path / "given.npy"), "distance": "cosine"},
        {"max_epochs": 1},
        k=3,
    )
    for labels in (
        np.load(tmp_path / "out/labels.npy"),
        KMeans(3, init=given, distance="cosine", max_iter=1).fit_predict(rows),
    ):
        assert len(set(labels[1:])) == 3


def test_too_few_distinct_rows_are_counted_truly_in_a_large_input():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 16))[rng.integers(200, size=50_000)]
    with pytest.raises(UserError, match="the 200 distinct rows"):
        stock_trainer().fit(KMeansModule(300), KMeansDataModule(rows))


@pytest.mark.parametrize(("options", "most"), [({"max_iter": 1}, 8), ({"algorithm": "lloyd", "tol": 0.1}, 12)])
def test_hundreds_of_empty_clusters_are_filled_in_a_few_passes(options, most, monkeypatch):
    rows = np.r_[np.indices((30, 30)).reshape(2, -1).T, np.zeros((20_000, 2))].astype(np.float32)
    monkeypatch.setattr(repair, "evaluate", census := Mock(wraps=repair.evaluate))
    model = KMeans(800, sample_size=3200, random_state=0, **options).fit(rows)
    assert len(set(model.labels_)) == 800 and model.n_iter_ + census.call_count <= most

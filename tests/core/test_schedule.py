"""The planned schedule: its update, its budget, and its inertia beside e-means's."""

import numpy as np
import pytest
import sklearn.cluster
import torch
from faiss.contrib.e_means import NumpyEmeans
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.step import PointBatch
from kmeans_lit.kernels import TiledAssigner
from kmeans_lit.parallel.distributed import World
from tests.support import brute_force, inertia, stock_trainer


def embeddings(count, width=48):
    """Return rows in neighborhoods of unequal size, with a falling spectrum."""
    rng = np.random.default_rng(0)
    places = rng.normal(size=(2000, width))[rng.choice(2000, count, p=rng.dirichlet(np.ones(2000)))]
    return ((places + 0.7 * rng.normal(size=places.shape)) / np.sqrt(1 + np.arange(width) / 8)).astype(np.float32)


ROWS, UNSEEN = np.split(embeddings(30_000), [20_000])
K = 400


@given(st.integers(0, 2**31), st.floats(0, 1))
def test_a_step_follows_the_formulas_of_the_docs(seed, rate):
    rng = np.random.default_rng(seed)
    rows, weights, counts = rng.normal(size=(30, 3)), rng.uniform(0.1, 2, 30), rng.uniform(0.5, 50, 8)
    centers, axes = rng.normal(size=(2, 8, 3))
    running = RunningStats(*(torch.tensor(part) for part in (counts, axes, np.zeros((8, 3)))))
    batch = PointBatch(torch.tensor(rows), torch.tensor(weights), TiledAssigner, World())
    moved = torch.tensor(centers)
    running.ema_update(TrainingState(moved, None, False), batch.step_totals(batch.kernel(moved), running.axes), rate)
    labels = brute_force(rows, centers)[0]
    for j in range(8):
        mass, gaps = weights[labels == j], rows[labels == j] - centers[j]
        keep = 1 - min(rate, 2 * mass.sum() / counts[j])
        count = keep * counts[j] + mass.sum()
        spread = (mass * (gaps @ axes[j])) @ gaps / np.linalg.norm(axes[j])
        np.testing.assert_allclose(moved[j], centers[j] + mass @ gaps / count, atol=1e-12)
        np.testing.assert_allclose(running.axes[j], keep * axes[j] + spread, atol=1e-12)


@pytest.mark.parametrize("epochs", [1, 2, 5])
def test_epoch_for_epoch_the_inertia_is_below_that_of_e_means(epochs):
    ours = KMeans(K, max_iter=epochs, random_state=0).fit(ROWS).cluster_centers_
    theirs = NumpyEmeans(ROWS.shape[1], K, nepochs=epochs, seed=0).train(ROWS)[0]
    assert inertia(ROWS, ours) < inertia(ROWS, theirs) and inertia(UNSEEN, ours) < inertia(UNSEEN, theirs)


def test_the_default_takes_about_ten_passes_and_a_smaller_tol_spends_the_limit():
    usual, long = (KMeans(K, random_state=0, **options).fit(ROWS) for options in ({}, {"tol": 0, "max_iter": 25}))
    assert 8 <= usual.n_iter_ <= 12 and long.n_iter_ == 25 and long.inertia_ < usual.inertia_


def test_a_fit_cools_for_its_max_steps(request):
    def fit():
        stock_trainer(max_steps=30).fit(module := KMeansModule(K), KMeansDataModule(ROWS))
        return inertia(ROWS, module.centers)

    planned = fit()
    request.getfixturevalue("max_steps_interrupts")
    assert planned < 0.995 * fit()


@pytest.mark.parametrize("batch_size", [100, 1000, 10_000])
def test_a_plain_loader_of_any_batch_size_comes_near_the_estimator(batch_size):
    module, loader = KMeansModule(K, sample_size=4000), DataLoader(torch.from_numpy(ROWS).split(batch_size), None)
    stock_trainer(max_epochs=10).fit(module, loader)
    assert inertia(ROWS, module.centers) < 1.01 * KMeans(K, random_state=0).fit(ROWS).inertia_


@pytest.mark.parametrize("count", [2500, 6000])
def test_clusters_of_a_few_rows_keep_their_centers_between_them(count):
    ours, theirs = (kind(1024, random_state=0).fit(ROWS[:count]) for kind in (KMeans, sklearn.cluster.KMeans))
    assert ours.inertia_ < theirs.inertia_


def test_clusters_of_a_few_distinct_rows_end_below_scikit_learns():
    rows = np.random.default_rng(0).integers(6, size=(100_000, 4)).astype(np.float32)
    distinct, counts = np.unique(rows, axis=0, return_counts=True)
    theirs = sklearn.cluster.KMeans(1024, random_state=0).fit(distinct, sample_weight=counts)
    assert KMeans(1024, random_state=0).fit(rows).inertia_ < theirs.inertia_


def test_a_cloud_that_shrinks_ends_no_worse_than_with_minibatch_k_means():
    rows = np.random.default_rng(0).normal(size=(50_000, 16)) * np.linspace(3, 0.2, 50_000)[:, None]
    found = []
    for model in (KMeans(50, random_state=0), sklearn.cluster.MiniBatchKMeans(50, random_state=0)):
        for chunk in np.split(rows, 50):
            model.partial_fit(chunk)
        found.append(inertia(rows, model.cluster_centers_))
    assert found[0] <= found[1]

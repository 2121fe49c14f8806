import numpy as np
import pytest
import sklearn.cluster
import torch

from kmeans_lit import KMeans
from kmeans_lit.config import DataConfig
from kmeans_lit.core.init.seeding import draw, greedy_kmeans_plus_plus, random_rows
from kmeans_lit.io import open_builtin
from tests.support import blobs, brute_force, inertia, shared

SIPU = {"s1": 8.91762e12, "s3": 1.68898e13, "a1": 1.21463e10, "a3": 2.89384e10, "unbalance": 2.14492e11, "r15": 108.619}


def true_means(rows, truth):
    return np.stack([rows[truth == cluster].mean(0) for cluster in np.unique(truth)])


def finds_all(centers, means):
    return len(set(brute_force(centers, means)[0])) == len(set(brute_force(means, centers)[0])) == len(means)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_blobs_never_end_in_a_local_optimum(init):
    rows = open_builtin(DataConfig("blobs")).features.array
    best = sklearn.cluster.KMeans(4, n_init=20, random_state=0).fit(rows).inertia_
    for seed in range(10):
        assert KMeans(4, init=init, random_state=seed).fit(rows).inertia_ == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("name", SIPU)
def test_finds_every_cluster_of_the_sipu_sets(name):
    rows, truth = (np.loadtxt(shared(f"sipu/{name}.{part}.gz")) for part in ("data", "labels0"))
    means = true_means(rows, truth)
    for seed in range(2):
        model = KMeans(len(means), random_state=seed).fit(rows)
        assert finds_all(model.cluster_centers_, means) and model.inertia_ <= 1.001 * SIPU[name]


def test_the_stream_alone_escapes_a_bad_start():
    rows, truth = blobs(20_000, 16, 40)
    model = KMeans(40, init=rows[:40], relocate=True).fit(
        rows
    )  # all in the first cluster, and given, so there is no search
    assert finds_all(model.cluster_centers_, true_means(rows, truth))


@pytest.mark.parametrize("seed", range(6))
def test_outliers_that_the_sample_misses_get_their_own_centers(seed):
    rows = blobs(20_000, 4, 5)[0]
    rows[:5] = np.random.default_rng(seed).standard_normal((5, 4)) * 1e4
    ours = KMeans(10, sample_size=1000, random_state=0).fit(rows)
    assert ours.inertia_ <= 1.001 * sklearn.cluster.KMeans(10, random_state=0).fit(rows).inertia_


def test_a_small_sample_still_beats_scikit_learn():
    rows = blobs(20_000, 24, 300, spread=4)[0].astype(np.float32)
    theirs = sklearn.cluster.KMeans(100, random_state=0).fit(rows)
    ours = KMeans(100, sample_size=2000, random_state=0).fit(rows)
    assert inertia(rows, ours.cluster_centers_) < inertia(rows, theirs.cluster_centers_)


@pytest.mark.parametrize("seeding", [greedy_kmeans_plus_plus, random_rows])
def test_seeds_are_distinct_rows(seeding):
    rows = torch.arange(12.0).repeat_interleave(torch.tensor([500] + [1] * 11))[:, None]
    centers = seeding(rows, torch.ones(len(rows), dtype=torch.float64), 12, np.random.default_rng(0))
    assert sorted(centers.flatten().tolist()) == list(range(12))


def test_draws_follow_the_masses_past_two_to_the_24():
    masses = torch.zeros(2**24 + 3)
    masses[5], masses[-1] = 1, 3
    rows, counts = draw(masses, 4000, np.random.default_rng(0)).unique(return_counts=True)
    assert rows.tolist() == [5, 2**24 + 2] and counts[0] == pytest.approx(1000, abs=100)

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn.cluster
import torch
from sklearn.datasets import load_digits, load_iris, load_wine
from threadpoolctl import threadpool_info, threadpool_limits

from kmeans_lit import KMeans, MiniBatchKMeans
from kmeans_lit.core.devices import threads_for
from kmeans_lit.core.init import start
from kmeans_lit.core.init.hartigan import Partition
from kmeans_lit.core.init.lockstep import Lockstep, plain_numpy
from kmeans_lit.core.init.small_search import search_small
from kmeans_lit.kernels import TINY_WORK
from tests.support import ROOT, blobs


def random_problem(seed, count, cosine):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, 3))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True) if cosine else rows, rng.uniform(0.1, 1, count), rng


def inertia_of(rows, weights, labels, cosine=False):
    total = 0.0
    for members in labels == np.unique(labels)[:, None]:
        center = np.average(rows[members], 0, weights[members])
        total += weights[members] @ np.square(rows[members] - center / (np.linalg.norm(center) if cosine else 1)).sum(1)
    return total


def best_single_move(rows, weights, labels, k, cosine=False):
    moved = (np.where(np.arange(len(rows)) == row, to, labels) for row, to in np.ndindex(len(rows), k))
    return min(inertia_of(rows, weights, other, cosine) for other in moved)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_polishing_leaves_no_move_that_pays(seed, cosine):
    rows, weights, rng = random_problem(seed, 40, cosine)
    partition = Partition(rows, weights, rng.permutation(40) % 5, 5, cosine).polish()
    reached = inertia_of(rows, weights, partition.labels, cosine)
    assert partition.inertia == pytest.approx(reached, rel=1e-10) and len(set(partition.labels)) == 5
    assert best_single_move(rows, weights, partition.labels, 5, cosine) >= reached * (1 - 1e-10)


@pytest.mark.parametrize("cosine", [False, True])
def test_each_run_in_lockstep_ends_at_a_fixed_point_and_knows_its_inertia(cosine):
    rows, weights, rng = random_problem(0, 300, cosine)
    runs = Lockstep(rows[None], weights[None], cosine, rng)
    with plain_numpy():
        ended = list(zip(*runs.descend(runs.seeds(5, 4), 1e-14), strict=True))
    assert len(ended) == 5
    for inertia, centers in ended:
        squares = np.square(rows[:, None] - centers).sum(2)
        assert inertia == pytest.approx(weights @ squares.min(1), rel=1e-7)
        assert inertia == pytest.approx(inertia_of(rows, weights, squares.argmin(1), cosine), rel=1e-7)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_fit_finds_the_best_of_all_partitions(seed, distance):
    rows, weights, _ = random_problem(seed, 8, cosine := distance == "cosine")
    partitions = (np.array([0, *rest]) for rest in itertools.product(range(3), repeat=7))
    best = min(inertia_of(rows, weights, labels, cosine) for labels in partitions)
    model = KMeans(3, distance=distance, random_state=seed).fit(rows, sample_weight=weights)
    assert model.inertia_ == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize(("load", "k"), [(load_iris, 3), (load_iris, 8), (load_wine, 8), (load_digits, 10)])
def test_one_fit_is_worth_ten_restarts(load, k, init):
    rows = load().data
    ours, theirs = (
        np.mean([library(k, init=init, n_init=10, random_state=seed).fit(rows).inertia_ for seed in range(5)])
        for library in (KMeans, sklearn.cluster.KMeans)
    )
    assert ours <= theirs * (1 + 1e-9)


def test_more_clusters_than_a_small_search_takes_are_polished_too():
    rows, k = random_problem(0, 60, False)[0], start.SMALL_K + 1
    model = KMeans(k, random_state=0).fit(rows)
    assert best_single_move(rows, np.ones(60), model.labels_, k) >= model.inertia_ * (1 - 1e-6)


@pytest.mark.parametrize(("gap", "measured"), [(1e1, True), (1e4, True), (1e8, False)])
def test_tight_clusters_far_apart_are_found_or_left_to_the_kernels(gap, measured):
    rng, truth = np.random.default_rng(0), np.arange(200) % 4
    rows = 0.05 * rng.standard_normal((200, 2)) + np.array([[0, 0], [0, 1], [gap, 0], [gap, 1]])[truth]
    found = search_small(torch.from_numpy(rows), torch.ones(200).double(), 4, "k-means++", False, rng, 1000)
    assert (found is not None) == measured
    assert KMeans(4, random_state=0).fit(rows).inertia_ == pytest.approx(inertia_of(rows, np.ones(200), truth))


def test_restarts_that_agree_end_the_search_sooner(monkeypatch):
    rounds, swaps = [], Lockstep.swaps
    monkeypatch.setattr(Lockstep, "swaps", lambda *args: rounds.append(1) or swaps(*args))
    KMeans(4, random_state=0).fit(blobs(400, 8, 4)[0])
    assert len(rounds) == 1
    KMeans(12, random_state=0).fit(random_problem(0, 400, False)[0])
    assert len(rounds) > 3


def test_numpy_gets_its_threads_back():
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        KMeans(3).fit(load_iris().data)
        assert threadpool_info() == before


def in_new_threads(call, count=1):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda _: call(), range(count)))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with threadpool_limits(2):
        yield
    torch.set_num_threads(before)


def test_fits_that_overlap_leave_all_thread_limits_as_they_were(two_threads):
    rows, before = load_iris().data, threadpool_info()
    found = in_new_threads(lambda: (KMeans(3, random_state=0).fit(rows).inertia_, torch.get_num_threads()), 24)
    assert set(found) == {(found[0][0], 2)}
    assert threadpool_info() == before and in_new_threads(torch.get_num_threads) == [2]


def test_a_limit_around_a_fit_ends_with_its_block(two_threads):
    before = torch.__config__.parallel_info()
    with threadpool_limits(1):
        KMeans(3).fit(load_iris().data)
    assert torch.__config__.parallel_info() == before and in_new_threads(torch.get_num_threads) == [2]


def test_only_tiny_work_is_kept_on_one_thread(two_threads):
    for work, threads in ((TINY_WORK, 1), (TINY_WORK + 1, 2)):
        with threads_for(work):
            assert torch.get_num_threads() == threads


def test_a_first_small_fit_loads_no_compiler_and_no_scores():
    fit = "import sys, numpy, kmeans_lit; kmeans_lit.KMeans(3).fit(numpy.random.rand(150, 4))"
    script = f"{fit}; assert not {{'numba', 'torchmetrics', 'matplotlib'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_small_input_takes_one_batch_unless_its_centers_are_given():
    rows = blobs(5000, 4, 3)[0]
    searched, given = (MiniBatchKMeans(3, init=init, n_init=1).fit(rows) for init in ("k-means++", rows[::2000]))
    assert searched.n_steps_ == searched.n_iter_ and given.n_steps_ > given.n_iter_

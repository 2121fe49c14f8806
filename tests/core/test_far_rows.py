"""A few rows that outweigh all the others, which the sample is likely to miss."""

import numpy as np
import pytest
import sklearn.cluster
import torch
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansModule, MiniBatchKMeans
from kmeans_lit.core.batch import Batch
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.stats import DatasetStats
from kmeans_lit.errors import UserError
from tests.support import brute_force, inertia, stock_trainer


def far_rows(count=30, width=4):
    rows = np.random.default_rng(0).normal(size=(150_000, width))
    rows[:count] *= 3000
    return rows, np.ones(len(rows))


def heavy_rows():
    rows, weights = far_rows(0)
    weights[::15_000] = 1e7
    return rows, weights


def rows_between_two_groups():
    rows, weights = far_rows(0)
    rows[10:, 0] += np.where(np.arange(len(rows) - 10) % 2, 1e4, -1e4)
    rows[:10] *= 1000
    return rows, weights


CASES = {
    "far": (far_rows, 60),
    "many and wide": (lambda: far_rows(100, 24), 150),
    "more than the centers": (far_rows, 20),
    "heavy": (heavy_rows, 60),
    "between": (rows_between_two_groups, 40),
}


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_under_any_limit_the_inertia_is_about_scikit_learns_or_less(name, passes):
    (rows, weights), k = CASES[name][0](), CASES[name][1]
    theirs = sklearn.cluster.KMeans(k, max_iter=passes, random_state=0).fit(rows, sample_weight=weights)
    ours = KMeans(k, max_iter=passes, random_state=0).fit(rows, sample_weight=weights)
    assert weights @ brute_force(rows, ours.cluster_centers_)[1] < 1.05 * theirs.inertia_


def test_one_pass_of_lloyd_or_of_a_plain_loader_gives_them_centers_too():
    rows = np.random.default_rng(1).permutation(far_rows()[0])
    theirs = sklearn.cluster.KMeans(60, max_iter=1, random_state=0).fit(rows).inertia_
    stock_trainer(max_epochs=1).fit(module := KMeansModule(60), DataLoader(torch.from_numpy(rows).split(5000), None))
    assert inertia(rows, module.centers) < 1.05 * theirs
    assert KMeans(60, algorithm="lloyd", max_iter=1, random_state=0).fit(rows).inertia_ < 1.2 * theirs


@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
@pytest.mark.parametrize(("dtype", "value"), [("f4", 1e20), ("f8", 1e20), ("f8", 1e80), ("f8", 1e150)])
def test_a_stream_takes_a_value_whose_square_overflows_float32(kind, dtype, value):
    chunks, model = np.random.default_rng(0).normal(size=(4, 500, 3)).astype(dtype), kind(5, random_state=0)
    chunks[1, 7, 2] = value
    for chunk in chunks:
        model.partial_fit(chunk)
    rows = np.concatenate(chunks)
    assert inertia(rows, model.cluster_centers_) < 1.1 * sklearn.cluster.KMeans(4).fit(np.delete(rows, 507, 0)).inertia_


@pytest.mark.parametrize("options", [{}, {"init": np.eye(5, 3)}], ids=["seeded", "given"])
def test_a_chunk_that_is_refused_leaves_the_stream_as_it_was(options):
    first, second, third = np.random.default_rng(0).normal(size=(3, 500, 3))
    spared, tried = (KMeans(5, random_state=0, **options).partial_fit(first) for _ in range(2))
    second[7, 2] = 1e200
    with pytest.raises(UserError, match="too large"):
        tried.partial_fit(second)
    np.testing.assert_array_equal(tried.partial_fit(third).cluster_centers_, spared.partial_fit(third).cluster_centers_)


@pytest.mark.parametrize("twins", [2, 3, 8])
@pytest.mark.parametrize("lure", ["splits", "outliers"])
def test_a_far_group_keeps_its_last_center(twins, lure):
    """Its centers each look useless beside the others, and its rows do not come again to show otherwise."""
    rng, k = np.random.default_rng(0), 20
    rows = rng.normal(size=(12_000, 2))
    rows[:twins] = 1e5 + rng.normal(size=(twins, 2))
    if lure == "outliers":
        rows[400:500:10] *= 1000
    batches = torch.from_numpy(rows).float().split(400)
    fitter = Fitter(Hyperparameters(k=k, init=batches[0][:k], relocate=True, sample_size=400))
    stats = DatasetStats(len(rows), len(rows), torch.zeros(2).double(), torch.ones(2).double(), shuffled=True)
    fitter.start(stats, lambda size: (batches[0], torch.ones(400, dtype=torch.float64)))
    for batch in batches[1:]:
        fitter.step(Batch(batch), budget=Budget(len(batches)))
    assert (fitter.model.centers[:, 0] > 9e4).sum() == 1

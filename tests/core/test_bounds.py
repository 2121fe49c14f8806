"""Size bounds, against a linear program, and on inputs that are hard to split."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.sparse import eye, kron, vstack
from scipy.spatial.distance import cdist
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.data import batch_plan
from kmeans_lit.errors import UserError
from kmeans_lit.variants.bounds import flow
from kmeans_lit.variants.bounds import transport as kernel
from kmeans_lit.variants.bounds.transport import transport
from tests.support import blobs, brute_force, stock_trainer


def cheapest(costs, masses, least, most):
    """Return the least cost of any way to share out the rows, from a linear program."""
    rows, k = costs.shape
    sizes, bounds = kron(np.ones((1, rows)), eye(k)), np.repeat([most, -least], k)
    return linprog(costs.ravel(), vstack([sizes, -sizes]), bounds, kron(eye(rows), np.ones((1, k))), masses).fun


def assert_within(labels, k, least, most):
    sizes = np.bincount(labels, minlength=k)
    assert len(sizes) == k and max(1, least) <= sizes.min() and sizes.max() <= most


def lopsided(rows, seed=0):
    """Return rows sorted by group, in groups of very different sizes and spreads."""
    rng = np.random.default_rng(seed)
    groups = np.sort(rng.choice(6, rows, p=[0.5, 0.3, 0.1, 0.05, 0.04, 0.01]))
    return rng.uniform(-10, 10, (6, 3))[groups] + rng.standard_normal((rows, 3)) * (0.1 + groups[:, None] / 3)


@given(st.integers(0, 2**31), st.integers(2, 7), st.integers(0, 5), st.booleans(), st.booleans())
def test_the_flow_is_the_cheapest(seed, k, slack, tied, warm):
    rng = np.random.default_rng(seed)
    costs = rng.integers(0, 3, (30, k)).astype(float) if tied else rng.random((30, k)) * rng.lognormal(size=k)
    masses, options = rng.integers(0, 5, 30), np.tile(np.arange(k), (30, 1))
    least, most = max(0, masses.sum() // k - slack), -(-masses.sum() // k) + rng.integers(0, 3)
    sent, prices = transport(options, costs, masses, least, most, warm * rng.standard_normal(k))
    assert (sent.sum(1) == masses).all() and sent.min() >= 0 and least <= sent.sum(0).min() <= sent.sum(0).max() <= most
    assert (sent * costs).sum() == pytest.approx(cheapest(costs, masses, least, most), abs=1e-7)
    priced = costs + prices
    assert (priced - priced.min(1, keepdims=True))[sent > 0].max() < 1e-7


@pytest.mark.parametrize("seed", range(3))
def test_a_flow_finds_the_centers_that_rows_must_cross_to(seed):
    """Each group has six centers, so a row's four cheapest never lead out of it, and the groups' sizes differ."""
    rng = np.random.default_rng(seed)
    means = 4 * rng.standard_normal((5, 8))
    rows = (means[rng.choice(5, 600, p=[0.14, 0.17, 0.2, 0.23, 0.26])] + rng.standard_normal((600, 8))).astype("f4")
    centers = (means.repeat(6, 0) + 0.5 * rng.standard_normal((30, 8))).astype("f4")
    costs, masses = cdist(rows, centers, "sqeuclidean"), np.ones(600, np.int64)
    found = flow.cheapest_flow(
        torch.from_numpy(rows), masses, torch.from_numpy(centers), np.zeros(30), [costs.argmin(1)], flow.Bounds(19, 21)
    )
    assert found.masses @ found.squares == pytest.approx(cheapest(costs, masses, 19, 21), rel=0.01)


def test_copies_of_a_row_bid_as_one(monkeypatch):
    rng, auction, bidders = np.random.default_rng(0), kernel._auction, []
    monkeypatch.setattr(kernel, "_auction", lambda *given: bidders.append(len(given[0])) or auction(*given))
    costs, masses = rng.random((3, 5))[rng.integers(0, 3, 200)], rng.integers(0, 5, 200)
    least = masses.sum() // 5
    sent, _ = transport(np.tile(np.arange(5), (200, 1)), costs, masses, least, least + 1, np.zeros(5))
    assert bidders == [3] and (sent.sum(1) == masses).all() and sent.min() >= 0
    assert least <= sent.sum(0).min() <= sent.sum(0).max() <= least + 1
    assert (sent * costs).sum() == pytest.approx(cheapest(costs, masses, least, least + 1), abs=1e-7)


@pytest.mark.parametrize("far", [1e12, 1e18])
def test_rows_that_must_go_far_do_not_blur_the_others(far):
    costs, masses = np.random.default_rng(0).random((60, 6)), np.ones(60, np.int64)
    costs[:, 5] = far
    sent, _ = transport(np.tile(np.arange(6), (60, 1)), costs, masses, 10, 10, np.zeros(6))
    assert (sent.sum(0) == 10).all()
    taken = sent[:, 5] == 0  # which rows go far is lost in rounding
    assert (sent * costs)[taken].sum() == pytest.approx(cheapest(costs[taken, :5], masses[taken], 10, 10), rel=1e-4)


@given(
    st.integers(0, 2**31),
    st.integers(1, 12),
    st.sampled_from(["plain", "copies", "one row", "lattice", "far", "zeros"]),
    st.sampled_from(["equal", "near", "least", "most"]),
    st.sampled_from(["euclidean", "cosine"]),
    st.booleans(),
    st.booleans(),
)
def test_bounds_hold(seed, k, kind, tightness, distance, streamed, weighted):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 60))
    rows = lopsided(count := k * size + int(rng.integers(k)) * (tightness != "equal"), seed)
    if kind in ("copies", "one row", "zeros"):
        rows[rng.random(count) < (1 if kind == "one row" else 0.85)] = rows[0] * (kind != "zeros")
    rows = rows.round() if kind == "lattice" else rows + 1e9 * (kind == "far") * (rows[:, :1] > 0)
    assume(distance == "euclidean" or rows.any(1).sum() >= k)  # or else it is refused
    least, most = {"equal": (size, size), "near": (size, size + 1), "least": (size, None), "most": (None, size + 1)}[
        tightness
    ]
    weights = rng.lognormal(size=count) if weighted else None
    options = {"distance": distance, "sample_size": 3 * k if streamed else None, "random_state": seed}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_plan, "BATCH_BYTES", 2000 if streamed else 2**20)
        model = KMeans(k, min_size=least, max_size=most, **options).fit(rows, sample_weight=weights)
    assert_within(model.labels_, k, least or 1, most or count)
    if distance == "euclidean":
        squares = np.square(rows - model.cluster_centers_[model.labels_]).sum(1)
        assert model.inertia_ == pytest.approx(
            np.average(squares, weights=weights) * np.sum(weights if weighted else count)
        )


@pytest.mark.parametrize(("sample_size", "above"), [(None, 1e-5), (400, 0.01)])
def test_labels_and_centers_suit_each_other(sample_size, above, monkeypatch):
    monkeypatch.setattr(batch_plan, "BATCH_BYTES", 20_000)
    rows = lopsided(2000)
    model = KMeans(8, min_size=240, max_size=260, sample_size=sample_size, random_state=0).fit(rows)
    best = cheapest(cdist(rows, model.cluster_centers_, "sqeuclidean"), np.ones(len(rows)), 240, 260)
    assert best * (1 - 1e-9) <= model.inertia_ <= best * (1 + above)
    means = np.array([rows[model.labels_ == cluster].mean(0) for cluster in range(8)])
    assert np.square(rows - means[model.labels_]).sum() > 0.99 * model.inertia_
    unbounded = KMeans(8, random_state=0).fit(rows).cluster_centers_
    assert model.inertia_ < cheapest(cdist(rows, unbounded, "sqeuclidean"), np.ones(len(rows)), 240, 260) / 2


def test_copies_are_split_by_count_and_spare_the_other_rows():
    others = blobs(400, k=4, spread=0.1)[0]
    model = KMeans(40, min_size=100, max_size=100, random_state=0).fit(np.vstack([np.zeros((3600, 3)), others]))
    assert_within(model.labels_, 40, 100, 100)
    assert model.inertia_ < 1.1 * KMeans(4, random_state=0).fit(others).inertia_


def test_few_distinct_rows_take_fewer_flows_than_normal_ones(monkeypatch):
    rng, auction, bidders = np.random.default_rng(0), kernel._auction, []
    monkeypatch.setattr(kernel, "_auction", lambda *given: bidders.append(len(given[0])) or auction(*given))
    normal, model = rng.standard_normal((5000, 2)), KMeans(100, min_size=45, max_size=55, random_state=0)
    model.fit(normal)
    usual, rows = sum(bidders), normal[rng.integers(10, size=5000)]
    bidders.clear()
    assert_within(model.fit(rows).labels_, 100, 45, 55)
    np.testing.assert_allclose(model.cluster_centers_[model.labels_], rows)
    assert model.n_iter_ == 1 and len(bidders) <= 2 and sum(bidders) < usual / 4


def test_a_few_single_rows_among_copies_join_them_at_once():
    rng = np.random.default_rng(0)
    common, single = rng.standard_normal((10, 2)), rng.standard_normal((5, 2))
    model = KMeans(100, min_size=45, max_size=55, random_state=0).fit(np.vstack([common.repeat(500, 0), single]))
    assert_within(model.labels_, 100, 45, 55)
    assert model.n_iter_ <= 2 and model.inertia_ <= brute_force(single, common)[1].sum()


@pytest.mark.parametrize("order", [1, -1])
def test_a_sorted_stream_with_many_copies_comes_near_the_fit_in_memory(order, monkeypatch):
    rows = np.vstack([np.zeros((7000, 3)), blobs(3000, k=4)[0]])[::order]
    options = {"min_size": 450, "max_size": 550, "random_state": 0}
    whole = KMeans(20, **options).fit(rows)
    monkeypatch.setattr(batch_plan, "BATCH_BYTES", 20_000)
    streamed = KMeans(20, sample_size=2560, **options).fit(rows)
    assert_within(streamed.labels_, 20, 450, 550)
    assert streamed.inertia_ < 1.1 * whole.inertia_


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sample_without_a_direction_still_leads_to_the_rows_that_have_one():
    rows = np.vstack([np.zeros((998, 2)), [[0, 1], [0, 2]]])
    model = KMeans(1, min_size=2, distance="cosine", sample_size=3, random_state=0).fit(rows)
    np.testing.assert_allclose(model.cluster_centers_, [[0, 1]], atol=1e-6)


def test_bounds_that_do_not_bind_cost_nothing():
    rows = np.vstack([blobs()[0], [[300, 0, 0]]])
    free, bounded = KMeans(6, random_state=0).fit(rows), KMeans(6, max_size=200, random_state=0).fit(rows)
    assert bounded.inertia_ == pytest.approx(free.inertia_)


def test_given_centers_keep_their_numbers_and_new_rows_go_to_the_nearest():
    rows = np.arange(12.0)[:, None] ** 2
    model = KMeans(3, init=[[120], [0], [40]], min_size=4).fit(rows)
    assert model.labels_.tolist() == [1] * 4 + [2] * 4 + [0] * 4
    np.testing.assert_array_equal(model.predict(rows), brute_force(rows, model.cluster_centers_)[0])


def test_a_refit_from_more_rows_than_the_sample_keeps_its_clusters():
    rows, bounds = np.random.default_rng(0).standard_normal((20_000, 8)), {"min_size": 975, "max_size": 1025}
    first = KMeans(20, sample_size=len(rows), random_state=0, **bounds).fit(rows)
    again = KMeans(20, init=first.cluster_centers_, sample_size=2560, random_state=0, **bounds).fit(rows)
    assert again.inertia_ < 1.003 * first.inertia_ and np.mean(again.labels_ == first.labels_) > 0.9


@pytest.mark.parametrize(("dtype", "far"), [("f4", 0), ("f8", 1e9)])
def test_a_rows_options_in_a_flow_are_its_cheapest_centers(dtype, far):
    rng = np.random.default_rng(0)
    rows, centers = ((rng.normal(size=(n, 4)) + far * rng.integers(2, size=(n, 1))).astype(dtype) for n in (600, 700))
    prices = rng.normal(size=700)
    costs = np.square(rows[:, None].astype(float) - centers).sum(2) + prices
    options = flow._cheapest(torch.from_numpy(rows), torch.from_numpy(centers), prices)
    np.testing.assert_array_equal(options, costs.argsort(1)[:, : flow.OPTIONS])


def test_the_module_labels_its_fitted_rows():
    rows, module = lopsided(1000), KMeansModule(5, min_size=200)
    stock_trainer().fit(module, data := KMeansDataModule(rows))
    expected = KMeans(5, min_size=200, random_state=0).fit(rows).labels_
    np.testing.assert_array_equal(module.fitted_labels(data), expected)
    (loaded := KMeansModule(5, min_size=200, sample_size=300)).load_state_dict(module.state_dict())
    assert_within(loaded.fitted_labels(KMeansDataModule(rows)), 5, 200, 200)
    with pytest.raises(UserError, match="Use a KMeansDataModule"):
        stock_trainer().fit(module, DataLoader(torch.from_numpy(rows), 100))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 26}, "hold 104 rows, and there are 100 to fit. Set it to at most 25"),
        ({"max_size": 24}, "hold 96 rows, and there are 100 to fit. Set it to at least 25"),
        ({"min_size": 30, "max_size": 20}, "min_size=30 is above model.max_size=20"),
        ({"min_size": 0.2}, "whole number"),
        ({"min_size": 5, "algorithm": "lloyd"}, "no size bounds"),
    ],
)
def test_impossible_bounds_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        KMeans(4, **options).fit(lopsided(100))

"""Seeding in two levels, and routing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.core.init.seeding import two_level_seeds
from kmeans_lit.core.routing import TOLERATED_MISSES, first_router, regroup
from kmeans_lit.core.step import PointBatch
from kmeans_lit.kernels import TiledAssigner
from kmeans_lit.kernels.cpu import NumbaAssigner
from kmeans_lit.parallel.distributed import World
from tests.support import blobs, brute_force, stock_trainer, train

K = 1100
ROWS = blobs(16_000, 16, 60, spread=2)[0].astype(np.float32)


@pytest.mark.parametrize("options", [{}, {"distance": "cosine"}, {"kernel": "torch", "max_iter": 3}])
def test_routing_costs_little_inertia_and_labels_stay_exact(options):
    routed, exact = (KMeans(K, routing=routing, random_state=0, **options).fit(ROWS) for routing in ("auto", "off"))
    assert routed.module_.model.state.router and not exact.module_.model.state.router
    assert routed.inertia_ < 1.005 * exact.inertia_ and len(set(routed.labels_)) == K
    points = routed.module_.model.points(torch.from_numpy(ROWS))
    np.testing.assert_array_equal(routed.labels_, brute_force(points, routed.module_.model.state.centers)[0])


def test_training_scores_a_small_share_of_the_centers(monkeypatch):
    scored = []

    def counting(call):
        def counted(assigner, rows, *rest, **options):
            routes, each = assigner.routes, len(assigner.centers)
            each = each if routes is None else len(routes.anchors) + routes.probes * routes.members.shape[1]
            scored.append(len(rows) * each)
            return call(assigner, rows, *rest, **options)

        return counted

    for name in ("assign", "step_totals"):
        monkeypatch.setattr(NumbaAssigner, name, counting(getattr(NumbaAssigner, name)))
    rows = np.random.default_rng(0).standard_normal((100_000, 3), np.float32)
    model = KMeans(10_000, max_iter=3, random_state=0).fit(rows)
    assert len(set(model.labels_)) == 10_000 and 1 < sum(scored) / (len(rows) * 10_000) < 1.4  # 1 is the labelling


def test_routing_is_given_up_where_rows_have_no_neighborhoods():
    rows = np.random.default_rng(0).standard_normal((6000, 64), np.float32)
    assert KMeans(1024, max_iter=1, random_state=0).fit(rows).module_.model.state.router is None


@pytest.mark.parametrize("steps", [3, 13])
@pytest.mark.usefixtures("max_steps_interrupts")
def test_a_routed_fit_resumes_to_the_same_bits(tmp_path, steps):
    whole = KMeansModule(K)
    stock_trainer(max_epochs=4).fit(whole, KMeansDataModule(ROWS))
    train(tmp_path / "out", {"path": ROWS}, trainer={"max_steps": steps, "max_epochs": 4}, k=K, logger="none")
    train(tmp_path / "out", {"path": ROWS}, trainer={"max_epochs": 4}, k=K, logger="none", resume=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/centers.npy"), whole.centers)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([1, 40, 1500]))
def test_every_center_is_in_one_group_of_bounded_size(seed, distinct):
    rng = np.random.default_rng(seed)
    centers = torch.from_numpy(rng.standard_cauchy((distinct, 2)).astype("f4")[np.arange(1500) % distinct])
    sample = PointBatch(centers + 0.5, None, TiledAssigner, World())
    if (router := first_router(centers, sample, TOLERATED_MISSES, rng)) is not None:
        routes = router.routes
        assert sorted(routes.members[routes.members >= 0].tolist()) == list(range(1500))
        assert routes.members.shape[1] <= 26 and (routes.members[:, 0] >= 0).all()


@pytest.mark.parametrize("k", [300, 900])
def test_two_levels_give_k_distinct_seeds_even_from_as_many_rows(k):
    rows = torch.from_numpy(ROWS[::17][:900].copy())
    seeds = two_level_seeds(
        rows, torch.ones(900, dtype=torch.float64), k, TiledAssigner, False, np.random.default_rng(0)
    )
    assert seeds.shape == (k, 16) and len(seeds.unique(dim=0)) == k


@pytest.mark.parametrize("k", [256, 1024])
def test_two_levels_give_each_far_row_a_seed_though_its_group_is_too_large_to_take_whole(k):
    rng = np.random.default_rng(0)
    far = 1000 * rng.normal(size=(30, 8))
    rows = torch.from_numpy(rng.permutation(np.concatenate([rng.normal(size=(60_000, 8)), far]))).float()
    for _ in range(3):
        seeds = two_level_seeds(rows, torch.ones(len(rows), dtype=torch.float64), k, NumbaAssigner, False, rng, 2)
        assert brute_force(far, seeds.numpy())[1].max() < 1


def test_routing_does_not_spoil_given_centers():
    best = KMeans(K, routing="off", tol=0, random_state=0).fit(ROWS)
    fits = [KMeans(K, init=best.cluster_centers_, random_state=seed).fit(ROWS) for seed in range(40)]
    assert any(fit.module_.model.state.router for fit in fits)
    assert max(fit.inertia_ for fit in fits) < 1.0002 * best.inertia_


@pytest.mark.parametrize("count", [0, 20])
def test_a_batch_of_few_rows_does_not_lower_the_probes(count):
    rows = torch.from_numpy(ROWS)
    centers, sample = rows[::14].contiguous(), PointBatch(rows, None, TiledAssigner, World())
    router = replace(first_router(centers, sample, TOLERATED_MISSES, np.random.default_rng(0)), probes=3)
    regrouped = regroup(router, centers, replace(sample, points=centers[:count]))
    assert regrouped.probes >= 3

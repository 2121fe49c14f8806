import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.core.stats import Moments
from kmeans_lit.data import loader
from kmeans_lit.data.batch_plan import BatchPlan, permute
from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import ArrayMatrix, FileMatrix, StackedMatrix, positions
from kmeans_lit.parallel.distributed import World
from tests.support import blobs, stock_trainer


@given(st.integers(1, 3000), st.integers(0, 99))
def test_permute_is_a_permutation(count, seed):
    assert sorted(permute(np.arange(count), count, (seed,))) == list(range(count))


def test_permute_is_uniform():
    firsts = np.bincount([permute(np.arange(1), 10, (seed,))[0] for seed in range(2000)])
    assert firsts.min() > 150 and firsts.max() < 250


@given(st.integers(1, 20_000), st.none() | st.integers(200, 3000), st.booleans(), st.integers(1, 5))
def test_a_pass_counts_every_row_once_in_the_same_batches_for_any_team(rows, batch_size, mixed, size):
    plan, seen = BatchPlan.choose(rows, 4, 3, batch_size, mixed, gpu=False, seed=0), []
    for step in range(len(plan)):
        shares = [positions(*plan.ranges(step, World(rank, size))) for rank in range(size)]
        seen.append(np.concatenate(shares))
        assert list(seen[-1]) == positions(*plan.ranges(step, World())).tolist() and len(seen[-1]) <= plan.batch_size
    assert sorted(np.concatenate(seen)) == list(range(rows))


@given(st.lists(st.integers(1, 900), min_size=1, max_size=60), st.integers(1, 3000), st.booleans(), st.integers(1, 5))
def test_lanes_count_every_row_once_and_give_a_group_to_one_process_in_order(groups, batch_size, mixed, size):
    rows = sum(groups)
    plan = BatchPlan.choose(rows, 4, 3, max(batch_size, rows // 40), mixed, False, 0, 2, tuple(groups))
    seen = [[positions(*plan.ranges(step, World(rank, size))) for step in range(len(plan))] for rank in range(size)]
    for step, shares in enumerate(zip(*seen, strict=True)):
        batch = np.sort(np.concatenate(shares)).tolist()
        assert batch == positions(*plan.ranges(step, World())).tolist() and 0 < len(batch) <= plan.batch_size
        if plan.lanes:
            by_lane = np.concatenate([share[plan.in_lane_order(share)] for share in shares])
            assert list(by_lane) == list(np.take(batch, plan.in_lane_order(np.array(batch))))
    by_process = [np.concatenate(steps) for steps in seen]
    assert sorted(np.concatenate(by_process)) == list(range(rows))
    for mine in by_process if plan.lanes else []:
        group = np.searchsorted(np.cumsum(groups), mine, side="right")
        assert np.take(groups, np.unique(group)).sum() == len(mine)
        assert (np.diff(mine[np.argsort(group, kind="stable")]) > 0).all()


@pytest.mark.parametrize(("rows", "k"), [(10**5, 4096), (10**9, 10), (10**9, 10**5)])
def test_the_default_batches_on_cpus_are_the_same_for_any_team(rows, k):
    for groups in (), (rows // 100,) * 100:
        assert len({BatchPlan.choose(rows, 768, k, None, True, False, 0, size, groups) for size in (1, 2, 32)}) == 1


def test_a_batch_draws_on_the_whole_input():
    plan = BatchPlan.choose(10**9, 768, 1024, None, mixed=True, gpu=False, seed=0)
    assert np.histogram(positions(*plan.ranges(7, World())), 10, (0, 10**9))[0].all()


@given(st.lists(st.integers(0, 50), max_size=12, unique=True), st.lists(st.integers(0, 50), max_size=4))
def test_shards_read_as_one(edges, cuts):
    rows, edges = np.arange(100).reshape(50, 2), np.sort(edges).astype(int)[: len(edges) // 2 * 2]
    stacked = StackedMatrix([ArrayMatrix(shard) for shard in np.split(rows, sorted(cuts))])
    np.testing.assert_array_equal(stacked.read(edges[::2], edges[1::2]), rows[positions(edges[::2], edges[1::2])])


def test_a_file_that_shrinks_is_named(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(12))
    with pytest.raises(UserError, match="rows became shorter"):
        FileMatrix(tmp_path / "rows", (2, 2), np.dtype("f4")).read(np.array([0]), np.array([2]))


@given(st.integers(2, 298), st.sampled_from([0, 1e9]))
def test_moments_merge_and_skip_gaps(cut, offset):
    rng = np.random.default_rng(cut)
    rows = np.where(rng.random((300, 3)) < 0.3, np.nan, rng.standard_normal((300, 3)) + offset)
    moments = Moments.of(torch.from_numpy(rows[:cut]), gaps=True) + Moments.of(torch.from_numpy(rows[cut:]), gaps=True)
    np.testing.assert_allclose(moments.mean, np.nanmean(rows, 0), rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(moments.squares / moments.weight, np.nanvar(rows, 0), rtol=1e-6)


def test_kept_streamed_and_worker_read_batches_give_the_same_bits(tmp_path, monkeypatch):
    rows = blobs(5000, 4, 8, spread=4)[0]
    for number, shard in enumerate(np.split(rows, [700, 701, 3000])):
        np.save(tmp_path / f"part-{number * 5}.npy", shard)

    def centers(data, **options):
        module = KMeansModule(8, sample_size=100)
        stock_trainer(max_epochs=3).fit(module, KMeansDataModule(data, batch_size=600, **options))
        return module.centers

    kept = centers(rows)
    monkeypatch.setattr(loader, "KEPT_BYTES", 0)
    assert torch.equal(centers(tmp_path), kept) and torch.equal(centers(tmp_path, workers=2), kept)

"""Steps that rank the centers in their principal axes."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansModule
from kmeans_lit.core.step import PointBatch
from kmeans_lit.core.subspace import choose_subspace
from kmeans_lit.kernels import cpu
from kmeans_lit.parallel.distributed import World
from tests.support import brute_force, stock_trainer

K = 200  # too few for int8, so that a subspace pays on every CPU
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(12_000, 128)).astype(np.float32)
ROWS = (NOISE * 0.8 ** np.arange(128) @ np.linalg.qr(RNG.normal(size=(128, 128)))[0]).astype(np.float32)


def subspace_of(estimator):
    return estimator.module_.model.state.method.subspace


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_rows_with_leading_axes_get_a_subspace_that_costs_no_inertia(distance):
    assert subspace_of(KMeans(K, distance=distance, random_state=0).partial_fit(ROWS)) is not None
    ours, plain = (KMeans(K, distance=distance, routing=way, random_state=0).fit(ROWS) for way in ("auto", "off"))
    assert ours.inertia_ < 1.005 * plain.inertia_
    if distance == "euclidean":
        np.testing.assert_array_equal(ours.labels_, brute_force(ROWS, ours.cluster_centers_)[0])


def test_rows_without_leading_axes_get_none_and_nor_does_routing_off():
    noise = torch.from_numpy(NOISE)
    assert choose_subspace(noise[:K] / 3, None, PointBatch(noise, None, cpu.NumbaAssigner, World())) is None
    assert subspace_of(KMeans(K, routing="off", random_state=0).partial_fit(ROWS)) is None


def test_far_and_heavy_rows_outside_the_subspace_keep_their_own_centers():
    rows, weights = ROWS.copy(), np.ones(len(ROWS))
    rows[:5] += 300 * NOISE[:5]
    rows[5:10], weights[5:10] = rows[5:10] + 0.1 * NOISE[5:10], 1e7
    ours, plain = (
        KMeans(K, routing=way, max_iter=2, random_state=0).fit(rows, sample_weight=weights) for way in ("auto", "off")
    )
    assert ours.inertia_ < 1.02 * plain.inertia_


def test_a_batch_too_small_to_judge_by_leaves_the_subspace_as_it_was():
    rows = torch.from_numpy(ROWS)
    before = choose_subspace(rows[:K], None, PointBatch(rows, None, cpu.NumbaAssigner, World()))
    assert choose_subspace(rows[:K], None, PointBatch(rows[:50], None, cpu.NumbaAssigner, World()), before) is before


def test_a_fit_in_a_subspace_resumes_to_the_same_bits_on_other_threads(tmp_path):
    loader, threads = DataLoader(torch.from_numpy(ROWS), batch_size=1000), torch.get_num_threads()
    whole, resumed = (KMeansModule(K, seed=0, sample_size=3000) for _ in range(2))
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    stock_trainer(max_epochs=4, callbacks=[saving], enable_checkpointing=True).fit(whole, loader)
    assert KMeansModule.load_from_checkpoint(tmp_path / "epoch=0.ckpt").model.state.method.subspace is not None
    try:
        torch.set_num_threads(3)
        stock_trainer(max_epochs=4).fit(resumed, loader, ckpt_path=tmp_path / "epoch=0.ckpt")
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(whole.centers, resumed.centers)

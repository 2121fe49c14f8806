"""Steps that rank the centers in their principal axes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

from kmeans_lit import KMeans, KMeansModule
from kmeans_lit.core.step import PointBatch
from kmeans_lit.core.subspace import choose_subspace
from kmeans_lit.kernels import cpu
from kmeans_lit.kernels.torch import TiledAssigner
from kmeans_lit.parallel.distributed import World
from tests.processes import finish
from tests.support import brute_force, inertia, stock_trainer

K = 200  # too few for int8, so that a subspace pays on every CPU
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(12_000, 128)).astype(np.float32)
ROWS = (NOISE * 0.8 ** np.arange(128) @ np.linalg.qr(RNG.normal(size=(128, 128)))[0]).astype(np.float32)
ON_TWO_PROCESSES = """
from tests.core.test_subspace import fit_unequal_shares
fit_unequal_shares()
"""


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


@pytest.mark.parametrize("kernel", [cpu.NumbaAssigner, TiledAssigner])  # which a tiny batch gets
def test_a_batch_too_small_to_judge_by_leaves_the_subspace_as_it_was(kernel):
    rows = torch.from_numpy(ROWS)
    before = choose_subspace(rows[:K], None, PointBatch(rows, None, cpu.NumbaAssigner, World()))
    assert choose_subspace(rows[:K], None, PointBatch(rows[:50], None, kernel, World()), before) is before


class UnequalShares(IterableDataset):
    """From the seventh step on, one process has no rows. The subspace is chosen again at the eighth."""

    def __init__(self, short):
        self.short = short

    def __iter__(self):
        batches = torch.from_numpy(ROWS).split(750)
        return iter(batches[:6] if distributed.get_rank() == self.short else batches[6:])


def fit_unequal_shares():
    for short in range(2):
        module, trainer = KMeansModule(K, seed=0, sample_size=3000), stock_trainer(devices=2, max_epochs=2)
        trainer.fit(module, DataLoader(UnequalShares(short), None))
        torch.save([module.centers, module.model.state.method.subspace.basis], f"{short}-{trainer.global_rank}.pt")


def test_two_processes_agree_on_the_subspace_when_one_has_no_rows(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(ON_TWO_PROCESSES)
    finish(start("script.py"))
    alone = KMeans(K, routing="off", max_iter=2, random_state=0).fit(ROWS).inertia_
    for short in range(2):
        first, second = (torch.load(f"{short}-{rank}.pt") for rank in range(2))
        assert all(map(torch.equal, first, second))
        assert inertia(ROWS, first[0]) < 1.05 * alone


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

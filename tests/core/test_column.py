"""Fits of one column, in memory and streamed, against the textbook dynamic program."""

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule, MiniBatchKMeans, Quantizer, kmeans
from kmeans_lit.core import column
from tests.gpu.simulated_cuda import on_the_card, simulated_cuda
from tests.support import inertia, stock_trainer

VALUES = np.random.default_rng(0).standard_t(3, (600, 2))
WEIGHTS = np.arange(600.0) % 4


def least_inertia(values, weights, k):
    values, weights = np.sort(values), weights[np.argsort(values)]
    masses, sums, squares = (np.r_[0, np.cumsum(weights * values**power)] for power in range(3))
    masses, sums, squares = (totals - totals[:, None] for totals in (masses, sums, squares))
    errors = np.where(masses >= 0, squares - sums**2 / masses.clip(1e-9), np.inf)
    best = errors[0]
    for _ in range(1, k):
        best = (best[:, None] + errors).min(0)
    return best[-1]


@pytest.mark.parametrize("k", [1, 5, 40])
@pytest.mark.parametrize("sample_size", [None, 50])
@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_an_estimator_finds_the_optimum_in_ascending_order(estimator, sample_size, k):
    model = estimator(k, sample_size=sample_size, random_state=0).fit(VALUES[:, :1], sample_weight=WEIGHTS)
    assert model.inertia_ == pytest.approx(least_inertia(VALUES[:, 0], WEIGHTS, k), rel=1e-9)
    assert (np.diff(model.cluster_centers_[:, 0]) > 0).all() and model.n_iter_ <= 2


@pytest.mark.parametrize("sample_size", [None, 50])
def test_parts_of_one_column_are_each_solved(sample_size):
    quantizer = Quantizer(12, parts=2, sample_size=sample_size, random_state=0).fit(VALUES, sample_weight=WEIGHTS)
    np.testing.assert_allclose(quantizer.errors_, [least_inertia(part, WEIGHTS, 12) for part in VALUES.T], rtol=1e-6)
    assert (np.diff(quantizer.codebooks_[..., 0]) > 0).all()


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
@pytest.mark.parametrize("kind", ["normal", "lognormal", "far codes"])
def test_a_stream_comes_near_the_optimum_in_two_reads_and_flat_memory(kind, order, monkeypatch):
    monkeypatch.setattr(column, "MOST_KEPT", 2**16)
    rows, kept = np.random.default_rng(0).standard_normal((200_000, 1)), []
    rows = np.exp(rows) if kind == "lognormal" else rows
    if kind == "far codes":
        rows[::50_000], rows[7::50_000] = 1e15, -1e6

    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            method = module.model and module.model.state.method
            kept.append(sum(part.shape[1] for part in getattr(method, "parts", [])))

    module, trainer = KMeansModule(16, sample_size=2000), stock_trainer(max_epochs=9, callbacks=[Watch()])
    trainer.fit(module, DataLoader(torch.from_numpy(np.sort(rows, 0) if order == "sorted" else rows), 10_000))
    assert np.square(rows - module.centers.numpy().T).min(1).sum() <= kmeans(rows, 16).inertia * (1 + 1e-5)
    assert trainer.current_epoch == 2 and 0 < max(kept) <= 2**16


def test_a_stream_that_may_not_end_still_moves_its_centers():
    module, rows = KMeansModule(8, sample_size=100), torch.from_numpy(np.sort(VALUES[:, :1], 0))
    stock_trainer(max_steps=11).fit(module, DataLoader(rows, 50))
    assert inertia(rows[:550], module.centers) < 1.3 * kmeans(rows[:550], 8).inertia


@pytest.mark.parametrize("steps", [5, 17, 39])
def test_a_sorted_stream_that_is_stopped_in_its_first_pass_has_centers_for_its_rows_so_far(steps):
    class Stop(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == steps

    module, rows = KMeansModule(8, sample_size=100), torch.from_numpy(np.sort(VALUES[:, :1], 0))
    stock_trainer(max_epochs=5, callbacks=[Stop()]).fit(module, DataLoader(rows, 15))
    seen = rows[: 15 * steps]
    assert inertia(seen, module.centers) <= 1.5 * least_inertia(seen[:, 0].numpy(), np.ones(len(seen)), 8)


def test_a_sorted_file_that_is_cut_short_keeps_the_centers_of_its_fair_sample():
    module, rows = KMeansModule(4, sample_size=200), np.linspace(0, 1, 20_000)[:, None]
    rows[0] = -30  # which the sample misses, and the first batch meets
    stock_trainer(max_steps=2).fit(module, KMeansDataModule(rows, batch_size=100))
    np.testing.assert_allclose(module.centers[:, 0], [1 / 8, 3 / 8, 5 / 8, 7 / 8], atol=0.1)


@pytest.mark.parametrize("kind", ["standard_normal", "standard_cauchy"])
def test_a_large_sample_gives_a_start_near_its_own_optimum(kind):
    rows = getattr(np.random.default_rng(0), kind)((20_000, 1))
    rows = rows.clip(*np.quantile(rows, [0.001, 0.999]))  # so that no row which the sample misses is alone
    module = KMeansModule(16, sample_size=19_990)
    stock_trainer(max_steps=1).fit(module, KMeansDataModule(rows, batch_size=100))
    assert inertia(rows, module.centers) < 1.005 * kmeans(rows, 16).inertia


def test_a_fit_resumes_in_its_first_pass(tmp_path):
    def fit(steps, path=None):
        module, trainer = KMeansModule(9, sample_size=50), stock_trainer(max_steps=steps, max_epochs=5)
        trainer.fit(module, KMeansDataModule(VALUES[:, :1], batch_size=100), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module

    assert fit(3).model.state.method.count == 300
    assert torch.equal(fit(-1, tmp_path / "last.ckpt").centers, fit(-1).centers)


def test_a_simulated_gpu_finds_the_optimum_too():
    module, data = KMeansModule(9, sample_size=50, kernel="torch"), KMeansDataModule(VALUES[:, :1], batch_size=100)
    with simulated_cuda():
        stock_trainer(max_epochs=5, **on_the_card()).fit(module, data)
    assert inertia(VALUES[:, :1], module.centers) == pytest.approx(least_inertia(VALUES[:, 0], np.ones(600), 9))

"""Centers that the user gives are refined, and keep their numbers."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansModule
from tests.support import blobs, brute_force, stock_trainer, train

COLUMN, GIVEN = np.array([[0.0], [0], [1], [1], [10], [10], [20], [20]]), np.array([[0.0], [1], [15]])


def test_a_local_optimum_is_kept_unless_relocation_is_asked_for(tmp_path):
    np.save(tmp_path / "given.npy", GIVEN)
    train(tmp_path / "kept", {"path": COLUMN}, {"init": str(tmp_path / "given.npy")}, k=3)
    np.testing.assert_array_equal(np.load(tmp_path / "kept/centers.npy"), GIVEN)
    np.testing.assert_array_equal(KMeans(3, init=GIVEN).partial_fit(COLUMN).cluster_centers_, GIVEN)
    assert sorted(KMeans(3, init=GIVEN, relocate=True).fit(COLUMN).cluster_centers_.flat) == [0.5, 10, 20]


@pytest.mark.parametrize("sample_size", [None, 1000])
def test_a_refit_on_next_months_rows_keeps_the_numbers(sample_size):
    rows = np.random.default_rng(0).permutation(blobs(20_000, 4, 12, spread=2)[0])
    given = KMeans(20, algorithm="lloyd", random_state=0).fit(rows[:10_000]).cluster_centers_
    labels = KMeans(20, init=given, sample_size=sample_size).fit_predict(rows[10_000:])
    before = brute_force(rows[10_000:], given)[0]
    assert [np.bincount(labels[before == cluster]).argmax() for cluster in range(20)] == list(range(20))


def test_only_the_center_without_a_row_moves():
    centers = KMeans(4, init=[[0], [1], [1e6], [15]]).fit(COLUMN).cluster_centers_.flatten().tolist()
    assert centers[:2] == [0, 1] and sorted(centers[2:]) == [10, 20]


def test_a_second_fit_from_a_loader_is_a_fresh_fit_from_those_centers():
    rows = torch.from_numpy(blobs(900, 2, 3, spread=0.1)[0])
    stock_trainer().fit(again := KMeansModule(3), DataLoader(rows + 1.7e9, 300))
    fresh = KMeansModule(3, init=again.centers)
    for module in (again, fresh):
        stock_trainer().fit(module, DataLoader(rows, 300))
    assert torch.equal(again.centers, fresh.centers) and again(rows).bincount().tolist() == [300] * 3


def test_one_pass_of_an_unsized_loader_moves_the_center_without_a_row():
    rows = torch.from_numpy(np.random.default_rng(0).normal([[0], [10], [20]] * 200))
    module = KMeansModule(3, init=[[0], [1e3], [20]], sample_size=30)
    stock_trainer(max_epochs=1).fit(module, (batch for batch in rows.split(30)))
    assert module(rows[:3]).tolist() == [0, 1, 2]

"""`balance`, judged by the sizes that brute force gives the centers."""

import json
import re
import shlex

import faiss
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.cluster import KMeans as PlainKMeans
from sklearn.preprocessing import normalize
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.cli import main
from kmeans_lit.errors import UserError
from tests.processes import TRAIN, finish
from tests.support import ROOT, brute_force, stock_trainer

K = 32


def uneven(rows=6000, width=8, seed=0):
    """Return rows in groups of very unequal size and spread, sorted by group."""
    rng = np.random.default_rng(seed)
    groups = np.sort(rng.choice(6, rows, p=np.array([32, 16, 8, 4, 2, 2]) / 64))
    spreads = np.array([0.1, 0.2, 0.5, 1, 1, 1.5])[groups, None]
    return (rng.normal(0, 3, (6, width))[groups] + spreads * rng.standard_normal((rows, width))).astype(np.float32)


def imbalance(rows, centers, weights=None):
    sizes = np.bincount(brute_force(rows, centers)[0], weights, len(centers))
    return len(sizes) * np.square(sizes / sizes.sum()).sum()


ROWS = uneven()
SHUFFLED = np.random.default_rng(0).permutation(ROWS)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_each_center_is_the_nearest_for_about_as_many_rows(distance):
    model = KMeans(K, balance=True, distance=distance, random_state=0).fit(ROWS)
    points = normalize(ROWS) if distance == "cosine" else ROWS
    np.testing.assert_array_equal(model.labels_, brute_force(points, model.cluster_centers_)[0])
    assert imbalance(points, model.cluster_centers_) < 1.1
    assert imbalance(points, PlainKMeans(K, random_state=0).fit(points).cluster_centers_) > 3


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 40), st.integers(8, 64), st.sampled_from([1e-6, 1, 1e6]))
def test_any_width_k_and_scale(seed, width, k, scale):
    rows = uneven(3000, width, seed) * scale
    assert imbalance(rows, KMeans(k, balance=True, random_state=seed).fit(rows).cluster_centers_) < 1.3


@pytest.mark.parametrize(("rows", "most"), [(SHUFFLED, 1.1), (ROWS, 1.3)], ids=["shuffled", "sorted"])
def test_from_a_loader(rows, most):
    module = KMeansModule(K, balance=True, sample_size=1000)
    stock_trainer().fit(module, DataLoader(torch.from_numpy(rows), 250))
    assert module.fitter.stopped and imbalance(rows, module.centers) < most


def test_a_sorted_loader_that_the_sample_holds_whole():
    module = KMeansModule(K, balance=True)
    stock_trainer().fit(module, DataLoader(torch.from_numpy(rows := uneven(20_000)), 500))
    assert module.model.state.passes == 2 and imbalance(rows, module.centers) < 1.15


@pytest.mark.parametrize("seed", range(2))
def test_small_batches_are_not_taken_for_a_drift(seed):
    module = KMeansModule(K, balance=True, seed=seed)
    stock_trainer().fit(module, DataLoader(torch.from_numpy(SHUFFLED), 64))
    assert module.model.state.passes > 2 and imbalance(ROWS, module.centers) < 1.1


def test_from_an_endless_stream():
    model, rows = KMeans(K, balance=True, random_state=0), np.random.default_rng(0).permutation(uneven(40_000))
    for part in np.split(rows, 100):
        model.partial_fit(part)
    assert imbalance(rows, model.cluster_centers_) < 1.2


def test_weights_count_as_rows():
    weights = np.where(ROWS[:, 0] > np.median(ROWS[:, 0]), 9.0, 1.0)
    centers = KMeans(K, balance=True, random_state=0).fit(ROWS, sample_weight=weights).cluster_centers_
    assert imbalance(ROWS, centers, weights) < 1.15 and imbalance(ROWS, centers) > 1.5


def test_given_centers_and_sparse_rows():
    plain = PlainKMeans(K, random_state=0).fit(ROWS).cluster_centers_
    assert imbalance(ROWS, KMeans(K, init=plain, balance=True).fit(ROWS).cluster_centers_) < 1.1
    assert imbalance(ROWS, KMeans(K, balance=True, random_state=0).fit(csr_array(ROWS)).cluster_centers_) < 1.1


def test_copies_of_a_row_waste_no_center():
    rows = np.concatenate([SHUFFLED, np.full((6000, 8), 20, np.float32)])
    centers = KMeans(K, balance=True, random_state=0).fit(rows).cluster_centers_
    assert imbalance(SHUFFLED, copies_aside := centers[centers.min(1) < 15]) < 1.2 and len(copies_aside) == K - 1


def test_an_index_finds_more_neighbors_in_as_many_rows():
    rows, queries = SHUFFLED[500:], SHUFFLED[:500]
    truth = faiss.knn(queries, rows, 10)[1]

    def recall(balance):
        quantizer = faiss.IndexFlatL2(rows.shape[1])
        quantizer.add(KMeans(K, balance=balance, random_state=0).fit(rows).cluster_centers_)
        index = faiss.IndexIVFFlat(quantizer, rows.shape[1], K)
        index.add(rows)
        index.nprobe, index.max_codes = K, 500
        return (index.search(queries, 10)[1][:, :, None] == truth[:, None]).any(1).mean()

    assert recall(True) > recall(False) + 0.2


def test_a_checkpoint_and_a_model_to_start_from_keep_it(tmp_path):
    module, trainer = KMeansModule(K, balance=True), stock_trainer(max_steps=3)
    trainer.fit(module, KMeansDataModule(ROWS))
    trainer.save_checkpoint(path := tmp_path / "cut.ckpt")
    assert KMeansModule(init=path).hparams["balance"] and not KMeansModule(init=path, balance=False).hparams["balance"]
    with pytest.raises(UserError, match="balance=True"):
        stock_trainer().fit(KMeansModule(K), KMeansDataModule(ROWS), ckpt_path=path)


@pytest.mark.parametrize("balance", [False, True])
def test_a_run_reports_the_imbalance_of_its_labels(balance, tmp_path, capsys):
    np.save(path := tmp_path / "rows.npy", ROWS)
    assert main(["train", f"data.path={path}", f"k={K}", f"model.balance={balance}", f"out={tmp_path}/out"]) == 0
    expected = imbalance(ROWS, np.load(tmp_path / "out/centers.npy"))
    assert json.loads((tmp_path / "out/summary.json").read_text())["imbalance"] == pytest.approx(expected, rel=1e-3)
    assert (f"Imbalance          {expected:.2f}" in capsys.readouterr().out) == balance == (expected < 1.1)


def test_bounds_on_a_balanced_model_name_the_way_out():
    stock_trainer(max_steps=1).fit(module := KMeansModule(K, balance=True), KMeansDataModule(ROWS))
    with pytest.raises(UserError, match=r"lift it with model\.balance=false"):
        KMeansModule(init=module, max_size=500)
    assert KMeansModule(init=module, max_size=500, balance=False).hparams["max_size"] == 500


@pytest.mark.parametrize("options", [{"algorithm": "lloyd"}, {"max_size": 500}, {"balance": "yes"}])
def test_refusals(options):
    with pytest.raises(UserError, match="balance"):
        KMeans(K, **{"balance": True} | options).fit(ROWS)


def test_the_pages_index_finds_the_nearest_rows(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", rows := uneven(20_000))
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/indexes.md").read_text(), re.DOTALL))
    finish(start(TRAIN, *shlex.split(blocks["bash"])[2:]))
    exec(blocks["python"], {})
    index, queries = faiss.read_index("vectors.faiss"), rows[::50] + np.float32(0.05)
    assert index.invlists.imbalance_factor() < 1.1
    assert np.mean(index.search(queries, 1)[1][:, 0] == brute_force(queries, rows)[0]) > 0.95


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_later_levels_take_only_the_rows_own_drift_for_drift(order):
    rows = torch.from_numpy(np.random.default_rng(0).permutation(uneven(30_000)) if order == "shuffled" else ROWS)
    module = KMeansModule(K, levels=3, balance=True, sample_size=500)
    stock_trainer(max_steps=11).fit(module, DataLoader(rows.split(500), None))
    assert {book.state.method.rows_drift for book in module.model.books} == {order == "sorted"}

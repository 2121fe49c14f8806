"""Sparse rows in Python, against float64 brute force on their dense copies."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn.cluster
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule, MiniBatchKMeans
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import TiledAssigner
from kmeans_lit.kernels.sparse import SparseRows
from kmeans_lit.kernels.sparse.assigner import SparseAssigner
from kmeans_lit.variants import sparse
from tests.support import brute_force, inertia, stock_trainer, topics

ROWS, TRUTH = topics()
DENSE = ROWS.toarray()
BEST = inertia(DENSE, [DENSE[topic == TRUTH].mean(0) for topic in range(5)])


def messy(csr):
    """Each entry in two parts and beside an explicit zero, in falling order of column, with 64-bit indices."""
    coo = csr.tocoo()
    values = np.r_[coo.data - 1, np.ones(coo.nnz), np.zeros(coo.nnz)]
    rows, columns = np.tile(coo.row, 3), np.r_[coo.col, coo.col, coo.col[::-1]]
    order = np.lexsort((-columns, rows))
    return sp.csr_array((values[order], columns[order].astype(np.int64), 3 * csr.indptr.astype(np.int64)), csr.shape)


def spread_out(csr, width):
    step = width // csr.shape[1]
    return sp.csr_array((csr.data, step * csr.indices, csr.indptr), (csr.shape[0], width)), np.s_[
        : step * csr.shape[1] : step
    ]


FORMS = {
    "csr matrix": sp.csr_matrix,
    "csc": sp.csc_array,
    "coo": sp.coo_matrix,
    "lil": sp.lil_array,
    "messy": messy,
    "messy coo": lambda csr: messy(csr).tocoo(),
    "integers": lambda csr: csr.astype(np.uint8),
    "torch coo": lambda csr: torch.tensor(DENSE).to_sparse(),
    "torch csr": lambda csr: torch.tensor(DENSE).to_sparse_csr(),
    "torch csc": lambda csr: torch.tensor(DENSE).to_sparse_csc(),
}


@pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits_and_is_left_as_it_was(form):
    rows = FORMS[form](ROWS)
    before = rows.data.copy() if form.startswith("messy") else None
    model, plain = (KMeans(5, random_state=0).fit(each) for each in (rows, ROWS))
    np.testing.assert_array_equal(model.cluster_centers_, plain.cluster_centers_)
    np.testing.assert_array_equal(model.module_(rows), plain.labels_)
    assert model.inertia_ == pytest.approx(BEST)
    assert before is None or (rows.data == before).all()


def test_a_frame_of_sparse_columns_is_sparse_rows_with_names():
    frame = pd.DataFrame(DENSE).add_prefix("word").astype(pd.SparseDtype(float, 0))
    model, plain = (KMeans(5, random_state=0).fit(each) for each in (frame, ROWS))
    np.testing.assert_array_equal(model.cluster_centers_, plain.cluster_centers_)
    np.testing.assert_array_equal(model.predict(frame), plain.labels_)
    assert model.feature_names_in_.tolist() == frame.columns.tolist()
    assert KMeans(2).fit(pd.DataFrame({"sparse": [0, 2, 10, 12]})).inertia_ == 4


@given(st.integers(0, 2**32), st.sampled_from(["euclidean", "cosine"]), st.sampled_from(["minibatch", "lloyd"]))
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_answer_is_that_of_brute_force(seed, distance, algorithm):
    rng = np.random.default_rng(seed)
    count, width, k = rng.integers(8, 80), rng.integers(1, 30), rng.integers(1, 8)
    dense = rng.standard_normal((count, width)) * (rng.random((count, width)) < rng.uniform(0.1, 0.6))
    dense[0, 0] = 1
    dense *= 10.0 ** rng.choice([-25, 0, 0, 25])
    dense[:, -1] += rng.choice([0, 0, 1e7]) * abs(dense).max() * (distance == "euclidean")
    rows, weights = sp.csr_array(dense), np.r_[1, rng.integers(0, 4, count - 1)]
    model = KMeans(k, distance=distance, algorithm=algorithm, random_state=0).fit(rows, sample_weight=weights)
    with np.errstate(invalid="ignore"):
        distances = np.nan_to_num(cdist(dense, model.cluster_centers_, distance), nan=1)
    close = {"rtol": 1e-9, "atol": 1e-14 * (distance == "cosine")}
    np.testing.assert_allclose(distances[np.arange(count), model.labels_], distances.min(1), **close)
    np.testing.assert_array_equal(model.predict(rows), model.labels_)
    np.testing.assert_allclose(model.transform(rows), distances, **close)
    labels, nearest = model.nearest(rows, k)
    np.testing.assert_allclose(nearest, np.sort(distances), **close)
    np.testing.assert_allclose(nearest, np.take_along_axis(distances, labels, 1), **close)
    errors = weights @ (2 * distances.min(1) if distance == "cosine" else distances.min(1) ** 2)
    np.testing.assert_allclose(
        [model.inertia_, -model.score(rows, sample_weight=weights)], errors, 1e-9, 1e3 * close["atol"]
    )


@given(st.integers(0, 2**32))
def test_the_kernel_breaks_ties_and_totals_as_the_dense_one_does(seed):
    rng = np.random.default_rng(seed)
    rows, centers = (rng.integers(-2, 3, (n, 9)) * (rng.random((n, 9)) < 0.5) * 1.0 for n in (50, rng.integers(1, 9)))
    prepared, weights = (
        map(torch.tensor, (centers, rng.integers(-3, 4, centers.shape) * 1.0)),
        torch.tensor(rng.random(50)),
    )
    centers, axes = prepared
    ours = SparseAssigner(centers).assign(SparseRows.of(sp.csr_array(rows)), weights)
    torch.testing.assert_close(ours, TiledAssigner(centers).assign(torch.tensor(rows), weights))
    np.testing.assert_array_equal(ours.labels, brute_force(rows, centers)[0])
    prices = torch.tensor(rng.integers(-3, 4, len(centers)) * 1.0)
    ours = SparseAssigner(centers, prices=prices).step_totals(SparseRows.of(sp.csr_array(rows)), weights, axes)
    np.testing.assert_array_equal(
        ours.labels, (((rows[:, None] - centers.numpy()) ** 2).sum(2) + prices.numpy()).argmin(1)
    )
    dense = TiledAssigner(centers, prices=prices).step_totals(torch.tensor(rows), weights, axes)
    torch.testing.assert_close(ours, dense)


@pytest.mark.parametrize("options", [{}, {"distance": "cosine"}, {"sample_size": 300}, {"n_clusters": 130}], ids=str)
def test_sparse_and_dense_copies_give_the_same_quality(options):
    rows = topics(2000, 200, 20)[0].astype(np.float32)
    model = KMeans(**{"n_clusters": 20} | options, random_state=0)
    assert model.fit(rows).inertia_ < 1.01 * model.fit(rows.toarray()).inertia_
    assert model.fit(rows).cluster_centers_.dtype == model.transform(rows).dtype == np.float32


@pytest.mark.parametrize("width", [60, 20_000])
def test_lloyd_from_given_centers_is_scikit_learns(width):
    rows = spread_out(ROWS, width)[0]
    options = {"init": rows[:7].toarray() + 0.01 * np.eye(7, width), "algorithm": "lloyd", "n_init": 1}
    ours, theirs = (kind(7, **options).fit(rows) for kind in (KMeans, sklearn.cluster.KMeans))
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-5)


@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans])
def test_a_sorted_stream_finds_every_topic_whose_columns_come_late(kind):
    (rows, used), model = spread_out(ROWS, 20_000), kind(5, random_state=0)
    for start in range(0, 600, 60):
        model = pickle.loads(pickle.dumps(model.partial_fit(rows[start : start + 60])))
    assert (
        -model.score(rows)
        == pytest.approx(inertia(DENSE, model.cluster_centers_[:, used]))
        == pytest.approx(BEST, 0.02)
    )


def test_leaving_empty_columns_out_of_a_step_changes_no_center(monkeypatch):
    rows, found = spread_out(ROWS, 20_000)[0], []
    for narrowing_cells in (0, 2**60):
        monkeypatch.setattr(sparse, "LEAST_CELLS", narrowing_cells)
        model = KMeans(5, init=rows[::120].toarray())
        for start in range(0, 600, 60):
            model.partial_fit(rows[start : start + 60])
        found.append(model.cluster_centers_)
    np.testing.assert_allclose(*found, atol=1e-6)


def test_a_million_columns_are_never_filled_in():
    rows, used = spread_out(ROWS, 2**20)
    KMeans(2, random_state=0).fit(ROWS)
    tracemalloc.start()
    model = KMeans(2, random_state=0).fit(rows)
    distances, peak = model.transform(rows), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(distances, cdist(DENSE, model.cluster_centers_[:, used]))
    assert peak < 300e6  # dense rows would take 5 GB


def test_callable_starts_and_too_few_distinct_rows():
    model = MiniBatchKMeans(5, init=lambda rows, k, random_state: rows[::120].toarray()).fit(ROWS)
    assert model.inertia_ == pytest.approx(BEST)
    for rows, distinct in ((ROWS[[0, 1, 599] * 9], 3), (sp.csr_array((9, 4)), 1)):
        with pytest.warns(ConvergenceWarning, match=rf"\({distinct}\)"):
            assert KMeans(5, random_state=0).fit(rows).inertia_ == 0


def test_an_empty_cluster_gets_a_row():
    init = np.r_[DENSE[:2], np.full((3, 60), 100)]
    module = KMeansModule(5, init=init, relocate=False)
    stock_trainer(max_steps=1).fit(module, datamodule=KMeansDataModule(ROWS, batch_size=100))
    assert len(module(ROWS).unique()) == 5


def test_a_model_of_centered_dense_rows_labels_sparse_ones():
    module = KMeansModule(5)
    stock_trainer().fit(module, datamodule=KMeansDataModule(DENSE, scale="standard"))
    np.testing.assert_array_equal(module(ROWS), module(DENSE))


@pytest.mark.parametrize(
    "form", [sp.coo_array, lambda rows: (torch.tensor(rows.toarray()).to_sparse(), None)], ids=["scipy", "torch"]
)
def test_a_users_loader_trains_validates_and_saves_its_held_rows(tmp_path, form):
    order = np.random.default_rng(0).permutation(600).reshape(6, -1)
    loader = DataLoader([form(ROWS[some]) for some in order], batch_size=None, collate_fn=lambda batch: batch)
    saver, module = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1), KMeansModule(5)
    trainer = stock_trainer(callbacks=[saver], enable_checkpointing=True)
    trainer.fit(module, loader)
    assert trainer.validate(module, loader, verbose=False)[0]["val_inertia"] == pytest.approx(BEST)
    assert KMeansModule.load_from_checkpoint(tmp_path / "step=2.ckpt").fitter.held.count == 200
    np.testing.assert_array_equal(
        torch.cat(trainer.predict(module, loader)), brute_force(DENSE[order.ravel()], module.centers)[0]
    )


def test_the_datamodule_drops_weighs_and_holds_out():
    dense, weights = DENSE.copy(), np.arange(600) % 3
    dense[::50, 7] = np.nan
    scores = []
    for rows in (torch.tensor(dense).to_sparse(), dense):
        data = KMeansDataModule(rows, missing="drop", weight=weights, holdout=0.2)
        (trainer := stock_trainer()).fit(module := KMeansModule(5), datamodule=data)
        assert (torch.cat(trainer.predict(module, datamodule=data)) < 0).sum() == 12
        scores.append(trainer.test(module, datamodule=data, verbose=False)[0])
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


@pytest.mark.parametrize(
    ("rows", "data", "model", "message"),
    [
        (ROWS, {"scale": "standard"}, {}, "scale=standard is for dense rows"),
        (ROWS, {"missing": "mean"}, {}, "missing=mean is for dense rows"),
        (ROWS, {"label": 0}, {}, "all its columns are features"),
        (ROWS, {}, {"min_size": 3}, "Size bounds need dense rows"),
        (ROWS, {}, {"levels": 2}, "Codebooks need dense rows"),
        (ROWS * 1j, {}, {}, "not real numbers"),
        (sp.csr_array([[0, 1], [0, 0], [0, np.nan]]), {}, {}, "NaN. at row 2, column 1"),
        (sp.csr_array([[0, 1], [np.inf, 0]]), {"missing": "drop"}, {}, "infinity at row 1, column 0"),
        (sp.csr_array(([1.0], [9], [0, 1, 1]), (2, 3)), {}, {}, "indices must be <"),
        (torch.ones(2, 2, 2).to_sparse(), {}, {}, "rows x columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(rows, data, model, message):
    with pytest.raises(UserError, match=message):
        stock_trainer().fit(KMeansModule(2, **model), datamodule=KMeansDataModule(rows, **data))

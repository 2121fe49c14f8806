"""SciPy's .npz files from the command line."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn import metrics

from kmeans_lit import KMeansDataModule
from kmeans_lit.config import DataConfig, ResultsConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io import matrix, open_files
from kmeans_lit.io.formats import sparse
from tests.processes import PREDICT, TRAIN, finish
from tests.support import brute_force, topics, train

ROWS, TRUTH = topics()
DENSE = ROWS.toarray()


@pytest.fixture(autouse=True)
def _beside_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sp.save_npz("rows.npz", ROWS)
    Path("shards").mkdir()
    sp.save_npz("shards/0.npz", ROWS[:101], compressed=False)
    sp.save_npz("shards/1.npz", sp.csc_matrix(ROWS[101:300]).astype(np.int16))
    sp.save_npz("shards/2.npz", ROWS[300:])


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)


@pytest.mark.parametrize("cache_gb", [0, 1])
@pytest.mark.parametrize("path", ["rows.npz", "shards"])
def test_any_ranges_read_as_those_rows(streamed, path, cache_gb):
    source = open_files(DataConfig(path=path, cache_gb=cache_gb))
    assert source.seekable == bool(cache_gb)
    for seed in range(10):
        starts, stops = np.sort(np.random.default_rng(seed).integers(0, 601, 2 * seed)).reshape(-1, 2).T
        np.testing.assert_array_equal(
            source.features.read(starts, stops).toarray(), DENSE[matrix.positions(starts, stops)]
        )


def test_a_run_has_the_scores_of_scikit_learn(streamed):
    summary = train(Path("out"), {"path": "shards", "label": TRUTH}, k=5, results=ResultsConfig(nearest=3))
    labels, distances = np.load("out/labels.npy"), cdist(DENSE, np.load("out/centers.npy"))
    np.testing.assert_array_equal(labels, distances.argmin(1))
    np.testing.assert_allclose(np.load("out/nearest_distances.npy"), np.sort(distances)[:, :3], rtol=1e-6)
    assert (summary["accuracy"], summary["representatives"]) == (1, distances.argmin(0).tolist())
    for score in ("calinski_harabasz", "davies_bouldin", "silhouette"):
        assert summary[score] == pytest.approx(getattr(metrics, f"{score}_score")(DENSE, labels), rel=1e-6)
    assert Path("out/clusters.png").stat().st_size


@pytest.mark.parametrize("cache_gb", [0, 1])
@pytest.mark.usefixtures("max_steps_interrupts")
def test_wide_weighted_rows_resume_to_the_same_bits(streamed, cache_gb):
    rows = ROWS[np.random.default_rng(0).permutation(600)]
    sp.save_npz("wide.npz", sp.csr_array((rows.data, 1100 * rows.indices, rows.indptr), (600, 70_000)))
    data = {"path": "wide.npz", "weight": np.arange(600.0) % 3, "batch_size": 100, "cache_gb": cache_gb}
    for out, steps in (("whole", 15), ("parts", 8), ("parts", 15)):
        train(Path(out), data, {"sample_size": 40, "distance": "cosine"}, {"max_steps": steps}, k=7, resume=True)
    assert Path("parts/centers.npy").read_bytes() == Path("whole/centers.npy").read_bytes()


def test_two_processes_sweep_and_predict(start):
    sp.save_npz("wide.npz", sp.csr_array((ROWS.data, 300 * ROWS.indices, ROWS.indptr), (600, 18_000)))
    options = ["data.path=wide.npz", "trainer.devices=2"]
    finish(start(TRAIN, "-m", "k=4,5", "data.batch_size=100", "model.sample_size=50", "out=sweep", *options))
    for summary in (summaries := sorted(Path("sweep").glob("*/summary.json"))):
        labels, squares = brute_force(DENSE, np.load(summary.with_name("centers.npy"))[:, ::300])
        assert json.loads(summary.read_text())["inertia"] == pytest.approx(squares.sum(), rel=1e-6)
    finish(start(PREDICT, f"ckpt='{summary.with_name('model.ckpt')}'", "out=labelled", *options))
    np.testing.assert_array_equal(np.load("labelled/labels.npy"), labels)
    assert len(summaries) == 2 and metrics.adjusted_rand_score(TRUTH, labels) == 1


def test_a_pass_holds_one_batch_of_a_large_file(streamed):
    sp.save_npz("long.npz", long := sp.vstack([ROWS] * 500), compressed=False)
    features = KMeansDataModule("long.npz").dataset().source.features
    tracemalloc.start()
    total = sum(features.read(np.array([top]), np.array([top + 3000])).sum() for top in range(0, 300_000, 3000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == long.sum() and peak < Path("long.npz").stat().st_size / 20


@pytest.mark.parametrize("small_bytes", [0, 2**20])
@pytest.mark.parametrize(
    "damage",
    [{"indices": ROWS.indices + 60}, {"indptr": ROWS.indptr[::-1]}, {"data": ROWS.data[1:]}],
    ids=["indices", "indptr", "data"],
)
def test_a_damaged_matrix_is_refused(monkeypatch, small_bytes, damage):
    monkeypatch.setattr(matrix, "SMALL_BYTES", small_bytes)
    np.savez("bad.npz", **dict(np.load("rows.npz")) | damage)
    with pytest.raises(UserError, match="is not a sparse matrix"):
        KMeansDataModule("bad.npz").dataset(checked=True)


def test_other_refusals(monkeypatch):
    monkeypatch.setattr(sparse, "MOST_LOADED_BYTES", 1000)
    with pytest.raises(UserError, match=r"CSC layout.*x\.tocsr"):
        open_files(DataConfig(path="shards"))
    np.savez("shards/3.npz", DENSE)
    with pytest.raises(UserError, match="only one is sparse"):
        open_files(DataConfig(path="shards"))

"""The default score, on rows whose K is known."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.cluster import KMeans

from kmeans_lit.cli import main
from kmeans_lit.core.evaluate.elbow import elbow_scores
from kmeans_lit.report.ranking import Ranking
from scripts.benchmarks.segments import customers
from tests.support import ROOT, blobs, brute_force, shared, train

pytestmark = pytest.mark.usefixtures("small_jobs")


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    return import_module("choosing_k")


def sweep(*options):
    assert main(["train", "-m", "out=out", "score=elbow", "trainer.enable_progress_bar=false", *options]) == 0
    return json.loads(Path("out/sweep.json").read_bytes())


def scores(rows, labels, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    return elbow_scores(rows, torch.as_tensor(labels), torch.as_tensor(weights, dtype=torch.float64))


def test_the_elbow_is_right_on_nine_in_ten_of_the_suites_quick_part(suite):
    right = [
        suite.choice([suite.job(rows, tried) for tried in suite.lists_of_k(k)["range"]]) == k
        for _, rows, k in suite.sets(seed=1, share=1 / 3)
    ]
    assert len(right) == 18 and np.mean(right) >= 0.9


@pytest.mark.parametrize(("name", "k"), [("s3", 15), ("unbalance", 8)])
def test_public_sets_give_their_k_from_a_scattered_list(suite, name, k):
    rows = np.loadtxt(shared(f"sipu/{name}.data.gz"))
    assert suite.choice([suite.job(rows, tried) for tried in (2, 4, k - 1, k, 40)]) == k


@pytest.mark.parametrize("ks", ["2,3,4", "4,8,16,64", "1,2,4,5"])
def test_the_built_in_blobs_give_four_from_short_and_uneven_lists(ks):
    found = sweep(f"k={ks}")
    assert (found["best_k"], found["no_clusters"]) == (4, False) and "edge" not in str(found["notes"])


@pytest.mark.parametrize("seed", range(2))
def test_the_readmes_sweep_finds_the_four_segments(seed):
    customers(1000, seed)[0].to_csv("customers.csv", index=False)
    assert sweep("k=range(2,9)", "data.path=customers.csv", "data.scale=auto", "data.missing=mean")["best_k"] == 4


@pytest.mark.parametrize("draw", ["standard_normal", "random"])
def test_rows_without_clusters_are_called_so(draw, capsys):
    np.save("rows.npy", getattr(np.random.default_rng(0), draw)((1000, 2)))
    assert sweep("k=2,3,4,8", "data.path=rows.npy")["no_clusters"]
    assert all("No clear clusters" in said for said in (capsys.readouterr().out, Path("out/report.html").read_text()))


def test_a_list_that_misses_the_true_k_gives_a_neighbor_and_says_so(suite):
    rng = np.random.default_rng(0)
    rows = suite.blobs(rng, rng.normal(scale=5, size=(14, 10)), 100)
    ranking = Ranking([suite.job(rows, k) for k in (2, 4, 8, 16, 64)], "elbow")
    assert ranking.verdict == "Best K by Elbow: 16" and "try any K around it" in ranking.notes[0]


def test_without_any_elbow_the_best_among_the_tightest_is_chosen(make_job):
    found = {2: (1.9, 1.1), 4: (0.8, 1.4), 6: (1.7, 2.0), 8: (0.8, 2.2)}
    jobs = [make_job(k, elbow=elbow, tightness=tightness) for k, (elbow, tightness) in found.items()]
    assert Ranking(jobs, "elbow").best.k == 6


def test_the_elbow_is_that_of_separate_fits_with_weights_or_sparse_rows_too():
    rows, labels = np.random.default_rng(0).normal(size=(900, 2)) * [1, 0.7], np.arange(900) % 3
    rows += np.array([[0, 0], [9, 0], [0, 14]])[labels]
    gains = -np.diff(np.log([KMeans(k, n_init=10, random_state=0).fit(rows).inertia_ for k in range(2, 7)]))
    found = scores(rows, labels)
    assert found["elbow"] == pytest.approx(gains[0] / gains[1:].max(), rel=0.05)
    assert scores(csr_array(np.c_[rows, np.zeros((900, 50))]), labels) == pytest.approx(found, rel=1e-3)
    weights = 1 + labels + np.arange(900) % 2
    repeated = scores(rows.repeat(weights, axis=0), labels.repeat(weights))
    assert scores(rows, labels, weights) == pytest.approx(repeated, rel=1e-3)


def test_rows_that_lie_on_their_centers_have_a_finite_elbow_and_too_few_have_none():
    labels = np.arange(40) % 4
    assert 100 < scores(np.eye(4)[labels], labels)["elbow"] < np.inf
    assert scores(np.eye(4), labels[:4])["elbow"] is scores(np.eye(4), [0] * 4)["elbow"] is None


def test_of_the_chosen_k_the_fit_of_least_inertia_is_the_model(make_job):
    jobs = [
        make_job(3, seed, {"model.init": init}, elbow=inertia, tightness=2, inertia=inertia)
        for init, seed, inertia in [("a", 0, 7), ("a", 1, 8), ("b", 0, 6), ("b", 1, 5)]
    ]
    assert Ranking(jobs, "elbow").best.best_job("elbow") is jobs[-1]


def test_a_sweep_stored_without_elbows_resumes_and_is_ranked_as_it_was():
    sweep("k=3,4,5")
    for path in Path("out").glob("k-*/summary.json"):
        stored = json.loads(path.read_bytes())
        path.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"elbow", "tightness"}}))
    found = sweep("k=3,4,5,6", "resume=true")
    assert (found["best_k"], found["score"]) == (4, "calinski_harabasz") and "earlier release" in found["notes"][-1]


@pytest.mark.parametrize("model", [{}, {"levels": 2}])
def test_held_out_and_fitted_rows_share_the_inertia_of_all(model):
    rows = blobs()[0]
    np.save("weights.npy", weights := 1.0 + np.arange(len(rows)) % 3)
    summary = train(Path("out"), {"path": rows, "weight": "weights.npy", "holdout": 0.3}, model, k=5)
    if model:
        books, codes = np.load("out/codebooks.npy"), np.load("out/codes.npy")
        nearest = books[0][codes[:, 0]] + books[1][codes[:, 1]]
    else:
        nearest = (centers := np.load("out/centers.npy"))[brute_force(rows, centers)[0]]
    total = weights @ np.square(rows - nearest).sum(axis=1)
    assert summary["holdout_inertia"] == pytest.approx(total - summary["inertia"], rel=1e-4)


def test_a_sweep_ranks_by_the_held_out_inertia():
    found = sweep("k=2,4", "data.holdout=0.3", "score=holdout_inertia")
    two, four = (job["holdout_inertia"] for job in found["jobs"])
    assert found["best_k"] == 4 and two > 2 * four

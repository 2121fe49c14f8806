import json

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
import torch
from sklearn import metrics
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

from kmeans_lit import KMeansDataModule
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.data import batch_plan
from kmeans_lit.errors import UserError
from kmeans_lit.io import open_builtin
from kmeans_lit.runs.jobs import predict
from tests.support import blobs, brute_force, shared, train


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def label_with(model_folder, out, **data):
    options = {"ckpt": str(model_folder / "model.ckpt"), "out": str(out), "trainer": {"enable_progress_bar": False}}
    return predict(PredictConfig(data=DataConfig(**data), **options))


def test_two_blobs_give_scikit_learns_answer(out):
    summary, rows = train(out, {"name": "two_blobs"}, k=2), open_builtin(DataConfig("two_blobs")).features.array
    theirs = sklearn.cluster.KMeans(2, n_init=10, random_state=0).fit(rows)
    np.testing.assert_allclose(np.sort(np.load(out / "centers.npy"), 0), np.sort(theirs.cluster_centers_, 0), atol=1e-6)
    assert summary["calinski_harabasz"] == pytest.approx(
        metrics.calinski_harabasz_score(rows, theirs.labels_), rel=1e-6
    )


def test_blobs_give_their_four_means_and_a_log(out):
    train(out)
    assert brute_force([(2, 2), (-2, -2), (-6, -1), (5, 5)], np.load(out / "centers.npy"))[1].max() < 0.3**2
    assert pd.read_csv(out / "logs/version_0/metrics.csv")["inertia"].iloc[-1] == pytest.approx(757.538, rel=1e-5)


def test_cloud_fills_fifty_clusters(out):
    assert min(train(out, {"name": "cloud"}, k=50)["sizes"]) > 0


def test_every_figure_against_an_independent_answer(out, monkeypatch):
    monkeypatch.setattr(batch_plan, "BATCH_BYTES", 4000)  # many batches in every stage
    rng = np.random.default_rng(0)
    rows, truth = blobs(900, 3, 4, spread=3)
    rows, weights = rows * [1, 100, 0.01] + 5000, rng.integers(0, 4, 900)
    rows[[3, 500], [0, 2]] = np.nan
    data = {"path": rows, "label": truth, "weight": weights, "missing": "drop", "holdout": 0.2, "scale": "standard"}
    summary = train(out, data, k=4, seed=5)

    present = ~np.isnan(rows).any(1)
    held_out = KMeansDataModule(rows, holdout=0.2, split_seed=5).dataset().held_out(np.arange(900)) & present
    fitted = present & ~held_out & (weights > 0)
    repeated, repeated_held_out = (np.arange(900).repeat(weights * part) for part in (fitted, held_out))
    scaler = StandardScaler().fit(rows[repeated])
    points = scaler.transform(rows)
    labels, squares = brute_force(points, scaler.transform(np.load(out / "centers.npy")))
    names = [np.bincount(truth[repeated][labels[repeated] == cluster]).argmax() for cluster in range(4)]

    np.testing.assert_array_equal(np.load(out / "labels.npy"), np.where(present, labels, -1))
    np.testing.assert_allclose(np.load(out / "distances.npy"), np.sqrt(squares), rtol=1e-4)
    assert summary == json.loads((out / "summary.json").read_text())
    assert (summary["rows"], summary["rows_dropped"], summary["rows_held_out"]) == (fitted.sum(), 2, held_out.sum())
    assert summary["rows_zero_weight"] == 898 - fitted.sum() - held_out.sum()
    assert summary["sizes"] == np.bincount(labels[fitted]).tolist()
    assert summary["representatives"] == [np.where(fitted & (labels == j), squares, np.inf).argmin() for j in range(4)]
    assert summary["cluster_names"] == [str(name) for name in names]
    expected = {
        "inertia": (weights * squares)[fitted].sum(),
        "calinski_harabasz": metrics.calinski_harabasz_score(points[repeated], labels[repeated]),
        "davies_bouldin": metrics.davies_bouldin_score(points[repeated], labels[repeated]),
        "silhouette": metrics.silhouette_score(points[repeated], labels[repeated]),
        "accuracy": (np.take(names, labels) == truth)[repeated_held_out].mean(),
        "adjusted_rand": metrics.adjusted_rand_score(truth[repeated_held_out], labels[repeated_held_out]),
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("file", "data", "k", "known"),
    [
        ("iris.data", {}, 3, 78.9408),
        ("Iris.csv", {}, 3, 78.9408),
        ("Mall_Customers.csv", {"columns": [3, 4]}, 5, 44448.455),
        ("penguins.csv", {"columns": [2, 3, 4, 5], "scale": "standard", "missing": "drop"}, 3, 379.3925),
        ("winequality-red.csv", {"columns": list(range(11)), "scale": "standard"}, 4, 11294.2),
        ("USArrests.parquet", {"scale": "standard"}, 4, 57.5543),
    ],
)
def test_public_tables_give_their_known_answers(out, file, data, k, known):
    summary = train(out, {"path": shared(f"tables/{file}"), **data}, k=k)
    assert summary["inertia"] == pytest.approx(known, rel=1e-4 if "ris" in file else 1e-3)


def test_predict_takes_columns_scaling_fills_and_names_from_the_checkpoint(out, tmp_path):
    rows, truth = blobs(90, 3, 3)
    frame = pd.DataFrame(rows * [1, 1000, 1], columns=["a", "高", "c"]).assign(kind=np.take(["甲", "b", "=c"], truth))
    frame.loc[4, "a"] = np.nan
    frame.to_csv(tmp_path / "train.csv", index=False)
    fitted = train(out, {"path": tmp_path / "train.csv", "label": "kind", "scale": "standard", "missing": "mean"}, k=3)
    points = StandardScaler().fit_transform(SimpleImputer().fit_transform(frame.iloc[:, :3]))
    assert fitted["inertia"] == pytest.approx(sklearn.cluster.KMeans(3, n_init=10, random_state=0).fit(points).inertia_)

    frame.assign(extra=7.5)[["kind", "c", "extra", "高", "a"]][39::-1].to_csv(tmp_path / "new.csv", index=False)
    summary = label_with(out, tmp_path / "new", path=str(tmp_path / "new.csv"), label="kind")
    for name in ("labels.npy", "distances.npy"):
        np.testing.assert_array_equal(np.load(tmp_path / "new" / name), np.load(out / name)[39::-1])
    assert summary["accuracy"] == 1
    assert pd.read_csv(tmp_path / "new/labels.csv")["cluster_name"].tolist() == ["b"] * 10 + ["甲"] * 30

    frame.drop(columns="高").to_csv(tmp_path / "short.csv", index=False)
    with pytest.raises(UserError, match="高"):
        label_with(out, tmp_path / "short", path=str(tmp_path / "short.csv"))


def test_a_predict_that_fails_late_leaves_no_result(out, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_plan, "BATCH_BYTES", 400)
    train(out)
    np.save(tmp_path / "new.npy", np.r_[np.zeros((99, 2)), [[0, np.nan]]])
    with pytest.raises(UserError, match="row 99, column 1"):
        label_with(out, tmp_path / "new", path=str(tmp_path / "new.npy"))
    assert not list((tmp_path / "new").glob("*"))


def test_a_dominant_column_is_pointed_out_and_not_scaled(out, capsys):
    rows = blobs()[0] * [1, 1000, 1]
    summary = train(out, {"path": rows}, k=2)
    assert (
        "Column 1 holds 100.0% of the variance" in capsys.readouterr().out
        and "data.scale=standard" in summary["notes"][-1]
    )
    assert summary["inertia"] == pytest.approx(brute_force(rows, np.load(out / "centers.npy"))[1].sum(), rel=1e-6)


def test_a_table_that_cannot_be_cached_does_as_well(out, tmp_path):
    rows = blobs(300_000, 16, 6)[0].astype(np.float32)
    pd.DataFrame(rows).add_prefix("x").to_parquet(tmp_path / "rows.parquet")
    uncached = train(out, {"path": tmp_path / "rows.parquet", "cache_gb": 0}, k=6)
    assert uncached["sizes"] == [50_000] * 6 and any("cache" in note for note in uncached["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be a whole number of at least 1"),
        ({"seed": -1}, "seed must be"),
        ({"model": {"algorithm": "elkan"}}, "one of minibatch, lloyd"),
        ({"model": {"init": "kmeans++"}}, "model.init must be"),
        ({"model": {"tol": -1}}, "model.tol"),
        ({"data": {"path": "nowhere.npy"}}, "No such file"),
        ({"data": {"holdout": 1}}, "data.holdout"),
        ({"data": {"scale": "minmax"}}, "data.scale"),
        ({"trainer": {"max_epochs": 0}}, "max_epochs"),
        ({"trainer": {"max_time": "soon"}}, "max_time"),
        ({"trainer": {"max_time": -1}}, "max_time must be 0 or more"),
        ({"trainer": {"max_time": {"hours": -1}}}, "max_time must be 0 or more"),
        ({"trainer": {"max_time": float("inf")}}, "max_time"),
        ({"every_seconds": -1}, "every_seconds must be 0 or more"),
        ({"every_seconds": float("nan")}, "every_seconds must be 0 or more"),
        ({"trainer": {"max_epoch": 3}}, "max_epoch"),
        ({"trainer": {"precision": "bf16-true"}}, "rounds the data"),
        pytest.param(
            {"trainer": {"accelerator": "gpu"}},
            "needs a GPU",
            marks=pytest.mark.skipif(torch.accelerator.is_available(), reason="there is one"),
        ),
    ],
)
def test_a_mistake_is_named_and_nothing_is_made(out, options, message):
    with pytest.raises(UserError, match=message):
        train(out, **options)
    assert not out.exists()


@pytest.mark.parametrize(("path", "results"), [("rows", "rows"), ("rows/**/*.npy", "rows/run")])
def test_a_runs_own_results_are_not_shards(tmp_path, path, results):
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "rows/a.npy", np.arange(500.0))
    train(tmp_path / results, {"path": tmp_path / path}, k=2)
    again = train(tmp_path / "again", {"path": tmp_path / path}, k=2)
    assert again["rows"] == 500 and "labels.npy" in again["notes"][0]

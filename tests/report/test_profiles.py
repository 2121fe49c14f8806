"""Profiles through whole jobs, against pandas."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import silhouette_score

from kmeans_lit.config import ResultsConfig
from kmeans_lit.io import tables
from kmeans_lit.io.formats.delimited import TextTable
from kmeans_lit.report.terminal import run_text
from tests.support import blobs, brute_force, train

pytestmark = pytest.mark.usefixtures("small_jobs")


def run(table, out="out", k=3, model=None, results=None, **data):
    table.to_csv(path := Path(f"{out}.csv"), index=False)
    options = {"results": ResultsConfig(**results or {}), "logger": "none", "k": k}
    return train(Path(out), {"path": path, **data}, model, **options), np.load(f"{out}/labels.npy")


def separation(values, labels):
    values = pd.DataFrame(values).dropna()
    return values.groupby(labels[values.index]).transform("mean").var(ddof=0).sum() / values.var(ddof=0).sum()


def test_a_year_that_shapes_the_clusters_shows(page_of):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(0, 10, (400, 2)), columns=["a", "b"]).assign(year=rng.integers(1985, 2025, 400))
    summary, labels = run(table)
    assert summary["separation"] == pytest.approx({name: separation(table[name], labels) for name in table}, abs=1e-6)
    text, page = run_text(Path("out"), summary), page_of(summary)
    assert re.search(r"between the clusters\n +(8|9)\d%  year\n +<?\d%  [ab]\n", text)
    assert sorted(profile["description"] for profile in summary["profiles"]) == [
        "high year",
        "low year",
        "near the average",
    ]
    assert re.search(r">20\d\d<", page) and not re.search(
        r"2,0\d\d", re.sub("<h1>.*?<h2>|<h2>Scores.*", "", page, flags=re.S)
    )


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_means_are_those_of_the_values_of_the_fitted_rows(missing, distance):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(blobs(500, 3, 3, spread=3)[0] * [1, 100, 1] + [1e9, 0, 0], columns=[*"xyz"])
    table = table.mask(rng.random(table.shape) < 0.1).assign(w=rng.integers(0, 4, 500))
    summary, labels = run(table, model={"distance": distance}, missing=missing, weight="w", scale="standard")
    fitted = table[labels >= 0]
    repeated = fitted.loc[fitted.index.repeat(fitted.w), [*"xyz"]]
    labels, repeated = labels[repeated.index], repeated.reset_index(drop=True)
    found = pd.DataFrame([profile["mean"] for profile in summary["profiles"]])
    np.testing.assert_allclose(found, repeated.groupby(labels).mean(), rtol=0, atol=1e-4)
    assert summary["separation"] == pytest.approx({x: separation(repeated[x], labels) for x in "xyz"}, abs=1e-5)


@pytest.mark.parametrize(
    ("columns", "chosen"),
    [
        (["Unnamed: 0", "zip", "store_id", "email", "Customer ID"], "Customer ID"),
        (["Unnamed: 0", "zip", "handle"], "handle"),
        (["store_id", "Unnamed: 0"], "Unnamed: 0"),
        (["zip", "store_id"], None),
        (["Zip code", "Customer ID"], "Customer ID"),
        (["Zip code", "email"], None),
        (["Unnamed: 0", "Zip code"], "Unnamed: 0"),
        (["Phone", "Customer ID"], "Customer ID"),
        (["ssn", "Customer ID"], "Customer ID"),
        (["id"], None),
    ],
)
def test_representatives_go_by_the_column_that_names_a_row_best(columns, chosen):
    table = pd.DataFrame({
        "Unnamed: 0": range(6),
        "zip": [10115, 80331] * 3,
        "Zip code": [10115, 80331, 20095, 50667, 60311, 70173],
        "Phone": [301234, 895678, 409012, 221345, 696789, 711012],
        "ssn": [123456701, 523456702, 223456703, 423456704, 323456705, 623456706],
        "id": [None] * 6,
        "store_id": ["S1", "S2"] * 3,
        "email": [f"{name}@example.com" for name in "abcdef"],
        "handle": list("abcdef"),
        "Customer ID": [f"C-{row}" for row in range(6)],
        "x": [0, 1, 2, 20, 21, 22],
    })  # fmt: skip
    assert run(table[[*columns, "x"]], k=2)[0].get("id_column") == chosen


@pytest.mark.parametrize("result", ["csv", "none"])
def test_representatives_have_their_ids_and_filled_values_are_marked(result, monkeypatch, page_of):
    reads, blocks = [], TextTable.blocks
    monkeypatch.setattr(TextTable, "blocks", lambda *arguments: reads.append(1) or blocks(*arguments))
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)
    ids = ["a1", "<b>", "a2", "b1", "=1+1", "b2"]
    table = pd.DataFrame({"kind": [*"uuuvvv"], "id": ids, "x": [0, 1, 2, 20, 21, 22], "y": [1, None, 3, 1, 2, 3]})
    summary, labels = run(table, k=2, missing="mean", label="kind", results={"table": result})
    assert len(reads) == 2  # the scan, and either the result table or the ids
    first, second = labels[0], labels[3]
    assert [summary["id_column"], *np.take(summary["representative_ids"], [first, second])] == ["id", "<b>", "=1+1"]
    assert [summary["profiles"][cluster]["filled"] for cluster in (first, second)] == [["y"], []]
    assert summary["profiles"][first]["representative"] == {"x": 1, "y": 2}
    text, page = run_text(Path("out"), summary), page_of(summary)
    assert "Representative id" in text and "<b>*  low x" in text and "=1+1   high x" in text
    assert "&lt;b&gt;</td><td>1</td><td><mark>2</mark></td>" in page and "<b>" not in page


def test_one_far_row_is_called_an_outlier(page_of):
    table = pd.DataFrame(np.r_[blobs(300, 2, 2)[0], [[1e4, 0]]], columns=["spend", "visits"])
    summary, labels = run(table)
    assert summary["outliers"] == [labels[-1]]
    assert summary["profiles"][labels[-1]]["description"].startswith("very high spend")
    assert all("only 1 row: it is an outlier" in said for said in (run_text(Path("out"), summary), page_of(summary)))


def test_an_embedding_gets_no_profiles_and_no_totals(monkeypatch):
    monkeypatch.delattr("kmeans_lit.runs.labelling.ColumnTotals")
    summary = train(Path("out"), {"path": blobs(200, 64)[0]}, {"distance": "cosine"}, k=5)
    assert not {"profiles", "separation"} & json.loads(Path("out/summary.json").read_bytes()).keys()
    assert "Description" not in run_text(Path("out"), summary)


def test_sparse_rows_get_a_picture_and_a_silhouette():
    rows, truth = blobs(300, 60, 3)
    sparse.save_npz("rows.npz", sparse.csr_array(rows := rows * (rows > 5)))
    summary = train(Path("out"), {"path": "rows.npz"}, {"distance": "cosine"}, k=3)
    directions = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    assert summary["silhouette"] == pytest.approx(silhouette_score(directions, truth), rel=1e-5)
    picture = np.load("out/snapshot.npz")
    assert (brute_force(picture["points"], picture["center_points"])[0] == picture["point_labels"]).all()

"""The commands with size bounds and with codebooks."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import silhouette_score

from kmeans_lit.cli import main
from kmeans_lit.config import ResultsConfig
from kmeans_lit.runs.results import profiling
from tests.processes import TRAIN, finish
from tests.support import blobs, brute_force, greedy_codes, train

ROWS = np.vstack([blobs(4000, 4, 3)[0], np.zeros((2000, 4))])  # sorted, and a third of them identical
MODELS = {"bounds": {"min_size": 600, "max_size": 600}, "levels": {"levels": 3}, "parts": {"parts": 2}}
MODELS["balance"] = {"balance": True}


@pytest.fixture(autouse=True)
def _beside_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)


def run(out, kind, **options):
    return train(
        Path(out), {"path": "rows.npy", "batch_size": 1000}, MODELS[kind] | {"sample_size": 500}, k=10, **options
    )


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.usefixtures("max_steps_interrupts")
def test_a_cut_run_resumes_to_the_same_bits(kind, capsys):
    whole = run("whole", kind, resume=True)
    assert "Resuming" not in capsys.readouterr().out
    for steps in (3, 8, 6 * whole["epochs"] - 2):
        if steps < 6 * whole["epochs"]:
            assert run("cut", kind, trainer={"max_steps": steps}, resume=True)["stopped"] == "max_steps"
    assert run("cut", kind, resume=True)["epochs"] == whole["epochs"] > 1
    assert "Resuming from step-000000000003.ckpt." in capsys.readouterr().out
    for file in Path("whole").glob("*.npy"):
        assert file.read_bytes() == Path("cut", file.name).read_bytes()
    (lost := Path("cut", "codes.npy" if kind in ("levels", "parts") else "labels.npy")).unlink()
    run("cut", kind, resume=True)
    assert lost.read_bytes() == Path("whole", lost.name).read_bytes()


@pytest.mark.parametrize("kind", MODELS)
def test_two_processes(kind, start):
    options = [f"model.{name}={value}" for name, value in MODELS[kind].items()]
    sampled = "data.batch_size=1000", "model.sample_size=500"
    finish(start(TRAIN, "k=10", "data.path=rows.npy", *sampled, *options, "trainer.devices=2", "out=two"))
    summary = json.loads(Path("two/summary.json").read_text())
    assert summary["inertia"] == pytest.approx(run("one", kind)["inertia"], rel=0.02)
    if kind == "bounds":
        labels = np.load("two/labels.npy")
        assert np.bincount(labels).tolist() == summary["sizes"] == [600] * 10
        distances = np.linalg.norm(ROWS - np.load("two/centers.npy")[labels], axis=1)
        np.testing.assert_allclose(np.load("two/distances.npy"), distances, atol=1e-5)
    elif kind == "balance":
        labels = brute_force(ROWS, np.load("two/centers.npy"))[0]
        np.testing.assert_array_equal(np.load("two/labels.npy"), labels)
        assert np.sort(np.bincount(labels))[[0, -2]].tolist() == pytest.approx([4000 / 9] * 2, rel=0.6)
    else:
        codes, errors = greedy_codes(ROWS, np.load("two/codebooks.npy"), kind)
        np.testing.assert_array_equal(np.load("two/codes.npy"), codes)
        np.testing.assert_allclose(summary["errors"], errors, rtol=1e-5)


def test_bounds_count_only_the_fitted_rows():
    rows, weights = ROWS[::10].copy(), np.tile([0.0, 1, 1, 5], 150)
    rows[1::4, 0] = np.nan
    data = {"path": rows, "weight": weights, "missing": "drop", "holdout": 0.2}
    summary = train(Path("out").absolute(), data, {"min_size": 55, "max_size": 65}, results=ResultsConfig(nearest=2))
    assert 55 <= min(summary["sizes"]) <= max(summary["sizes"]) <= 65
    labels, nearest = np.load("out/labels.npy"), brute_force(rows[::2], np.load("out/centers.npy"))
    assert (labels[1::4] == -1).all()
    np.testing.assert_allclose(np.load("out/distances.npy")[::4] ** 2, nearest[1][::2], atol=1e-4)
    np.testing.assert_allclose(np.load("out/nearest_distances.npy")[::2, 0] ** 2, nearest[1], atol=1e-4)


@pytest.mark.parametrize("most", [200, 10_000])
def test_the_silhouette_is_that_of_the_bounded_labels(most, monkeypatch):
    monkeypatch.setattr("kmeans_lit.runs.results.plan.VIEW_ROWS", most)
    monkeypatch.setattr(profiling, "silhouette", scored := Mock(wraps=profiling.silhouette))
    rows = np.random.default_rng(0).exponential(size=(600, 2)).astype(np.float32) ** 2
    rows[::7, 0] = np.nan
    summary = train(Path("out").absolute(), {"path": rows, "missing": "drop"}, {"max_size": 130})
    sample, whole = scored.call_args.args[0].numpy(), ~np.isnan(rows[:, 0])
    labels = np.load("out/labels.npy")[whole][brute_force(sample, rows[whole])[0]]
    assert (labels != brute_force(sample, np.load("out/centers.npy"))[0]).any()
    assert summary["silhouette"] == pytest.approx(silhouette_score(sample, labels), abs=1e-5)


@pytest.mark.parametrize("kind", ["levels", "parts"])
def test_a_table_gets_codes_in_its_own_units(kind, capsys):
    frame = pd.DataFrame(ROWS[:4000:10] * [1, 100, 1, 0.01] + 50, columns=list("abcd"))
    frame.insert(0, "id", [f"item {row}" for row in range(400)])
    frame.loc[7, "b"] = np.nan
    frame.to_csv("table.csv", index=False)
    frame[list("dcba")].to_csv("turned.csv", index=False)
    options = "data.path=table.csv", "data.scale=standard", "data.missing=drop", f"model.{kind}=2"
    assert main(["train", "k=8", *options, "out=fit"]) == 0
    assert "2 x 8 codes for 399 rows, 1 dropped" in capsys.readouterr().out
    assert main(["predict", "ckpt=fit/model.ckpt", "data.path=turned.csv", "out=new"]) == 0
    codes, codebooks, rows = np.load("fit/codes.npy"), np.load("fit/codebooks.npy"), frame[list("abcd")].to_numpy()
    np.testing.assert_array_equal(np.load("new/codes.npy"), codes)
    chosen = [entries[column] for entries, column in zip(codebooks, codes.T, strict=True)]
    gaps = (rows - (sum(chosen) if kind == "levels" else np.hstack(chosen))) / np.delete(rows, 7, 0).std(0)
    np.testing.assert_allclose(np.load("fit/distances.npy"), np.linalg.norm(gaps, axis=1), atol=1e-5)
    table = pd.read_csv("fit/labels.csv")
    assert table.id.equals(frame.id) and table.code_1.isna().tolist() == [row == 7 for row in range(400)]
    np.testing.assert_array_equal(table[["code_0", "code_1"]].fillna(-1), codes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.min_size=2000"], "hold 8,000 rows, and there are 6,000"),
        (["-m", "k=2,3", "model.levels=2", "score=silhouette"], "one of inertia, holdout_inertia, collisions"),
        (["model.parts=2", "results.nearest=2"], "not for codebooks"),
    ],
)
def test_refusals_leave_nothing(arguments, message, capsys):
    assert main(["train", *arguments, "data.path=rows.npy", "out=out"]) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()

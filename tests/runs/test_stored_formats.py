"""Checkpoints of every released format open whole, and go on. Those of format 2 were cut off in their second pass."""

import json
import shutil

import numpy as np
import pytest

from kmeans_lit import KMeansModule
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.runs import jobs
from kmeans_lit.runs.training import read_checkpoint
from tests.support import ROOT, brute_force, train

FIXTURES = ROOT / "tests/fixtures"
MIXED = FIXTURES / "v2/mixed"
MIXED_DATA = {"path": MIXED / "table.csv", "batch_size": 100}
MIXED_RUNS = {
    "bounds": ({}, {"min_size": 45, "max_size": 55}),
    "levels": ({}, {"levels": 2}),
    "parts": ({}, {"parts": 2}),
    "prepared": ({"scale": "auto"}, {}),
    "refit": ({}, {"init": str(MIXED / "prepared.ckpt")}),
}
PLAIN_RUNS = {
    "routed": {"k": 1024, "model": {"sample_size": 1024}},
    "float64": {"k": 4, "model": {"sample_size": 10}},
}


def plain(value):
    """Return nested lists and dictionaries, in which a tensor keeps its type."""
    return json.loads(json.dumps(value, default=lambda tensor: [str(tensor.dtype), tensor.tolist()]))


def stored_model(path):
    return read_checkpoint(path)["state_dict"]["_extra_state"]


def with_checkpoint(out, saved):
    (out / "checkpoints").mkdir(parents=True)
    shutil.copy(saved, out / f"checkpoints/step-{read_checkpoint(saved)['global_step']:012d}.ckpt")
    return out


def assert_same_model(before, after):
    """Compare a model of format 1 or 2 with what is stored of it today. Only the keys of its fit have changed."""
    for key in before.keys() - {"format_version", "fit", "bounds", "books", "origin"}:
        assert plain(after[key]) == plain(before[key]), key
    for books in zip(before.get("books", []), after.get("books", []), strict=True):
        assert_same_model(*books)
    if "origin" in before:
        assert_same_model(before["origin"], after["origin"])
    if "fit" in before:
        assert_same_fit(before["fit"], before.get("bounds"), after["fit"])


def assert_same_fit(old, bounds, new):
    method = new["method"]
    for key in old.keys() & {"centers", "cosine", "seed", "shuffled", "passes", "steps", "stopped"}:
        assert plain(new[key]) == plain(old[key]), key
    assert new["max_relocations"] == old.get("most_moves", 1 + len(old["centers"]) // 4)
    if old["phase"] == "explore" and old["memory"] is not None:  # an origin keeps none
        assert method["kind"] == "minibatch"
        np.testing.assert_allclose(method["running"]["counts"] * new["weight_unit"], old["memory"][..., -3].sum(1))
    elif old["totals"] is not None:
        np.testing.assert_array_equal(method["totals"], old["totals"].sum(1))
    if bounds:
        assert plain([method["prices"], method["sample_labels"]]) == plain([bounds["prices"], bounds["seats"]])
    routes = [new["router"][key] for key in ("coarse_centers", "groups", "probes")] if new["router"] else None
    assert plain(routes) == plain([old["anchors"], old["groups"], old["probes"]] if old.get("probes") else None)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v[12]/**/*.ckpt")), ids=lambda path: "/".join(path.parts[-2:]))
def test_formats_1_and_2_open_whole(path):
    assert_same_model(stored_model(path), KMeansModule.load_from_checkpoint(path).get_extra_state())


@pytest.mark.parametrize("name", MIXED_RUNS)
def test_format_2_predicts_a_table_and_resumes(name, tmp_path):
    saved, file = MIXED / f"{name}.ckpt", "codes.npy" if name in ("levels", "parts") else "labels.npy"
    new = jobs.predict(PredictConfig(str(saved), str(tmp_path / "new"), data=DataConfig(path=str(MIXED_DATA["path"]))))
    np.testing.assert_array_equal(np.load(tmp_path / "new" / file), np.load(MIXED / f"{name}.npy"))

    (data, model), out = MIXED_RUNS[name], with_checkpoint(tmp_path / "out", saved)
    summary = train(out, MIXED_DATA | data, model | {"sample_size": 12, "tol": 0}, resume=True)
    if name == "bounds":
        assert 45 <= min(summary["sizes"]) <= max(summary["sizes"]) <= 55
    else:
        assert summary["inertia"] <= new["inertia"] * (1 + 1e-6)


@pytest.mark.parametrize("name", PLAIN_RUNS)
def test_format_2_labels_rows_and_resumes(name, tmp_path):
    stored = FIXTURES / "v2" / name
    rows, module = np.load(stored / "rows.npy"), KMeansModule.load_from_checkpoint(stored / "model.ckpt")
    np.testing.assert_array_equal(module.centers, np.load(stored / "centers.npy"))
    np.testing.assert_array_equal(module(rows), np.load(stored / "labels.npy"))

    data = {"path": stored / "rows.npy", "batch_size": len(rows) // 2}
    summary = train(with_checkpoint(tmp_path / "out", stored / "model.ckpt"), data, resume=True, **PLAIN_RUNS[name])
    assert summary["inertia"] <= brute_force(rows, module.centers)[1].sum() and min(summary["sizes"]) > 0

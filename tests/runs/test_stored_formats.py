"""Checkpoints of every released format open whole, and go on. Those of format 2 were cut off in their second pass."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

from kmeans_lit import KMeansModule, checkpoint
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.core.lloyd import Lloyd
from kmeans_lit.data.preparing import open_dataset
from kmeans_lit.runs import jobs
from kmeans_lit.runs.training import read_checkpoint
from tests.fixtures.v3 import write as v3
from tests.support import ROOT, brute_force, stock_trainer, train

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


def test_a_pass_that_format_2_had_on_trial_goes_on_with_the_centers_that_it_measured():
    stored = stored_model(FIXTURES / "v2/float64/model.ckpt")
    fit, params = stored["fit"], KMeansModule(4).fitter.params
    fit |= {"phase": "finish", "trial": fit["centers"].flip(0)}
    state = checkpoint.load_fitter(stored, params).model.state
    assert state.centers.equal(fit["centers"]) and state.method.given.equal(fit["trial"])
    fit |= {"totals": None, "steps": 0}  # no row has met them yet, and nothing would check whether they are better
    assert type(checkpoint.load_fitter(stored, params).model.state.method) is Lloyd


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_weights_of_format_2_come_to_count_rows(scale):
    stored, params = stored_model(FIXTURES / "v2/float64/model.ckpt"), KMeansModule(4).fitter.params
    unweighted = checkpoint.load_fitter(stored, params).model.state.method.running
    stored["fit"]["memory"] *= scale
    stored["fit"]["strays"][:, -3] *= scale
    weighted = checkpoint.load_fitter(stored, params).model.state.method.running
    np.testing.assert_allclose(weighted.counts, unweighted.counts)


def kinds_in(stored):
    if isinstance(stored, dict):
        return {stored.get("kind")} | kinds_in(list(stored.values()))
    return set().union(*map(kinds_in, stored)) if isinstance(stored, list) else set()


def test_format_3_has_fixtures_of_every_part_of_a_state():
    stored = {name: kinds_in(stored_model(v3.FOLDER / f"{name}-cut.ckpt")) for name in v3.CASES}
    assert all(v3.CASES[name][0] in kinds for name, kinds in stored.items())
    assert set().union(*stored.values()) >= checkpoint.PARTS.keys()


@pytest.mark.parametrize("path", sorted(v3.FOLDER.glob("*.ckpt")), ids=lambda path: path.stem)
def test_format_3_opens_whole(path):
    module, answers = KMeansModule.load_from_checkpoint(path), np.load(v3.FOLDER / "answers.npz")
    assert plain(module.get_extra_state()) == plain(stored_model(path))
    if path.stem == "table":
        np.testing.assert_array_equal(module(pd.read_csv(ROOT / v3.TABLE)), np.load(v3.FOLDER / "table.npy"))
    elif path.stem == "reading":
        dataset = open_dataset(None, DataConfig(path=str(path.with_suffix(".csv"))), module.model)
        assert dataset.source.features.array[:2, 0].tolist() == sorted(module.centers[:, 0].tolist()) == [500, 1500]
    elif path.stem == "tree":
        levels = [module.model.tree[count][module(answers["rows"])] for count in (5, 2)]
        np.testing.assert_array_equal(np.column_stack(levels), np.load(v3.FOLDER / "tree.npy"))
    elif path.stem != "held-cut":
        np.testing.assert_array_equal(module.centers, answers[f"{path.stem}-centers"])
        np.testing.assert_array_equal(module(v3.rows_of(path.stem, answers["rows"])), answers[f"{path.stem}-labels"])


@pytest.mark.parametrize("name", v3.CASES)
def test_format_3_resumes_mid_epoch(name):
    """Later releases may take other steps, so the end need only be about as good."""
    cut, rows = v3.FOLDER / f"{name}-cut.ckpt", np.load(v3.FOLDER / "answers.npz")["rows"]
    resumed, finished = map(KMeansModule.load_from_checkpoint, (cut, v3.FOLDER / f"{name}-finished.ckpt"))
    stock_trainer().fit(resumed, v3.data_of(name, rows), ckpt_path=cut)
    assert resumed.fitter.stopped and resumed.model.state.inertia < 1.1 * finished.model.state.inertia
    if name in ("lloyd", "textbook", "refit"):
        np.testing.assert_allclose(resumed.centers, finished.centers, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Trying to unpickle")  # scikit-learn's, if its version has changed since
def test_estimators_that_0_2_0_pickled_predict_and_go_on():
    rows, models = pickle.loads((ROOT / "tests/fixtures/v2/estimators.pkl").read_bytes())
    assert [type(model).__name__ for model in models] == ["KMeans", "MiniBatchKMeans"]
    for model in models:
        np.testing.assert_array_equal(model.predict(rows), model.labels_)
        before = model.inertia_
        assert model.partial_fit(rows).inertia_ <= before * (1 + 1e-6)

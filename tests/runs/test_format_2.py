"""What format 2 stores beyond a plain model. The fixtures were cut off in their second pass."""

import json
import shutil

import numpy as np
import pytest

from kmeans_lit import KMeansModule
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.runs import jobs
from kmeans_lit.runs.training import read_checkpoint
from tests.support import ROOT, train

STORED = ROOT / "tests/fixtures/v2/mixed"
DATA = {"path": STORED / "table.csv", "batch_size": 100}
RUNS = {
    "bounds": ({}, {"min_size": 45, "max_size": 55}),
    "levels": ({}, {"levels": 2}),
    "parts": ({}, {"parts": 2}),
    "prepared": ({"scale": "auto"}, {}),
    "refit": ({}, {"init": str(STORED / "prepared.ckpt")}),
}


def run(out, name, **options):
    data, model = RUNS[name]
    return train(out, DATA | data, model | {"sample_size": 12, "tol": 0}, **options)


def plain(value):
    return json.loads(json.dumps(value, default=lambda tensor: tensor.tolist()))


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_opens_whole_predicts_and_resumes(name, tmp_path):
    saved, file = STORED / f"{name}.ckpt", "codes.npy" if name in ("levels", "parts") else "labels.npy"
    stored = read_checkpoint(saved)["state_dict"]["_extra_state"]
    assert plain(KMeansModule.load_from_checkpoint(saved).get_extra_state()) == plain(stored)
    new = jobs.predict(PredictConfig(str(saved), str(tmp_path / "new"), data=DataConfig(path=str(DATA["path"]))))
    np.testing.assert_array_equal(np.load(tmp_path / "new" / file), np.load(STORED / f"{name}.npy"))

    (tmp_path / "out/checkpoints").mkdir(parents=True)
    shutil.copy(saved, tmp_path / "out/checkpoints/step-000000000003.ckpt")
    summary = run(tmp_path / "out", name, resume=True)
    if name == "bounds":
        assert 45 <= min(summary["sizes"]) <= max(summary["sizes"]) <= 55
    else:
        assert summary["inertia"] <= new["inertia"] * (1 + 1e-6)

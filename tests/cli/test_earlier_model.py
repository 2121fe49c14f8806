"""What was given counts against an earlier model's options, also where it equals the default."""

import json
from pathlib import Path

import numpy as np
import pytest

from kmeans_lit.cli import main
from tests.support import blobs


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("earlier"), blobs(300, 3, 2)[0]
    np.save(folder / "rows.npy", rows)
    rows[::10, 0] = np.nan
    np.save(folder / "gaps.npy", rows)
    kinds = {
        "six": "k=6 model.distance=cosine data.missing=drop data.scale=standard",
        "bounded": "k=3 model.min_size=95 model.max_size=105",
        "levels": "model.levels=2",
    }
    for name, options in kinds.items():
        assert main(["train", f"data.path={folder}/rows.npy", *options.split(), f"out={folder / name}"]) == 0
    return folder


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train model.init={}/six/model.ckpt k=4", "k=6, not 4"),
        ("train model.init={}/six/model.ckpt experiment=four --config-dir .", "k=6, not 4"),
        ("train model.init={}/six/model.ckpt model.distance=euclidean", "cosine, not euclidean"),
        ("train model.init={}/six/model.ckpt data.missing=error", "missing value"),
        ("train model.init={}/six/model.ckpt data.scale=none", "keeps its scaling"),
        ("train model.init={}/levels/model.ckpt model.levels=null", "model.levels=2"),
        ("predict ckpt={}/six/model.ckpt data.missing=error", "missing value"),
        ("predict ckpt={}/six/model.ckpt data.scale=none", "keeps its scaling"),
    ],
)
def test_a_default_that_was_given_is_not_ignored(cli, earlier, line, message):
    Path("experiment").mkdir()
    Path("experiment/four.yaml").write_text("# @package _global_\nk: 4\n")
    result = cli(*line.format(earlier).split(), f"data.path={earlier}/gaps.npy", "out=a")
    assert result.status == 1 and message in result.err


def test_what_was_not_given_comes_from_the_model_also_when_the_run_is_repeated(cli, earlier):
    cli("train", f"model.init={earlier}/six/model.ckpt", f"data.path={earlier}/gaps.npy", "out=a")
    cli("train", "--config-path", "a", "out=b")
    assert (summary("a")["k"], summary("a")["rows_dropped"]) == (6, 30)
    assert Path("a/centers.npy").read_bytes() == Path("b/centers.npy").read_bytes()


def test_a_refit_keeps_its_size_bounds_until_they_are_lifted(cli, earlier):
    options = [f"model.init={earlier}/bounded/model.ckpt", f"data.path={earlier}/rows.npy"]
    cli("train", *options, "out=kept")
    cli("train", *options, "model.min_size=null", "model.max_size=null", "out=lifted")
    assert all(95 <= size <= 105 for size in summary("kept")["sizes"]) and max(summary("lifted")["sizes"]) == 150
    result = cli("predict", "ckpt=kept/model.ckpt", options[1], "out=labelled")
    assert "nearest center" in result.out and "nearest center" in summary("labelled")["notes"][-1]

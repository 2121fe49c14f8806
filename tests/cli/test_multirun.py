"""How a sweep names, shares and survives its jobs, with the job itself replaced by a recorder."""

import errno
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hydra.experimental.callback import Callback

from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.report.terminal import run_text
from tests.support import blobs


def folders(calls):
    return [Path(options.out).name for options in calls]


def test_folders_depend_on_the_swept_values_alone(cli, recorded):
    cli("train", "-m", "k=2,3", "seed=0,1", "out=a")
    cli("train", "seed=1,0", "-m", "trainer.max_epochs=9", "k=3", "out=a", "resume=true")
    assert folders(recorded[:4]) == ["k-2_seed-0", "k-2_seed-1", "k-3_seed-0", "k-3_seed-1"]
    assert folders(recorded[4:]) == ["k-3_seed-1", "k-3_seed-0"]


def test_swept_paths_get_distinct_folders_inside_the_sweep(cli, recorded):
    paths = ["../a b.csv", "../A b.csv", "数据.csv", "表格.csv"]
    cli("train", "-m", f"data.path={','.join(paths)}", "out=a")
    assert [options.data.path for options in recorded] == paths
    assert {Path(options.out).parent for options in recorded} == {Path("a")}
    assert len({name.lower() for name in folders(recorded)}) == 4


def test_jobs_on_one_input_follow_each_other(cli, recorded):
    cli("train", "-m", "k=2,3", "data=iris,cloud")
    assert folders(recorded) == ["k-2_data-iris", "k-3_data-iris", "k-2_data-cloud", "k-3_data-cloud"]


@pytest.mark.parametrize(("seeds", "splits"), [("seed=5,6", [0, 0]), ("seed=5", [5])])
def test_all_jobs_share_one_split(cli, recorded, seeds, splits):
    cli("train", "-m", seeds)
    assert [options.data.split_seed for options in recorded] == splits


def test_the_task_function_returns_the_score(cli, recorded, failures, monkeypatch):
    returned = []
    monkeypatch.setattr(Callback, "on_job_end", lambda _, config, job_return: returned.append(job_return.return_value))
    failures[3] = UserError("no")
    spy = "+hydra.callbacks.spy._target_=hydra.experimental.callback.Callback"
    cli("train", "-m", "k=2,3", "score=calinski_harabasz", spy)
    assert returned == pytest.approx([20, math.nan], nan_ok=True)


def test_jobs_that_fail_in_any_way_are_listed_and_the_rest_summarized(cli, recorded, failures):
    failures.update({2: UserError("too few"), 3: OSError(errno.ENOSPC, "No space left"), 4: KeyError("bug")})
    result = cli("train", "-m", "k=2,3,4,5", "out=a")
    document = json.loads(Path("a/sweep.json").read_text())
    assert (result.status, document["best_k"]) == (1, 5)
    assert all(f"k-{job['k']}: {job['error']}" in result.err for job in document["jobs"][:3])


def test_an_error_that_other_ranks_may_not_share_ends_the_sweep(cli, recorded, failures):
    failures[2] = KeyError("bug")
    with pytest.raises(KeyError):
        cli("train", "-m", "k=2,3", "trainer.devices=2")
    assert folders(recorded) == ["k-2"]


def test_the_joblib_launcher_sweeps_without_progress_bars(cli, recorded):
    cli("train", "-m", "k=2,3", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1", "out=a")
    assert json.loads(Path("a/sweep.json").read_text())["best_k"] == 3
    assert [options.trainer["enable_progress_bar"] for options in recorded] == [False, False]


def test_a_cause_that_all_jobs_share_is_given_once_and_nothing_is_created(cli, recorded, failures):
    failures.update(dict.fromkeys([2, 3], UserError("no such file")))
    result = cli("train", "-m", "k=2,3")
    assert (result.status, result.err.count("no such file")) == (1, 1)
    assert not list(Path().iterdir())


def test_an_interruption_ends_the_sweep_and_its_folder_then_needs_resume(cli, recorded, failures):
    failures[3] = Interrupted()
    result = cli("train", "-m", "k=2,3,4", "out=my sweep")
    assert result.status == 130
    assert "out='my sweep' resume=true" in result.err
    assert "holds a sweep" in cli("train", "-m", "k=5,6", "out=my sweep").err
    assert folders(recorded) == ["k-2", "k-3"]


def test_a_single_run_stays_out_of_a_sweeps_folder(cli, recorded):
    cli("train", "-m", "k=2", "out=a")
    assert "holds a sweep" in cli("train", "out=a").err
    assert len(recorded) == 1


def test_a_full_disk_is_a_message(cli, recorded, failures):
    failures[4] = OSError(errno.ENOSPC, "No space left on device", "a/labels.npy")
    result = cli("train", "out=a")
    assert (result.status, result.err) == (1, "Error: No space left on device: a/labels.npy\n")


@pytest.mark.parametrize("scale", ["none", "standard"])
def test_rows_of_weight_zero_change_nothing(cli, scale):
    table = pd.DataFrame(blobs(200, 3, 3, spread=3)[0], columns=["x", "y", "z"]).assign(w=[1, 2] * 100)
    table.to_csv("plain.csv", index=False)
    options = ["train", "-m", "k=2,3", "data.weight=w", f"data.scale={scale}"]
    cli(*options, "data.path=plain.csv", "out=a")
    # Far rows would pull the scaling, and rows on the centers would be the representatives.
    extra = pd.DataFrame([*np.load("a/k-3/centers.npy"), [1e4, -1e4, 0]], columns=["x", "y", "z"]).assign(w=0)
    pd.concat([extra, table]).to_csv("more.csv", index=False)
    cli(*options, "data.path=more.csv", "out=b")

    def read(path):
        return json.loads(Path(path).read_text())

    assert read("a/sweep.json")["best_k"] == read("b/sweep.json")["best_k"]
    for job in ("k-2", "k-3"):
        plain, more = read(f"a/{job}/summary.json"), read(f"b/{job}/summary.json")
        np.testing.assert_allclose(np.load(f"b/{job}/centers.npy"), np.load(f"a/{job}/centers.npy"), rtol=1e-9)
        for score in ("inertia", "calinski_harabasz", "davies_bouldin", "silhouette", "sizes"):
            assert more[score] == pytest.approx(plain[score], rel=1e-9)
        assert more["representatives"] == [row + 4 for row in plain["representatives"]]
    assert "of 200 rows, 4 of weight 0" in run_text(Path("b"), more)
    assert "4 of weight 0" in Path("b/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("flagged", "comparable"), [(4, False), (100, True)])
def test_jobs_that_an_earlier_release_scaled_otherwise_are_ranked_apart(cli, monkeypatch, flagged, comparable):
    pd.DataFrame(blobs(200, 2, 3)[0], columns=["x", "y"]).assign(z=1 * (np.arange(200) < flagged)).to_csv("t.csv")
    options = ["train", "-m", "data.path=t.csv", "data.scale=auto", "out=a", "resume=true"]
    with monkeypatch.context() as earlier:
        earlier.setattr("kmeans_lit.data.preparing.LEAST_DEVIATION", 0)
        cli(*options, "k=2")
    said = cli(*options, "k=2,3").out
    assert ("The jobs differ in scaling" not in said) == comparable
    assert (json.loads(Path("a/sweep.json").read_text())["best_k"] is not None) == comparable

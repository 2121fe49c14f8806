"""The commands as users start them: real processes and real training."""

import json
import os
import shutil
import signal
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.processes import PREDICT, ROOT, TRAIN, wait_for

SWEEP_FILES = {"sweep.csv", "sweep.json", "sweep.png", "report.html", ".kmeans-lit"}


@pytest.fixture
def run(start):
    def run(*arguments, status=0, fresh=False):
        process = start(*arguments, fresh=fresh)
        result = SimpleNamespace(**dict(zip(("stdout", "stderr"), process.communicate(), strict=True)))
        assert process.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        assert not {"\r", "\x1b"} & set(result.stdout + result.stderr)
        return result

    return run


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_a_sweep_over_blobs_picks_four_and_predict_repeats_its_labels(run):
    result = run(TRAIN, "experiment=blobs_sweep", "out=a")
    sweep = read("a/sweep.json")
    assert sweep["best_k"] == 4
    assert sweep["checkpoint"] in result.stdout
    assert names("a") == SWEEP_FILES | {f"k-{k}" for k in range(2, 9)}

    run(PREDICT, f"ckpt={sweep['checkpoint']}", "data=blobs", "out=b")
    np.testing.assert_array_equal(np.load("b/labels.npy"), np.load("a/k-4/labels.npy"))
    assert names(".") == {"a", "b"}


def test_a_k_above_the_rows_fails_alone(run):
    Path("表 (1).csv").write_text("身高,体重 (kg)\n1,2\n2,1\n9,8\n8,9\n20,1\n", encoding="utf-8")
    result = run(TRAIN, "-m", "k=2,9,3", "data.path=表 (1).csv", "data.columns=[身高,体重 (kg)]", "out=a", status=1)
    *finished, failed = read("a/sweep.json")["jobs"]
    assert [(job["k"], job["error"]) for job in finished] == [(2, None), (3, None)]
    assert result.stderr.count(failed["error"]) == 1
    assert names("a") == SWEEP_FILES | {"k-2", "k-3"}


def test_two_processes_write_one_folder_and_one_summary(run):
    result = run(TRAIN, "-m", "k=3,999,4", "trainer.devices=2", status=1, fresh=True)
    (folder,) = Path("runs").iterdir()
    assert names(folder) == SWEEP_FILES | {"k-3", "k-4"}
    assert read(folder / "sweep.json")["best_k"] == 4
    assert sum(read(folder / "k-4/summary.json")["sizes"]) == 400
    assert (result.stdout.count("Best K"), result.stderr.count("1 of 3 jobs failed")) == (1, 1)


def test_an_interrupted_sweep_resumes(start, run):
    options = ["-m", "k=2,50", "data=cloud", "model.algorithm=lloyd", "model.tol=0", "data.batch_size=2000"]
    options += ["checkpoint.every_steps=5", "trainer.enable_progress_bar=false"]
    process = start(TRAIN, *options, "out=a")
    wait_for(process, "a/k-50/checkpoints/*.ckpt")
    os.kill(process.pid, signal.SIGTERM)
    assert "out=a resume=true" in process.communicate()[1]
    assert process.returncode == 130
    assert not Path("a/k-50/summary.json").exists()
    finished_at = Path("a/k-2/summary.json").stat().st_mtime_ns

    run(TRAIN, *options, "out=a", "resume=true")
    assert Path("a/k-2/summary.json").stat().st_mtime_ns == finished_at
    assert [(job["k"], job["error"]) for job in read("a/sweep.json")["jobs"]] == [(2, None), (50, None)]


def test_a_killed_joblib_sweep_leaves_no_worker_and_resumes(start, run):
    options = ["-m", "k=2,50", "data=cloud", "model.algorithm=lloyd", "model.tol=0", "data.batch_size=2000", "out=a"]
    process = start(TRAIN, *options, "checkpoint.every_steps=1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    wait_for(process, "a/k-50/checkpoints/*.ckpt")
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    assert not Path("a/k-50/summary.json").exists()
    run(TRAIN, *options, "resume=true")
    assert names("a") == SWEEP_FILES | {"k-2", "k-50"}


def test_the_wheel_runs_outside_the_checkout(run, monkeypatch):
    for name in ("kmeans_lit", "conf"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source", fresh=True)
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *Path("dist").iterdir(), fresh=True)
    shutil.rmtree("source")

    # -S keeps an editable install of the checkout from filling in for what the wheel lacks.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["site", sysconfig.get_path("purelib")]))
    run("-S", "site/bin/kmeans-lit", "train", "-m", "k=4", "experiment=iris_holdout", "out=a", fresh=True)
    assert names("a") == SWEEP_FILES | {"k-4"}
    assert Path("site/kmeans_lit/py.typed").exists()
    assert len(list(Path("site").rglob("*.yaml"))) == len(list(ROOT.glob("conf/**/*.yaml")))

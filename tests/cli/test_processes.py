"""The commands as users start them: real processes and real training."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
TRAIN, PREDICT = (ROOT / "scripts" / name for name in ("train.py", "predict.py"))
SWEEP_FILES = {"sweep.csv", "sweep.json", "sweep.png", "report.html"}


@pytest.fixture(autouse=True)
def _on_loopback_with_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")


def run(*command, status=0):
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=300)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def names(folder):
    return {path.name for path in Path(folder).iterdir()}


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_a_sweep_over_blobs_picks_four_and_predict_repeats_its_labels():
    result = run(TRAIN, "experiment=blobs_sweep", "out=a")
    sweep = read("a/sweep.json")
    assert sweep["best_k"] == 4
    assert sweep["checkpoint"] in result.stdout
    assert names("a") == SWEEP_FILES | {f"k-{k}" for k in range(2, 9)}

    run(PREDICT, f"ckpt={sweep['checkpoint']}", "data=blobs", "out=b")
    np.testing.assert_array_equal(np.load("b/labels.npy"), np.load("a/k-4/labels.npy"))
    assert names(".") == {"a", "b"}


def test_a_k_above_the_rows_fails_alone():
    Path("表 (1).csv").write_text("身高,体重 (kg)\n1,2\n2,1\n9,8\n8,9\n20,1\n", encoding="utf-8")
    result = run(TRAIN, "-m", "k=2,9,3", "data.path=表 (1).csv", "data.columns=[身高,体重 (kg)]", "out=a", status=1)
    *finished, failed = read("a/sweep.json")["jobs"]
    assert [(job["k"], job["error"]) for job in finished] == [(2, None), (3, None)]
    assert result.stderr.count(failed["error"]) == 1
    assert names("a") == SWEEP_FILES | {"k-2", "k-3"}


def test_two_processes_write_one_folder_and_one_summary():
    result = run(TRAIN, "-m", "k=3,999,4", "trainer.devices=2", status=1)
    (folder,) = Path("runs").iterdir()
    assert names(folder) == SWEEP_FILES | {"k-3", "k-4"}
    assert read(folder / "sweep.json")["best_k"] == 4
    assert sum(read(folder / "k-4/summary.json")["sizes"]) == 400
    assert (result.stdout.count("Best K"), result.stderr.count("1 of 3 jobs failed")) == (1, 1)


def test_an_interrupted_sweep_resumes():
    options = ["-m", "k=2,50", "data=cloud", "model.algorithm=lloyd", "model.tol=0", "data.batch_size=2000"]
    options += ["checkpoint.every_steps=5", "trainer.enable_progress_bar=false"]
    with subprocess.Popen([sys.executable, TRAIN, *options, "out=a"], stderr=subprocess.PIPE, text=True) as process:
        while not list(Path("a/k-50").glob("checkpoints/*.ckpt")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(signal.SIGTERM)
        assert "out=a resume=true" in process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert not Path("a/k-50/summary.json").exists()
    finished_at = Path("a/k-2/summary.json").stat().st_mtime_ns

    run(TRAIN, *options, "out=a", "resume=true")
    assert Path("a/k-2/summary.json").stat().st_mtime_ns == finished_at
    assert [(job["k"], job["error"]) for job in read("a/sweep.json")["jobs"]] == [(2, None), (50, None)]


def test_the_wheel_runs_outside_the_checkout(monkeypatch):
    for name in ("kmeans_lit", "conf"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *Path("dist").iterdir())
    shutil.rmtree("source")

    # -S keeps an editable install of the checkout from filling in for what the wheel lacks.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["site", sysconfig.get_path("purelib")]))
    run("-S", "site/bin/kmeans-lit", "train", "-m", "k=4", "experiment=iris_holdout", "out=a")
    assert names("a") == SWEEP_FILES | {"k-4"}

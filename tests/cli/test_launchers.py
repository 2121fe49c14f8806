"""Hydra's launchers and sweepers, each ending in our summary."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.processes import TRAIN, finish

# Stand-ins for SLURM, which start one job at once.
SBATCH = 'SLURM_JOB_ID=7 bash "$1" >job.log 2>&1 & echo Submitted batch job 7'
SRUN = """
while [ "$1" != "$PYTHON" ]; do shift; done
export SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_NODEID=0 SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST=127.0.0.1
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & done; wait
"""


def sweep(folder):
    assert Path(folder, "report.html").exists()
    return json.loads(Path(folder, "sweep.json").read_text())


def test_a_submitit_sweep_ends_in_the_summary(start):
    output = finish(start(TRAIN, "-m", "k=4,999", "hydra/launcher=submitit_local", "out=a"), succeeds=False)
    found = sweep("a")
    assert found["best_k"] == 4 and "Best K" in output
    assert [bool(job["error"]) for job in found["jobs"]] == [False, True] and found["jobs"][1]["error"] in output
    assert list(Path().iterdir()) == [Path("a")] and not list(Path("a/.kmeans-lit").glob("launcher-*"))


def test_a_slurm_job_of_two_tasks_ends_in_the_summary(start, monkeypatch, port):
    Path("bin").mkdir()
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": ""}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{script}")
        Path("bin", name).chmod(0o700)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("MASTER_PORT", str(port))
    launcher = "hydra/launcher=submitit_slurm", "hydra.launcher.tasks_per_node=2"
    finish(start(TRAIN, "-m", "k=4", *launcher, "trainer.devices=2", "out=a"))
    assert sweep("a")["best_k"] == 4 and sum(json.loads(Path("a/k-4/summary.json").read_text())["sizes"]) == 400


def test_an_optuna_search_finds_the_blobs_and_resumes(cli):
    options = ["train", "hparams_search=optuna", "hydra.sweeper.n_trials=8", "k=3,4,5,999", "out=a"]
    options.append("model.init=random,k-means++")
    result = cli(*options)
    found = sweep("a")
    assert found["best_k"] == 4 and result.status == any(job["error"] for job in found["jobs"])
    assert 2 < len(found["jobs"]) <= 8
    cli(*options, "resume=true")
    assert sweep("a") == found


def test_the_default_search_finds_the_four_blobs(cli):
    assert cli("train", "hparams_search=optuna", "out=a").status == 0
    assert sweep("a")["best_k"] == 4


@pytest.mark.parametrize(("score", "side"), [("calinski_harabasz", 1), ("davies_bouldin", -1)])
def test_optuna_climbs_the_chosen_score(cli, recorded, failures, monkeypatch, score, side):
    import optuna

    studies, create = [], optuna.create_study
    monkeypatch.setattr(optuna, "create_study", lambda **options: studies.append(create(**options)) or studies[-1])
    cli("train", "hparams_search=optuna", "hydra.sweeper.n_trials=4", f"score={score}", "out=a")
    assert studies[0].direction.name == ("MAXIMIZE" if side > 0 else "MINIMIZE")
    assert {trial.params["k"] for trial in studies[0].trials} == {options.k for options in recorded}

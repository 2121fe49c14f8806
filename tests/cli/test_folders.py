"""Who may work in a folder, and what a sweep may write there."""

import os
import shutil
import signal
import stat
import time
from pathlib import Path

import numpy as np
import pytest

from tests.processes import TRAIN, finish, wait_for

# Its job forks, as a loader does, and then both wait.
WORKING = """
import os, pathlib, signal, sys, kmeans_lit.cli, kmeans_lit.runs.jobs

def work(*arguments):
    if os.fork():
        pathlib.Path("working").touch()
    signal.pause()

kmeans_lit.runs.jobs.train = kmeans_lit.runs.jobs.predict = work
kmeans_lit.cli.main()
"""
COMMANDS = ["train k=5 out=c", "train out=c resume=true", "train -m k=2,3 out=c", "predict ckpt=m out=c"]


@pytest.mark.parametrize(
    ("first", "refused", "allowed"),
    [
        ("train k=8 out=c", [*COMMANDS, "train out=link"], "train out=c/k-3"),
        ("predict ckpt=m out=c", COMMANDS, "train out=d"),
        ("train -m k=2,3 out=c", [*COMMANDS, "train out=c/k-2", "predict out=link/k-3"], "train out=c/other"),
        ("train out=c/k-3", ["train -m k=2,3 out=c resume=true"], "train out=c/k-2"),
    ],
)
def test_a_command_owns_its_folder_until_it_is_killed(cli, recorded, start, first, refused, allowed):
    Path("link").symlink_to("c")
    process = start("-c", WORKING, *first.split())
    wait_for(process, "working")
    before = set(Path("c").rglob("*"))
    for command in refused:
        result = cli(*command.split())
        assert result.status == 1 and "Another command is working in" in result.err
    assert not recorded and set(Path("c").rglob("*")) == before
    assert cli(*allowed.split()).status == 0

    os.kill(process.pid, signal.SIGKILL)
    while process.returncode is None:
        time.sleep(0.01)
    assert cli(*refused[0].split()).status == 0


def test_the_refusal_does_not_wait_for_torch(start):
    wait_for(start("-c", WORKING, "train", "out=c"), "working")
    output = finish(start("-X", "importtime", TRAIN, "out=c", fresh=True), succeeds=False)
    assert "Another command" in output and "torch" not in output.split()


@pytest.mark.parametrize("resume", ["false", "true"])
@pytest.mark.parametrize("name", ["sweep.csv", "sweep.png", "report.html", "sweep.json"])
def test_a_users_file_stops_a_sweep_before_its_first_job(cli, recorded, name, resume):
    Path(name).write_text("{}")
    assert f"{name} would be replaced" in cli("train", "-m", "k=2,3", "out=.", f"resume={resume}").err
    assert not recorded and list(Path().iterdir()) == [Path(name)] and Path(name).read_text() == "{}"


def test_a_sweep_without_a_ledger_widens(cli, recorded):
    cli("train", "-m", "k=2", "out=a")
    shutil.rmtree("a/.kmeans-lit")
    assert cli("train", "-m", "k=2,3", "out=a", "resume=true").status == 0


def test_a_sweeps_files_are_as_private_as_its_most_private_input(cli):
    for name in ("open.npy", "private.npy"):
        np.save(name, np.arange(9.0))
    Path("private.npy").chmod(0o600)
    assert cli("train", "-m", "k=2", "data.path=private.npy,open.npy", "out=a").status == 0
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path("a").iterdir() if path.is_file()] == [0o600] * 4

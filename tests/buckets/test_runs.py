"""Commands whose input and `out` are in a bucket."""

import json
import os
import random
import signal
import stat
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from kmeans_lit.errors import UserError
from kmeans_lit.io.remote import locate
from kmeans_lit.runs.folder import lock
from kmeans_lit.runs.folder.bucket import folder_at, scratch_folder
from kmeans_lit.runs.folder.lock import locking
from kmeans_lit.runs.results import profiling
from tests.processes import PREDICT, TRAIN, finish
from tests.support import blobs, brute_force

ROWS, CLASSES = blobs(3000, 4, 6, spread=30)  # so that a fit takes all its passes
STEPS = ["k=6", "data.batch_size=300", "trainer.max_epochs=2", "model.tol=0", "model.sample_size=100"]
RESULTS = ["centers.npy", "labels.npy", "distances.npy"]


@pytest.fixture
def rows(s3):
    np.save("rows.npy", ROWS)
    for number, shard in enumerate(np.array_split(ROWS, 11)):
        s3.save(f"rows/part-{number}.npy", shard)
    return f"data.path={s3.bucket}/rows"


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(profiling, "write_clusters", lambda *_: {})  # most of a small job's time


def assert_same(s3, out, local, names=RESULTS):
    assert [name for name in names if s3.get(f"{out}/{name}") != Path(local, name).read_bytes()] == []


def test_train_and_predict_through_requests_that_fail_now_and_then(s3, rows, command):
    np.save("classes.npy", CLASSES), np.save("init.npy", ROWS[::500]), np.save("weights.npy", CLASSES + 1.0)
    options = [*STEPS, "results.members=true"]
    sides = {
        "data.ids": "classes.npy",
        "data.label": "classes.npy",
        "data.weight": "weights.npy",
        "model.init": "init.npy",
    }
    command("train", *options, "data.path=rows.npy", *(f"{key}={name}" for key, name in sides.items()), "out=local")
    chance, out = random.Random(0), f"{s3.bucket}/run"
    s3.fault = lambda request: chance.random() < 0.1 and chance.choice([500, 503])
    urls = [f"{key}={s3.save(name, np.load(name))}" for key, name in sides.items()]
    assert f"Results are in {out}" in command("train", *options, rows, *urls, f"out={out}")

    assert_same(s3, out, "local", [*RESULTS, "labels.parquet", "members/part-00000.parquet"])
    assert s3.names(out) == sorted(
        str(file.relative_to("local")) for file in Path("local").rglob("*") if file.is_file()
    )
    assert [one.path for one in s3.requests if one.method == "PUT" and "lock" not in one.path][-1].endswith(
        "summary.json"
    )
    assert not Path("s3:").exists()

    command("predict", rows, f"ckpt={out}/model.ckpt", "out=new")
    assert (np.load("new/labels.npy") == brute_force(ROWS, s3.load(f"{out}/centers.npy"))[0]).all()
    assert stat.S_IMODE(Path("new/labels.npy").stat().st_mode) == 0o600


@pytest.mark.parametrize("devices", [1, 2])
def test_a_killed_run_resumes_to_the_same_bits(s3, rows, start, devices):
    out, placed = f"{s3.bucket}/run", f"trainer.devices={devices}"
    finish(start(TRAIN, *STEPS, placed, "data.path=rows.npy", "out=local"))
    arguments = [*STEPS, placed, rows, f"out={out}", "checkpoint.every_steps=6"]
    killed = start(TRAIN, *arguments)
    s3.fault = lambda request: "step-000000000018" in request.path and (os.killpg(killed.pid, signal.SIGKILL) or 500)
    finish(killed, succeeds=False)
    s3.fault = lambda request: None
    assert ".kmeans-lit/lock" in s3.names(out) and "summary.json" not in s3.names(out)

    assert "is locked" not in finish(start(TRAIN, *arguments, "resume=true"))
    assert_same(s3, out, "local")
    assert len(s3.downloads("/rows/part-0.npy")) == 1  # for all processes of both commands
    assert len(s3.names(f"{out}/checkpoints")) == 2 and s3.names(f"{out}/.kmeans-lit") == ["written"]
    assert "version_1/metrics.csv" in s3.names(f"{out}/logs")

    finish(start(PREDICT, placed, rows, f"ckpt={out}/model.ckpt", f"out={s3.bucket}/new"))
    assert_same(s3, f"{s3.bucket}/new", "local", ["labels.npy"])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_sweep_fetches_once_and_reports_in_the_bucket(s3, rows, start, devices):
    out = f"{s3.bucket}/sweep"
    arguments = ["-m", "k=2,6", "trainer.max_epochs=1", rows, f"out={out}", f"trainer.devices={devices}"]
    assert f"Report: {out}/report.html" in finish(start(TRAIN, *arguments))
    choice = json.loads(s3.get(f"{out}/sweep.json"))
    assert choice["checkpoint"] == f"{out}/k-{choice['best_k']}/model.ckpt"
    assert len(s3.downloads("/rows/part-0.npy")) == 1 and s3.downloads("/k-6/snapshot.npz")
    assert (s3.load(f"{out}/k-6/labels.npy") == brute_force(ROWS, s3.load(f"{out}/k-6/centers.npy"))[0]).all()
    assert "holds a sweep" in finish(start(TRAIN, *arguments), succeeds=False)


def test_a_store_that_fails_for_good_ends_the_run_with_its_checkpoint_intact(s3, rows, command, no_pictures):
    out, down = f"{s3.bucket}/run", []
    command("train", *STEPS, "data.path=rows.npy", "out=local")
    arguments = ["train", *STEPS, rows, f"out={out}", "checkpoint.every_steps=6"]
    s3.fault = lambda request: down.append(1) or 500 if down or "step-000000000018" in request.path else None
    error = command(*arguments, succeeds=False).partition("Error: ")[2]
    assert error.startswith("The store keeps failing") and "resume=true" in error and error.count("\n") == 1
    assert s3.names(f"{out}/checkpoints") == ["step-000000000006.ckpt", "step-000000000012.ckpt"]

    s3.fault = lambda request: request.method == "GET" and request.path.endswith(".ckpt") and 500
    s3.delete(f"{out}/.kmeans-lit/lock")  # whose process, this one, lives on
    assert "Delete" not in command(*arguments, "resume=true", succeeds=False)
    s3.reset()
    s3.delete(f"{out}/.kmeans-lit/lock")
    command(*arguments, "resume=true")
    assert_same(s3, out, "local")


def test_what_we_did_not_write_is_never_replaced(s3, rows, command, no_pictures):
    out = f"{s3.bucket}/run"
    arguments = ["train", *STEPS, rows, f"out={out}", "resume=true"]
    s3.put(mine := f"{out}/centers.npy", b"mine")
    assert f"{mine} would be replaced" in command(*arguments, succeeds=False)
    assert s3.names(out) == ["centers.npy"]

    s3.delete(mine)  # and it returns just as ours is on its way
    s3.fault = lambda request: (
        request.method == "PUT" and request.path.endswith("centers.npy") and s3.put(mine, b"mine")
    )
    assert f"{mine} would be replaced" in command(*arguments, succeeds=False)
    assert s3.get(mine) == b"mine" and "summary.json" not in s3.names(out)

    s3.reset(), s3.delete(mine)
    command(*arguments)
    assert "already holds a run" in command(*arguments[:-1], succeeds=False)
    labels = s3.get(f"{out}/labels.npy")
    s3.delete(f"{out}/labels.npy")
    command(*arguments)
    assert s3.get(f"{out}/labels.npy") == labels
    longer = [*arguments, "trainer.max_epochs=3", f"data.path={out}/distances.npy"]
    assert "it is an input" in command(*longer, succeeds=False)


def test_one_command_at_a_time(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    out = locate(f"{s3.bucket}/sweep")
    for first, second in [((out, False), (out, False)), ((out, True), (out / "k-2", False))]:
        for held, wanted in {(first, second), (second, first)}:
            with locking(*held), pytest.raises(UserError, match="Another command is working"), locking(*wanted):
                pass
    assert s3.names(s3.bucket) == []

    monkeypatch.setattr(lock, "STALE_SECONDS", 0.3)
    s3.put(f"{out}/.kmeans-lit/lock", json.dumps({"machine": "another", "process": 1, "token": "old"}).encode())
    began = time.monotonic()
    with locking(out, False):
        assert time.monotonic() - began >= 0.3


def test_a_command_that_has_lost_its_folder_writes_no_more(s3):
    stalled, successor = (folder_at(locate(f"{s3.bucket}/run")) for _ in range(2))
    stalled.write("a", memoryview(b"first"))
    successor.write("a", memoryview(b"second"))
    with pytest.raises(UserError, match="taken over"):
        stalled.write("a", memoryview(b"late"))
    assert s3.get(f"{s3.bucket}/run/a") == b"second"


def test_the_lock_and_the_results_take_few_requests(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 3600)
    folder, names = folder_at(out := locate(f"{s3.bucket}/run")), ["a", "b", "c"]
    with locking(out, False), folder.staging():
        assert len(s3.requests) <= 4
        folder.require_free(names)
        folder.stage(names)
        s3.reset()
        folder.publish(names)
        assert len(s3.requests) <= 3 + len(names)  # the ledger is read and written, and the folder listed
    assert s3.names(str(out)) == [".kmeans-lit/written", *names]


def test_the_empty_lock_of_a_folder_that_was_copied_from_a_disk_is_taken_over(s3):
    s3.put(f"{s3.bucket}/run/.kmeans-lit/lock", b"")
    with locking(locate(f"{s3.bucket}/run"), False):
        assert json.loads(s3.get(f"{s3.bucket}/run/.kmeans-lit/lock"))["process"] == os.getpid()


def test_the_next_command_removes_a_killed_ones_scratch_folder_and_no_other(start, tmp_path, monkeypatch):
    finish(start("-c", "pass"))  # a first start makes a temporary folder of its own
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    program = f"""
import os, tempfile
from kmeans_lit.runs.folder.bucket import scratch_folder
tempfile.tempdir = {str(tmp_path)!r}
with scratch_folder():
    os.kill(os.getpid(), 9)
"""
    with scratch_folder() as living:
        finish(start("-c", program), succeeds=False)
        assert len(list(tmp_path.iterdir())) == 2
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {living, new} and stat.S_IMODE(new.stat().st_mode) == 0o700
    assert not any(tmp_path.iterdir())


def test_an_out_that_cannot_be_written_is_refused_at_once(s3, command):
    assert "no such bucket" in command("train", "out=s3://absent/run", succeeds=False)
    s3.fault = lambda request: request.method == "PUT" and 403
    assert "credentials" in command("train", f"out={s3.bucket}/run", succeeds=False)
    assert "No store is known as s4://" in command("train", "out=s4://bucket/run", succeeds=False)
    assert "only read" in command("train", f"out={s3.url}/run", succeeds=False)
    assert "needs both slashes" in command("train", "out=s3:/bucket/run", succeeds=False)
    assert not any(Path().iterdir())

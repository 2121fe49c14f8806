import os
import pickle
import resource
import shutil
import signal
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from kmeans_lit import KMeansModule
from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.runs.training import read_checkpoint, saved_in
from tests.support import ROOT, train

ROWS = np.random.default_rng(0).random((2000, 4))


def run(out, algorithm="minibatch", rows=ROWS, k=9, holdout=0, **options):
    model = {"algorithm": algorithm, "sample_size": 40, "tol": 1e-3}
    return train(out, {"path": rows, "batch_size": 500, "holdout": holdout}, model, k=k, resume=True, **options)


def files(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.fixture
def at_step(monkeypatch):
    """Return a function that has an action run once, just before the given training step."""

    def schedule(step, action):
        pending = [action]

        def hook(module, batch, index):
            if module.trainer.global_step + 1 == step and pending:
                pending.pop()()

        monkeypatch.setattr(KMeansModule, "on_train_batch_start", hook)

    return schedule


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 6), (signal.SIGINT, 8)])
def test_a_signal_saves_and_the_run_goes_on_to_the_same_bits(tmp_path, at_step, algorithm, number, step):
    whole = run(tmp_path / "whole", algorithm)
    at_step(step, lambda: os.kill(os.getpid(), number))
    with pytest.raises(Interrupted):
        run(tmp_path / "out", algorithm)
    assert read_checkpoint(saved_in(tmp_path / "out")[-1])["global_step"] == step
    assert not (tmp_path / "out/summary.json").exists()
    assert run(tmp_path / "out", algorithm)["epochs"] == whole["epochs"] > 2
    assert (tmp_path / "out/centers.npy").read_bytes() == (tmp_path / "whole/centers.npy").read_bytes()


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
@pytest.mark.parametrize("step", [6, 8])
def test_validation_changes_no_bit_of_a_resumed_run(tmp_path, at_step, algorithm, step):
    whole = run(tmp_path / "whole", algorithm, holdout=0.2, trainer={"limit_val_batches": 0})
    at_step(step, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Interrupted):
        run(tmp_path / "out", algorithm, holdout=0.2)
    assert run(tmp_path / "out", algorithm, holdout=0.2)["epochs"] == whole["epochs"] > 2
    assert (tmp_path / "out/centers.npy").read_bytes() == (tmp_path / "whole/centers.npy").read_bytes()
    assert "val_inertia" in (tmp_path / "out/logs/version_1/metrics.csv").read_text()


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 6}, {"max_steps": 8}, {"max_time": 0}])
def test_a_finished_run_is_left_alone_unless_its_limit_rose(tmp_path, limit):
    out, whole = tmp_path / "out", run(tmp_path / "whole", "lloyd", trainer={"max_epochs": 4})
    first, before = run(out, "lloyd", trainer=limit), files(out)
    assert first["stopped"] in limit and run(out, "lloyd", trainer=limit) == first and files(out) == before
    longer = run(out, "lloyd", trainer={"max_epochs": 4})
    assert (longer["epochs"], longer["inertia"]) == (4, whole["inertia"])


def test_a_crash_after_the_last_step_needs_no_more_training(tmp_path):
    first = run(tmp_path / "out")
    (tmp_path / "out/summary.json").unlink()
    assert run(tmp_path / "out") | {"seconds": 0} == first | {"seconds": 0}


@pytest.mark.parametrize("finished", [True, False])
def test_other_data_or_options_are_refused(tmp_path, finished):
    out = tmp_path / "out"
    run(out)
    if not finished:
        (out / "summary.json").unlink()
    before = files(out)
    for change, reason in (({"k": 8}, r"k=9 \(now 8\)"), ({"rows": ROWS + 1}, "other data"), ({"seed": 1}, "seed=0")):
        with pytest.raises(UserError, match=reason):
            run(out, **change)
    with pytest.raises(UserError, match="already holds a run"):
        train(out)
    assert files(out) == before


@pytest.mark.parametrize("first", [0, 123_456, 999_000])
def test_rows_reversed_anywhere_in_a_large_file_are_refused(tmp_path, first):
    rows, limit = np.random.default_rng(0).random((1_000_000, 6), np.float32), {"max_steps": 1}
    data, model = {"path": rows}, {"sample_size": 10}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr("kmeans_lit.runs.finishing.label_and_score", Mock(side_effect=Interrupted))
        train(tmp_path / "out", data, model, limit, k=2)
    rows[first : first + 1000] = rows[first : first + 1000][::-1].copy()
    with pytest.raises(UserError, match="other data"):
        train(tmp_path / "out", data, model, limit, k=2, resume=True)


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:999] + b"?" + b[1000:]])
def test_a_damaged_checkpoint_is_named_and_the_one_before_still_resumes(tmp_path, damage):
    out = tmp_path / "out"
    first = run(out, every_steps=3)
    (out / "summary.json").unlink()
    older, newest = saved_in(out)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.raises(UserError, match=f"{newest.name} is damaged.*{older.name}"):
        run(out)
    newest.unlink()
    assert run(out)["inertia"] == first["inertia"]


def test_a_write_that_fails_leaves_the_last_checkpoint_whole(tmp_path, at_step):
    out, limits = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1])))  # as a full disk would
    try:
        with pytest.raises(UserError, match=r"Cannot write to .*checkpoints"):
            run(out, every_steps=1, logger="none")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [read_checkpoint(path)["global_step"] for path in sorted((out / "checkpoints").iterdir())] == [1, 2]


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to"):
        train(tmp_path / "file" / "out")


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_loading_runs_no_code(tmp_path):
    torch.save({"format_version": 1, "state_dict": Payload(tmp_path / "ran")}, tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="not a kmeans_lit checkpoint"):
        read_checkpoint(tmp_path / "model.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        KMeansModule.load_from_checkpoint(tmp_path / "model.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_version_1_checkpoint_resumes_mid_epoch(tmp_path):
    stored = ROOT / "tests/fixtures/v1"
    shutil.copytree(stored / "checkpoints", tmp_path / "out/checkpoints")
    data = {"path": stored / "rows.npy", "label": stored / "classes.npy", "scale": "standard", "batch_size": 50}
    summary = train(tmp_path / "out", data, {"sample_size": 10}, k=3, resume=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out/labels.npy"), np.load(stored / "labels.npy"))
    assert summary["accuracy"] == 1


@pytest.mark.usefixtures("max_steps_interrupts")
def test_a_run_that_took_true_and_false_for_text_resumes_with_its_own_columns(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(200, 2))
    (path := tmp_path / "t.csv").write_text("x,flag,y\n" + "".join(f"{x},{x * y > 0},{y}\n" for x, y in rows))
    data = {"path": path, "batch_size": 50}
    with monkeypatch.context() as as_in_format_1:
        as_in_format_1.setattr("kmeans_lit.tabular.kinds.is_true_or_false", lambda *_: False)
        as_in_format_1.setattr("kmeans_lit.tabular.kinds.ReadingChoice.auto_reads", lambda *_: False)
        whole = train(tmp_path / "whole", data, {"sample_size": 10}, {"max_steps": 3}, k=3)
        train(tmp_path / "out", data, {"sample_size": 10}, {"max_steps": 1}, k=3)
    for steps in (2, 3, 3):
        summary = train(tmp_path / "out", data, {"sample_size": 10}, {"max_steps": steps}, k=3, resume=True)
    assert (summary["columns"], summary["inertia"]) == (["x", "y"], whole["inertia"])


def test_a_version_1_run_that_took_printed_vectors_for_text_resumes_with_its_own_columns(tmp_path):
    stored = ROOT / "tests/fixtures/v1/printed_vectors"
    (tmp_path / "out").mkdir()
    shutil.copy(stored / "model.ckpt", tmp_path / "out")
    assert train(tmp_path / "out", {"path": stored / "table.csv"}, resume=True)["columns"] == ["a", "b"]
    np.testing.assert_array_equal(np.load(tmp_path / "out/labels.npy"), np.load(stored / "labels.npy"))

"""A command replaces only what it wrote, writes again what is lost, and shows the input's rows to nobody new."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kmeans_lit import KMeansModule
from kmeans_lit.cli import main
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.remote import locate
from kmeans_lit.runs import folder
from kmeans_lit.runs.folder import lock
from kmeans_lit.runs.jobs import predict
from kmeans_lit.runs.results import plan as results
from tests.support import blobs, train

ROWS = blobs(200, 2, 4, spread=5)[0]
RESULTS = ["labels.npy", "distances.npy", "centers.npy", "labels.csv", "centers.csv", "clusters.png", "snapshot.npz"]
RESULTS += ["model.npz", "model.ckpt", "summary.json"]
OUT = Path("out")


@pytest.fixture(autouse=True)
def _beside_a_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(ROWS, columns=["x", "y"]).to_csv("rows.csv", index=False)
    before = os.umask(0o022)
    yield
    os.umask(before)


def run(out=OUT, path="rows.csv", epochs=1, init="random", trainer=None, **options):
    limits = {"max_epochs": epochs} | (trainer or {})
    return train(out, {"path": path}, {"algorithm": "lloyd", "init": init}, limits, k=7, **options)


def label(out, path="rows.csv"):
    return predict(PredictConfig("out/model.ckpt", out, data=DataConfig(path=path)))


def files(top=OUT):
    return {path: path.read_bytes() for path in top.rglob("*") if path.is_file()}


def mine(*names):
    for name in names:
        (OUT / name).parent.mkdir(parents=True, exist_ok=True)
        (OUT / name).write_text("mine")


def untouched(*names):
    return all((OUT / name).read_bytes() == b"mine" for name in names)


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", [*RESULTS, "checkpoints", "checkpoints/step-000000000001.ckpt"])
def test_a_users_file_in_the_way_is_refused_before_training(name, resume, monkeypatch):
    monkeypatch.delattr(KMeansModule, "training_step")
    mine(name)
    with pytest.raises(UserError, match=r"would be replaced|holds a run|not a writable|not the summary|damaged"):
        run(resume=resume)
    assert files() == {OUT / name: b"mine"}


def test_a_users_other_files_stay():
    names = [".partial/labels.npy", "checkpoints/step-1.ckpt", "checkpoints/.writing", "logs/version_0/metrics.csv"]
    mine(*names)
    run(epochs=3, every_steps=1)
    assert untouched(*names) and len(list(OUT.glob("checkpoints/step-0*"))) == 2


def test_an_input_is_never_replaced():
    shutil.copy("rows.csv", "centers.csv")
    with pytest.raises(UserError, match=r"centers\.csv would be replaced, but it is an input"):
        run(Path(), "centers.csv")
    OUT.mkdir()
    np.save("out/centers.npy", ROWS[:7])
    with pytest.raises(UserError, match=r"centers\.npy would be replaced, but it is an input"):
        run(init="out/centers.npy")


@pytest.mark.parametrize("target", ["../rows.csv", "../nowhere"])
def test_a_link_is_neither_replaced_nor_followed(target):
    OUT.mkdir()
    (OUT / "labels.csv").symlink_to(target)
    with pytest.raises(UserError, match=r"labels\.csv would be replaced"):
        run()


def test_a_result_that_has_become_an_input_is_kept():
    run()
    for path in (OUT / "summary.json", OUT / "model.ckpt", *OUT.glob("checkpoints/*")):
        path.unlink()
    Path("link.npy").symlink_to("out/labels.npy")
    before = files()
    with pytest.raises(UserError, match=r"labels\.npy would be replaced, but it is an input"):
        train(OUT, {"path": "rows.csv", "label": "link.npy"}, resume=True)
    assert files() == before


def test_predict_keeps_its_input():
    run()
    shutil.copy("rows.csv", "labels.csv")
    with pytest.raises(UserError, match="it is an input"):
        label(".", "labels.csv")


def test_an_edited_result_is_the_users_and_a_copied_folder_is_still_ours():
    run()
    shutil.copytree(OUT, "copy", copy_function=shutil.copy)
    assert run(Path("copy"), epochs=2, resume=True)["epochs"] == 2
    mine("labels.csv")
    with pytest.raises(UserError, match="changed since"):
        run(epochs=2, resume=True)
    (OUT / "labels.npy").unlink()
    run(resume=True)
    assert untouched("labels.csv") and (OUT / "labels.npy").exists()


@pytest.mark.parametrize(("module", "function"), [(results, "write_centers"), (folder, "_link")])
def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_fit(module, function):
    original = getattr(module, function)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=r"clusters\.png would be replaced"):
        patch.setattr(module, function, lambda *given: (appear(given[0]), original(*given))[1])
        run()
    assert untouched("clusters.png") and not (OUT / "summary.json").exists()
    (OUT / "clusters.png").unlink()
    assert run(resume=True)["epochs"] == 1


def appear(place):
    if "staging" in getattr(place, "folder", place).parts:
        mine("clusters.png")


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *((name, {}) for name in RESULTS),
        *((name, {"max_time": 0, "max_epochs": 9}) for name in ("labels.npy", "model.ckpt", "summary.json")),
    ],
)
def test_a_deleted_result_is_written_again(name, limit):
    first, before = run(trainer=limit), files()
    (OUT / name).unlink()
    assert run(trainer=limit, resume=True) | {"seconds": 0} == first | {"seconds": 0}
    assert all((OUT / name).read_bytes() == before[OUT / name] for name in RESULTS[:-2])
    assert json.loads((OUT / "summary.json").read_bytes())["inertia"] == first["inertia"]
    np.testing.assert_array_equal(
        KMeansModule.load_from_checkpoint("out/model.ckpt").centers, np.load("out/centers.npy")
    )


@pytest.mark.parametrize("state", ["finished", "half published", "without its summary"])
def test_a_folder_without_a_ledger_resumes(state):
    run()
    shutil.rmtree(OUT / ".kmeans-lit")
    if state == "half published":
        (OUT / ".partial").mkdir()
        for name in ("model.ckpt", "snapshot.npz", "summary.json"):
            (OUT / name).rename(OUT / ".partial" / name)
    elif state == "without its summary":
        (OUT / "summary.json").unlink()
    assert run(epochs=3, every_steps=1, resume=True)["epochs"] == 3
    assert len(list(OUT.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize("finished", [True, False])
def test_a_users_file_in_a_folder_without_a_ledger_is_kept(finished):
    run()
    shutil.rmtree(OUT / ".kmeans-lit")
    for name in RESULTS:
        os.utime(OUT / name, (0, 0)) if finished else (OUT / name).unlink()
    mine("clusters.png")
    with pytest.raises(UserError, match=r"clusters\.png would be replaced"):
        run(epochs=2, resume=True)


@pytest.mark.parametrize(("given", "made"), [(0o600, 0o600), (0o440, 0o640), (0o604, 0o600), (0o666, 0o644)])
def test_no_file_is_ever_more_readable_than_the_least_readable_input(given, made, monkeypatch):
    np.save("weights.npy", np.ones(len(ROWS)))
    Path("weights.npy").chmod(given)
    modes, touch = set(), Path.touch

    def note(path, *given, **options):
        touch(path, *given, **options)
        if OUT in path.parents:
            modes.add(stat.S_IMODE(path.stat().st_mode))

    monkeypatch.setattr(Path, "touch", note)
    train(OUT, {"path": "rows.csv", "weight": "weights.npy"})
    label("new")  # which has the model among its inputs
    written = [*OUT.glob("[!.]*.*"), *OUT.glob("checkpoints/*"), *Path("new").glob("[!.]*")]
    assert len(written) == 15 and {stat.S_IMODE(path.stat().st_mode) for path in written} == modes == {made}


def test_another_group_may_not_read():
    status = os.stat_result((0o640, 0, 0, 0, 0, 5, 0, 0, 0, 0))
    assert (folder._mode_like(status, 5), folder._mode_like(status, 6)) == (0o660, 0o600)


def test_an_input_that_is_refused_as_it_is_read_leaves_no_folder():
    np.save("gap.npy", [[0.0], [np.nan]])
    with pytest.raises(UserError, match="missing value"):
        run(Path("a/b"), "gap.npy")
    assert not Path("a").exists()


def readers_beside_the_owner(file):
    """Return "group" and "all", as far as they can reach and read a file from the working folder."""
    modes = [file.stat().st_mode >> 2, *(above.stat().st_mode for above in file.parents[:-1])]
    return {who for who, bit in (("group", 0o010), ("all", 0o001)) if all(mode & bit for mode in modes)}


@pytest.mark.parametrize(
    ("mode", "path", "readers"),
    [
        (0o700, "home/data/rows.csv", set()),
        (0o700, "link.csv", set()),
        (0o744, "home/data/rows.csv", set()),
        (0o750, "home/data/rows.csv", {"group"}),
        (0o711, "home/data/rows.csv", {"group", "all"}),
    ],
)
def test_a_closed_folder_above_the_input_closes_every_file_of_the_run(mode, path, readers):
    Path("home/data").mkdir(parents=True)
    Path("link.csv").symlink_to(Path("rows.csv").rename("home/data/rows.csv"))
    Path("home").chmod(mode)
    train(OUT, {"path": path})
    files = [file for file in OUT.rglob("*") if file.is_file()]
    assert {"labels.csv", "metrics.csv", "written"} <= {file.name for file in files}
    assert [file for file in files if readers_beside_the_owner(file) != readers] == []


def test_it_closes_those_of_a_sweep_and_a_prediction_too():
    Path("home").mkdir(0o700)
    Path("rows.csv").rename("home/rows.csv")
    assert main(["train", "-m", "k=2,3", "data.path=home/rows.csv", "out=out"]) == 0
    assert main(["predict", "ckpt=out/k-2/model.ckpt", "data.path=home/rows.csv", "out=out/new"]) == 0
    files = [file for file in OUT.rglob("*") if file.is_file()]
    assert {"report.html", "config.yaml"} <= {file.name for file in files}
    assert list(filter(readers_beside_the_owner, files)) == []


def mode_of_a_result(out, inputs):
    (results := folder.Folder(Path(out))).protect(map(locate, inputs))
    results.write("result", memoryview(b""))
    return stat.S_IMODE(Path(out, "result").stat().st_mode)


def test_a_closed_folder_above_both_guards_the_results_itself():
    Path().chmod(0o700)
    assert mode_of_a_result("out", ["rows.csv"]) == 0o644
    assert mode_of_a_result("unknown", ["memory://rows.csv"]) == 0o600


def test_the_groups_bits_are_not_trusted_under_an_access_control_list(monkeypatch):
    Path("rows.csv").chmod(0o640)  # as a file of 0600 shows after `setfacl -m u:ada:r`
    monkeypatch.setattr(os, "listxattr", lambda place: ["system.posix_acl_access"] * (place.name == "rows.csv"))
    assert mode_of_a_result("out", ["rows.csv"]) == 0o600


@pytest.mark.parametrize("sweep", [False, True])
def test_a_disk_without_locks_still_keeps_a_second_command_out(sweep, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(lock.fcntl, "lockf", no_locks)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.3)
    with lock.locking(OUT, sweep), pytest.raises(UserError, match="Another command"), lock.locking(OUT, False):
        pass
    assert not OUT.exists()

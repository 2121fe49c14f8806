"""From a command line to a job's options, with the job itself replaced by a recorder."""

import shlex
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

TRAIN = Path(__file__).parents[2] / "scripts" / "train.py"


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("data.path", "données 数据 (1) [a=b] #2~.csv", "données 数据 (1) [a=b] #2~.csv"),
        ("data.path", "O'Brien\\part*.npy", "O'Brien\\part*.npy"),
        ("data.path", "'a, b.csv'", "a, b.csv"),
        ("data.path", "~/a.csv", str(Path.home() / "a.csv")),
        ("data.path", "null", None),
        ("out", "2026_01,b", "2026_01,b"),
        (
            "data.columns",
            "[Annual Income (k$), len [cm],身高,3,'4','a,b']",
            ["Annual Income (k$)", "len [cm]", "身高", 3, "4", "a,b"],
        ),
        ("data.columns", "a,b", ["a", "b"]),
        ("data.columns", "<b>x</b>", ["<b>x</b>"]),
        ("data.categories", "[门店,2]", ["门店", 2]),
        ("data.log", "销售额 (元)", ["销售额 (元)"]),
        ("data.missing_values", "[暂无,-,?,-999,n/a,1.50]", ["暂无", "-", "?", "-999", "n/a", "1.50"]),
        ("results.describe", "正文 (中文)", "正文 (中文)"),
        ("results.keep_by", "质量", "质量"),
        ("results.taken", "旧=1/codes.npy", ["旧=1/codes.npy"]),
        ("data.label", "4", 4),
        ("data.label", "007", "007"),
        ("data.label", "true", "true"),
        ("data.delimiter", ",", ","),
        ("data.delimiter", " ", " "),
    ],
)
def test_paths_and_names_need_no_quotes(cli, recorded, key, typed, value):
    assert cli("train", f"{key}={typed}").status == 0
    assert reduce(getattr, key.split("."), recorded[0]) == value


def test_a_comma_is_part_of_a_path_that_exists(cli, recorded):
    Path("a,b.csv").touch()
    cli("train", "data.path=a,b.csv")
    assert recorded[0].data.path == "a,b.csv"


def test_the_quoting_that_a_message_shows_works(cli, recorded):
    message = cli("train", "data.label=Bob's weight, kg").err
    cli("train", *shlex.split(message.partition("write ")[2]))
    assert recorded[0].data.label == "Bob's weight, kg"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train data.scal=standard", "Did you mean data.scale?"),
        ("train +data.scal=standard", "Did you mean data.scale?"),
        ("train holdout=0.3", "Did you mean data.holdout?"),
        ("train trainer.precision=16", "+trainer.precision="),
        ("train k=four", "Bad value for k"),
        ("train k=2,3", "add -m"),
        ("train data=mine.csv", "use data.path="),
        ("train data=null", "as in data=iris"),
        ("predict trainer=null", "takes a name"),
        ("train model=null", "model.distance=cosine"),
        ("train mine.csv", "name=value"),
        ("train out=${nowhere}", "Bad value for out"),
        ("train score=best", "inertia, collisions, calinski_harabasz"),
        ("train resume=true", "Add out="),
        ("train trainer.num_nodes=2", "Add out="),
        ("train -m k=2,three", "Bad value for k"),
        ("train -m k=2,3 out=/dev/null/a", "not a writable folder"),
        ("train -m k=2,3,2", "twice"),
        ("train -m k=range(2,100000)", "over 2,000 jobs"),
        ("train -m k=range(2,99) seed=range(10000000000)", "over 2,000 jobs"),
        ("train -m k=2,3 trainer.devices=2 hydra/launcher=submitit_slurm", "tasks_per_node"),
        ("train hparams_search=optuna trainer.devices=2", "other trials"),
        ("train logger=mlfow", "Choose from: csv, mlflow"),
        ("train model.distanse=cosine", "Did you mean model.distance?"),
        ("train data._target_=nowhere.Data", "Cannot import data._target_=nowhere.Data"),
        ("train --config-path nowhere", "nowhere/config.yaml"),
        ("predict model.tol=1", "no option model"),
        ("train -m k=range(3,3)", "at least one value"),
        ("train -m k=interval(2,5)", "does not support"),
        ("train -m trainer.devices=1,2", "same for all jobs"),
        ("train -m k=shuffle(2,3) trainer.devices=2", "shuffle"),
        ("train -m k=2,3 trainer.devices=2 hydra/launcher=joblib", "one process"),
    ],
)
def test_a_mistake_gets_one_line_and_starts_nothing(cli, recorded, line, message):
    result = cli(*line.split())
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
    assert not recorded
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("option", "jobs"),
    [
        ("data=two_blobs", [("two_blobs", 4, 0)]),
        ("experiment=cloud", [("cloud", 50, 0)]),
        ("+experiment=iris_holdout", [("iris", 3, 0.3)]),
        ("experiment=blobs_sweep", [("blobs", k, 0) for k in range(2, 9)]),
    ],
)
def test_groups_and_experiments(cli, recorded, option, jobs):
    assert cli("train", option).status == 0
    assert [(options.data.name, options.k, options.data.holdout) for options in recorded] == jobs


def test_an_experiment_of_the_users_own(cli, recorded):
    Path("my conf/experiment").mkdir(parents=True)
    Path("my conf/experiment/mine.yaml").write_text("# @package _global_\nk: 9\nseed: 1\n")
    cli("train", "experiment=mine", "--config-dir", "my conf", "seed=2", "+trainer.max_steps=5")
    assert (recorded[0].k, recorded[0].seed, recorded[0].trainer["max_steps"]) == (9, 2, 5)


def test_a_value_that_an_experiment_leaves_open_must_be_given(cli, recorded):
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text("# @package _global_\ndata:\n  path: ???\n")
    for sweep in ([], ["-m", "k=2,3"]):
        assert "asks for a value of data.path" in cli("train", "experiment=mine", "-cd", ".", *sweep).err
    cli("train", "experiment=mine", "-cd", ".", "data.path=a.npy")
    cli("train", "experiment=mine", "-cd", ".", "-m", "data.path=b.npy,c.npy")
    assert [options.data.path for options in recorded] == ["a.npy", "b.npy", "c.npy"]


def test_each_run_gets_a_fresh_folder_under_runs(cli, recorded):
    cli("train")
    cli("train")
    first, second = (Path(options.out) for options in recorded)
    assert first.parent == second.parent == Path("runs")
    assert first != second
    assert list(Path().iterdir()) == [Path("runs")]


@pytest.mark.parametrize(("argument", "status", "text"), [("--help", 0, "data.path="), ("kk=3", 1, "no option kk")])
def test_help_and_misspelt_options_do_without_torch(tmp_path, argument, status, text):
    command = [sys.executable, "-X", "importtime", TRAIN, argument]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status
    assert text in result.stdout + result.stderr
    assert "torch" not in result.stderr.split()

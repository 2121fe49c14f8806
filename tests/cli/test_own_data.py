"""A DataModule and an encoder from the user's configs."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from kmeans_lit import KMeansModule
from tests.processes import TRAIN, finish, wait_for
from tests.support import blobs, brute_force, inertia

CODE = """
import os, lightning, numpy, torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

class Images(lightning.LightningDataModule):
    def __init__(self, path, batch_size, scale=1.0):
        super().__init__()
        self.path, self.batch_size, self.scale = path, batch_size, scale

    def setup(self, stage):
        rows = torch.from_numpy(numpy.load(self.path))
        self.images = TensorDataset(rows.view(-1, 1, 2, 3), torch.arange(len(rows)))

    def train_dataloader(self):
        return DataLoader(self.images, self.batch_size, shuffle=True, drop_last=True)

    def on_after_batch_transfer(self, batch, index):
        return batch[0] * self.scale, batch[1]

class Split(Images):
    def train_dataloader(self):
        return DataLoader(self.images, self.batch_size, sampler=SubsetRandomSampler(range(0, 500, 2)))

    def val_dataloader(self):
        return DataLoader(self.images, self.batch_size, sampler=range(1, 500, 2))

    def predict_dataloader(self):
        return DataLoader(self.images, self.batch_size, sampler=[400, 7, 250])

class Classes(Split):
    def setup(self, stage):
        self.images = TensorDataset(*(torch.from_numpy(numpy.load(path)) for path in (self.path, "y.npy")))

class Batched(Images):
    def train_dataloader(self):
        return DataLoader(self.images, batch_sampler=BatchSampler(SubsetRandomSampler(range(0, 500, 2)), 64, True))

    def val_dataloader(self):
        return [DataLoader(self.images, 64, sampler=range(start, 500, 4)) for start in (1, 3)]

class Draws(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(torch.randint(500, (500,)).tolist())

class Balanced(Images):
    def train_dataloader(self):
        return DataLoader(self.images, self.batch_size, sampler=Draws())

class Shares(Images):
    def train_dataloader(self):
        return [self.images.tensors[0][self.trainer.global_rank :: 2]]

class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(6, width), torch.nn.Dropout(0.5))
"""
MINE = ["data=mine", "--config-dir", "conf"]
NET = ["model.encoder._target_=my_parts.Net", "model.encoder.width=4"]


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/mine.yaml").write_text("_target_: my_parts.Images\npath: rows.npy\nbatch_size: 64\n")
    Path("my_parts.py").write_text(CODE)
    np.save("rows.npy", rows := blobs(500, 6, 4, spread=0.5)[0].astype(np.float32))
    return rows


def features(rows):
    torch.manual_seed(0)
    return torch.nn.Linear(6, 4)(torch.from_numpy(rows)).detach().numpy()


def read(path):
    return json.loads(Path(path).read_text())


def test_a_sweep_on_two_processes_is_killed_and_resumes(start, rows):
    options = ["-m", "k=3,4,40", *MINE, *NET, "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"]
    options += ["model.algorithm=lloyd", "model.tol=0", "model.init=random", "checkpoint.every_steps=1"]
    process = start(TRAIN, *options, "out=a")
    wait_for(process, "a/k-40/checkpoints/*.ckpt")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert not Path("a/k-40/summary.json").exists()
    finish(start(TRAIN, *options, "out=a", "resume=true"))
    finish(start(TRAIN, "-cp", "a/k-40", "trainer.devices=2", "out=b"))

    assert [(job["k"], job["error"]) for job in read("a/sweep.json")["jobs"]] == [(3, None), (4, None), (40, None)]
    assert "my_parts.Images" in Path("a/report.html").read_text("utf-8")
    assert Path("a/k-40/centers.npy").read_bytes() == Path("b/centers.npy").read_bytes()
    for job in ("a/k-4", "a/k-40"):
        labels, squares = brute_force(features(rows), np.load(f"{job}/centers.npy"))
        np.testing.assert_array_equal(np.load(f"{job}/labels.npy"), labels)
        assert read(f"{job}/summary.json")["inertia"] == pytest.approx(squares.sum(), rel=1e-4)


def test_it_gets_what_a_file_of_its_rows_gets(cli, rows):
    np.save("doubled.npy", 2 * rows)
    np.save("classes.npy", np.arange(500) // 125)
    options = ["k=5", "data.holdout=0.2", "data.label=classes.npy", "model.max_size=90"]
    assert cli("train", *MINE, "data.scale=2", *options, "out=a").status == 0
    cli("train", "data.path=doubled.npy", *options, "out=b")
    assert {file.name for file in Path("a").iterdir()} == {file.name for file in Path("b").iterdir()}
    for name in ("centers.npy", "labels.npy", "distances.npy"):
        assert Path("a", name).read_bytes() == Path("b", name).read_bytes()
    assert read("a/summary.json")["accuracy"] == read("b/summary.json")["accuracy"]
    np.save("rows.npy", rows[::-1])
    assert "other data" in cli("train", *MINE, "data.scale=2", *options, "out=a", "resume=true").err


def test_each_of_three_loaders_has_its_part(cli, rows):
    options = ["train", *MINE, "data._target_=my_parts.Split", "callbacks=early_stopping", "out=a"]
    assert cli(*options).status == 0
    found, centers = read("a/summary.json"), np.load("a/centers.npy")
    assert (found["rows"], found["rows_held_out"]) == (250, 250)
    assert found["inertia"] == pytest.approx(inertia(rows[::2], centers), rel=1e-4)
    assert found["holdout_inertia"] == pytest.approx(inertia(rows[1::2], centers), rel=1e-4)
    assert "val_inertia" in Path("a/logs/version_0/metrics.csv").read_text()
    Path("a/labels.npy").unlink()
    assert cli(*options, "resume=true").status == 0
    np.testing.assert_array_equal(np.load("a/labels.npy"), brute_force(rows[[400, 7, 250]], centers)[0])
    assert cli(*options, "resume=true", "model.tree=[2]", "results.sample=2").status == 0
    table, level = pd.read_parquet("a/labels.parquet"), KMeansModule.load_from_checkpoint("a/model.ckpt").model.tree[2]
    assert table.sampled.sum() == 2 and read("a/summary.json")["rows"] == 250
    assert table.cluster_2.tolist() == level[table.cluster.tolist()].tolist()


@pytest.mark.parametrize(("target", "step", "held_out"), [("Batched", 2, 250), ("Balanced", 1, 0)])
def test_a_samplers_split_is_kept_and_its_draws_are_not(cli, rows, target, step, held_out):
    assert cli("train", *MINE, f"data._target_=my_parts.{target}", "out=a").status == 0
    np.testing.assert_array_equal(np.load("a/labels.npy"), brute_force(rows[::step], np.load("a/centers.npy"))[0])
    assert read("a/summary.json")["rows_held_out"] == held_out


def test_the_y_of_a_batch_names_the_clusters_and_scores_the_held_out_rows(cli, rows, monkeypatch):
    y = 3 * blobs(500, 6, 4, spread=0.5)[1] - 1
    y[1:100:2] = 7
    np.save("y.npy", y)
    options = ["train", *MINE, "data._target_=my_parts.Classes"]
    assert cli(*options, "out=a").status == 0
    found, labels = read("a/summary.json"), brute_force(rows[1::2], np.load("a/centers.npy"))[0]
    assert (sorted(map(int, found["cluster_names"])), found["accuracy"]) == ([-1, 2, 5, 8], 0.8)
    assert found["adjusted_rand"] == pytest.approx(adjusted_rand_score(y[1::2], labels))
    cli(*options, "data.label=null", "out=b")
    monkeypatch.setattr("kmeans_lit.runs.encoding.MOST_CLASSES", 3)
    cli(*options, "out=c")
    assert not any("accuracy" in read(f"{out}/summary.json") for out in "bc")


def test_a_file_goes_through_an_encoder_and_predict_asks_for_it(cli, rows):
    assert cli("train", "data.path=rows.npy", *NET, "seed=5", "out=a").status == 0
    np.testing.assert_array_equal(np.load("a/labels.npy"), brute_force(features(rows), np.load("a/centers.npy"))[0])
    assert "Give model.encoder again" in cli("predict", "ckpt=a/model.ckpt", *MINE, "out=b").err
    assert cli("predict", "ckpt=a/model.ckpt", *MINE, *NET, "out=b").status == 0
    np.testing.assert_array_equal(np.load("b/labels.npy"), np.load("a/labels.npy"))


def test_our_own_datamodule_may_be_the_target(cli, rows):
    assert cli("train", *MINE, "data._target_=kmeans_lit.KMeansDataModule", "data.holdout=0.2", "out=a").status == 0
    assert read("a/summary.json")["rows_held_out"] == 100


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data.columns=[0]", "unexpected keyword argument 'columns'"),
        ("data.label=y", "no columns"),
        ("data._target_=argparse.Namespace", "gives a LightningDataModule"),
        ("+logger.wandb.offline=true", "logger needs a _target_"),
        ("model.encoder._target_=my_parts.Absent", "my_parts.Absent"),
    ],
)
def test_mistakes_are_named(cli, rows, option, message):
    result = cli("train", *MINE, option, "out=a")
    assert result.status == 1 and message in result.err and not Path("a").exists()


def test_a_loader_that_takes_a_share_by_itself_is_refused(start, rows):
    process = start(TRAIN, *MINE, "data._target_=my_parts.Shares", "trainer.devices=2", "out=a")
    assert "gives each process other rows" in finish(process, succeeds=False)

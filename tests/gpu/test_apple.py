"""On a Mac the CPU does the work, and says so. Here any use of the `mps` device raises, since torch has none."""

import json

import numpy as np
import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.cli import main
from tests.gpu.simulated_cuda import Accelerator
from tests.support import blobs, brute_force, stock_trainer

ROWS = blobs(600, 3, 4)[0]


def saying_so():
    return pytest.warns(RuntimeWarning, match="Apple's GPU .* on the CPU")


@pytest.fixture(autouse=True)
def _mac(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))


@pytest.mark.parametrize("accelerator", ["gpu", "auto", "mps"])
def test_the_commands(accelerator, tmp_path):
    np.save("rows.npy", ROWS)
    shared = [f"trainer.accelerator={accelerator}", "data.path=rows.npy"]
    commands = [["train", "k=4", "out=a"], ["predict", "ckpt=a/model.ckpt", "out=b"]]
    for command in commands + [["train", "-m", "k=3,4", "out=c"]] * (accelerator == "gpu"):
        with saying_so():
            assert main(command + shared) == 0
    labels, squares = brute_force(ROWS, np.load("a/centers.npy"))
    np.testing.assert_array_equal(np.load("b/labels.npy"), labels)
    assert json.loads((tmp_path / "a/summary.json").read_text())["inertia"] == pytest.approx(squares.sum())


@pytest.mark.parametrize("accelerator", ["gpu", "auto", "mps"])
def test_the_estimator(accelerator):
    with saying_so():
        model = KMeans(4, accelerator=accelerator, devices=[0], random_state=0).fit(ROWS)
    assert model.score(ROWS) == -KMeans(4, random_state=0).fit(ROWS).inertia_


@pytest.mark.parametrize("own_loader", [False, True])
def test_the_module_under_a_stock_trainer(own_loader, monkeypatch):
    for loop in ("fit", "evaluation", "prediction"):  # where Lightning puts a loader's length on the device
        monkeypatch.setattr(f"lightning.pytorch.loops.{loop}_loop.has_len_all_ranks", lambda *_: True)

    def fit(**placement):
        module, trainer = KMeansModule(4), stock_trainer(max_epochs=2, limit_val_batches=0, **placement)
        data = DataLoader(torch.from_numpy(ROWS), 200) if own_loader else KMeansDataModule(ROWS)
        trainer.fit(module, data)
        trainer.save_checkpoint("model.ckpt")
        return module.centers, torch.cat(trainer.predict(module, data))

    centers, labels = fit()
    with saying_so():
        found = fit(accelerator="auto", strategy=SingleDeviceStrategy("mps", Accelerator()))
    assert torch.equal(found[0], centers) and torch.equal(found[1], labels)
    with saying_so():
        assert torch.equal(KMeansModule.load_from_checkpoint("model.ckpt", "mps")(ROWS), labels)

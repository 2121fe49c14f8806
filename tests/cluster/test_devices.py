"""The choice of a GPU, with torch's answers about it stood in for."""

from contextlib import nullcontext
from unittest.mock import Mock

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.errors import UserError
from kmeans_lit.lightning.trainer import make_trainer
from tests.support import stock_trainer

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def cards(monkeypatch):
    def plug_in(count, capability=(8, 9), built=CUDA_13):
        answers = {"is_available": count > 0, "device_count": count, "get_arch_list": built}
        for name, answer in (answers | {"get_device_capability": capability, "get_device_name": "Card"}).items():
            monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", Mock(return_value=torch.device("cuda")))
        monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr("sys.platform", "linux")

    return plug_in


@pytest.mark.parametrize(
    ("cuda", "failure", "cause"),
    [
        (None, "", "is a CPU-only wheel"),
        ("13.0", "The NVIDIA driver on your system is too old (found version 12040).", "driver is too old .* CUDA 13"),
        ("13.0", "Found no NVIDIA driver on your system.", "has no NVIDIA driver"),
        ("13.0", "No CUDA GPUs are available", "no card with CUDA_VISIBLE_DEVICES='9'"),
        ("13.0", "Error 802: system not yet initialized", "cannot start CUDA: Error 802"),
    ],
)
def test_the_lack_of_a_gpu_is_put_down_to_its_cause(cards, monkeypatch, cuda, failure, cause):
    cards(0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError(failure)))
    with pytest.raises(UserError, match=f"{cause}.*docs/gpu.md"):
        make_trainer({"accelerator": "gpu"}, [])


@pytest.mark.parametrize(
    ("capability", "built", "age"),
    [((7, 0), CUDA_13, "old"), ((12, 0), CUDA_12_6, "new"), ((8, 9), CUDA_13, None), ((13, 0), CUDA_13, None)],
)
def test_a_card_needs_code_in_the_wheel(cards, capability, built, age):
    cards(1, capability, built)
    if age is None:
        assert make_trainer({"accelerator": "gpu"}, []).strategy.root_device.type == "cuda"
    else:
        with pytest.raises(UserError, match=f"Card, of compute capability {capability[0]}.0, is too {age}.*gpu.md"):
            make_trainer({"accelerator": "gpu"}, [])


class Reached(Exception):
    pass


@pytest.mark.parametrize(
    ("count", "devices", "spawns", "first"),
    [(1, "auto", False, 0), (3, [1], False, 1), (3, [2, 1], True, 2), (3, "auto", True, 0)],
)
def test_the_estimator_spawns_only_for_several_cards(cards, monkeypatch, count, devices, spawns, first):
    def fit(trainer, *_):
        raise Reached(trainer.strategy.launcher is not None, trainer.strategy.root_device)

    def work(fitter, *_):
        raise Reached(False, fitter.device)

    cards(count)
    monkeypatch.setattr(lightning.Trainer, "fit", fit)
    for name in ("start", "step"):
        monkeypatch.setattr(f"kmeans_lit.core.fitter.Fitter.{name}", work)
    monkeypatch.setattr("kmeans_lit.data.loader.free_bytes", lambda device: 2**30)
    monkeypatch.setattr("kmeans_lit.data.dataset.pinned_like", lambda *_: None)
    monkeypatch.setattr("kmeans_lit.core.batch.Batch.to", lambda batch, device: batch)
    model = KMeans(2, accelerator="gpu", devices=devices)
    for method, spawned in ((model.fit, spawns), (model.partial_fit, False)):
        with pytest.raises(Reached) as reached:
            method([[0], [1], [5]])
        assert reached.value.args == (spawned, torch.device("cuda", first))


def test_a_grad_scaler_changes_nothing():
    scaler, centers = torch.amp.GradScaler("cpu"), []
    for plugins in ([], [MixedPrecision("16-mixed", "cpu", scaler)]):
        module, trainer = KMeansModule(10), stock_trainer(plugins=plugins, max_steps=7)
        trainer.fit(module, KMeansDataModule(np.load("rows.npy"), batch_size=100))
        centers.append((trainer.global_step, module.centers.tolist()))
    assert scaler.is_enabled() and centers[0] == centers[1]

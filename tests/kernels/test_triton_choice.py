import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kmeans_lit import kernels
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import TiledAssigner, choose_kernel

CUDA = torch.device("cuda:0")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@pytest.fixture(autouse=True)
def _forget_the_cards(monkeypatch):
    for cached in kernels._triton_obstacle, kernels._trusts_triton:
        monkeypatch.setattr(kernels, cached.__name__, cache(cached.__wrapped__))


@pytest.fixture
def card(monkeypatch):
    """An H100 whose trial runs on the CPU, with the torch kernel in Triton's place."""
    pytest.importorskip("triton")
    card = SimpleNamespace(capability=Mock(return_value=(9, 0)), kernel=Mock(side_effect=TiledAssigner))
    trial = kernels.fault_of_triton
    monkeypatch.setattr(torch.cuda, "get_device_capability", card.capability)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(kernels, "fault_of_triton", lambda device: trial(torch.device("cpu")))
    monkeypatch.setattr("kmeans_lit.kernels.triton.assigner.AlwaysRoutedAssigner", card.kernel)
    return card


def test_auto_picks_triton_after_one_trial_per_card(card):
    assert {choose_kernel("auto", CUDA, 10**9).__name__ for _ in range(3)} == {"TritonAssigner"}
    assert (card.capability.call_count, card.kernel.call_count) == (1, 2)
    assert not choose_kernel("triton-tf32", torch.device("cuda"), 0).exact
    assert card.kernel.call_count == 2
    choose_kernel("auto", torch.device("cuda:1"), 10**9)
    assert card.kernel.call_count == 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cause", ["old card", "ROCm", "no Triton", "MPS", "tiny job"])
def test_auto_picks_torch_without_a_trial(card, monkeypatch, cause):
    card.capability.return_value = (7, 5) if cause == "old card" else (9, 0)
    monkeypatch.setattr(torch.version, "hip", "7.0" if cause == "ROCm" else None)
    monkeypatch.setattr(kernels, "find_spec", lambda name: None if cause == "no Triton" else name)
    device, work = torch.device("mps") if cause == "MPS" else CUDA, 1000 if cause == "tiny job" else 10**9
    assert choose_kernel("auto", device, work) is TiledAssigner
    card.kernel.assert_not_called()


def spoiled(part, value):
    def spoil(results):
        if part in results._fields:
            getattr(results, part)[-1] = value
        return results

    class Spoiled(TiledAssigner):
        def assign(self, *arguments):
            return spoil(super().assign(*arguments))

        def step_totals(self, *arguments):
            return spoil(super().step_totals(*arguments))

    return Spoiled


class Forgetful(TiledAssigner):
    @staticmethod
    def ema_update(*arguments):
        return TiledAssigner.ema_update(*arguments[:-3], 1, *arguments[-2:])


FAULTS = {
    "no compiler": (RuntimeError("Failed to find C compiler."), "raised RuntimeError: Failed to find C compiler"),
    "a wrong label": (spoiled("labels", 0), "labels were wrong"),
    "a wrong distance": (spoiled("distances", 1), "distances or totals were wrong"),
    "a wrong spread": (spoiled("spreads", 1), "distances or totals were wrong"),
    "a wrong update": (Forgetful, "distances or totals were wrong"),
    "a wrong total": (spoiled("totals", torch.nan), "distances or totals were wrong"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_trial_gives_torch_and_says_so_once(card, fault):
    card.kernel.side_effect, message = FAULTS[fault]
    with pytest.warns(RuntimeWarning, match=f"GPU 0, so the slower torch kernel runs instead: .*{message}") as said:
        chosen = {choose_kernel(name, CUDA, 10**9) for name in ("auto", "auto", "triton", "triton-tf32")}
    assert chosen == {TiledAssigner}
    assert len(said) == 1


def test_a_triton_that_cannot_be_imported_gives_torch(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "kmeans_lit.kernels.triton.assigner", None)
    with pytest.warns(RuntimeWarning, match="ModuleNotFoundError"):
        assert choose_kernel("auto", CUDA, 10**9) is TiledAssigner


@needs_triton
@pytest.mark.parametrize(("device", "cause"), [("cpu", "not on the CPU"), ("mps", "NVIDIA"), ("cuda", "8.0 or later")])
def test_triton_is_refused_where_it_cannot_run(monkeypatch, device, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(UserError, match=cause):
        choose_kernel("triton-tf32", torch.device(device), 0)


def test_unknown_name_lists_the_kernels():
    with pytest.raises(UserError, match="triton-tf32"):
        choose_kernel("tritton", CUDA, 0)


def test_package_works_without_triton():
    script = """
import sys; sys.modules["triton"] = None
import torch
from kmeans_lit.kernels import choose_kernel
print(choose_kernel("auto", torch.device("cpu"), 0)(torch.eye(2)).assign(torch.eye(2)).labels.tolist())
choose_kernel("triton", torch.device("cuda"), 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[0, 1]\n"
    assert "UserError: model.kernel=triton needs Triton, which is not installed" in result.stderr

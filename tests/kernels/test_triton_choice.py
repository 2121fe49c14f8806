import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from kmeans_lit import kernels
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import TiledAssigner, choose_kernel

CUDA = torch.device("cuda:0")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@needs_triton
def test_auto_picks_triton_only_on_verified_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(kernels, "TRITON_VERIFIED", ((8, 0),))
    assert choose_kernel("auto", CUDA, 10**9) is TiledAssigner
    monkeypatch.setattr(kernels, "TRITON_VERIFIED", ((9, 0),))
    assert choose_kernel("auto", CUDA, 10**9).exact
    assert choose_kernel("auto", torch.device("mps"), 10**9) is TiledAssigner
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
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

"""Tests marked `gpu` need a CUDA device. TRITON_INTERPRET=1 rehearses them on the CPU instead."""

import os
from contextlib import contextmanager

import pytest
import torch


@pytest.fixture
def device():
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return torch.device("cuda:0")


@pytest.fixture(params=["highest", "high", "medium"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def waits_are_errors(device):
    """Return a context in which torch raises when the host waits for a real GPU."""

    @contextmanager
    def context():
        set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
        set_mode("error")
        try:
            yield
        finally:
            set_mode("default")

    return context

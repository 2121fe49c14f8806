import pytest
import torch


@pytest.fixture(params=["highest", "high", "medium"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision("highest")

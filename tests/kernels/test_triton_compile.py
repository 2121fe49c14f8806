"""The Triton kernel's launches, compiled for real cards but not run, from fake CUDA tensors."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.cases import assign
from tests.gpu.fake_cuda import Watch, fake_cuda

triton = pytest.importorskip("triton")

SHARED_KIB = {80: 163, 86: 99, 90: 227}  # per program: A100, RTX 30, H100


@pytest.fixture
def compile_launches(monkeypatch):
    from triton.backends.compiler import GPUTarget

    from kmeans_lit.kernels.triton_kernel import TritonAssigner, TritonTF32Assigner

    def compile_launches(arch, width, dtype, extras, exact):
        compiled, run = {}, triton.JITFunction.run

        def compile_only(function, *args, grid, warmup, **options):
            args = [triton.MockTensor(arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args]
            kernel = run(function, *args, grid=grid, warmup=True, **options)
            compiled[kernel.name] = kernel

        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{arch}",  # the key of Triton's cache of compiled kernels
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        card = SimpleNamespace(shared_memory_per_block_optin=1024 * SHARED_KIB[arch])
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        with fake_cuda() as device, Watch(), monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
            rows, centers = torch.empty(5000, width, dtype=dtype, device=device), torch.empty(300, width, device=device)
            weights = torch.empty(5000, dtype=torch.float64, device=device)
            assignment = assign(
                TritonAssigner if exact else TritonTF32Assigner, rows, centers, *((weights, centers) if extras else ())
            )
        assert {part.device for part in assignment} == {device}
        return compiled

    return compile_launches


def spilled_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(
    ("arch", "width", "dtype", "extras", "exact"),
    [
        (90, 128, torch.float32, False, True),
        (90, 768, torch.float32, True, True),
        (90, 1, torch.bfloat16, True, False),
        (80, 128, torch.float32, True, True),
        (80, 130, torch.float16, False, True),
        (86, 128, torch.float32, False, True),
    ],
    ids=str,
)
def test_compiles_to_fit_the_card(compile_launches, tmp_path, arch, width, dtype, extras, exact):
    compiled = compile_launches(arch, width, dtype, extras, exact)
    assert len(compiled) == 4 + exact
    assert ("wgmma.mma_async" if arch == 90 else "mma.sync") in compiled["_rank_by_products"].asm["ptx"]
    for name, kernel in compiled.items():
        assert kernel.metadata.shared <= 1024 * SHARED_KIB[arch], name
        assert spilled_bytes(kernel, tmp_path) == 0, name
        assert "tt.atomic" not in kernel.asm["ttir"], name

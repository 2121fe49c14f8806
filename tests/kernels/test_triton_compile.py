"""The Triton kernel's launches, compiled for real cards but not run, from fake CUDA tensors.

EVERY_CARD=1 compiles every shape for every card, which takes minutes.
"""

import os
import re
import subprocess
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kmeans_lit.kernels.base import Routes
from tests.gpu.cases import assign, step
from tests.gpu.fake_cuda import Watch, fake_cuda

triton = pytest.importorskip("triton")

# The shared memory of a program in KiB, and the tensor cores' instruction: A100, RTX 30, L4, H100, B200, RTX 50.
CARDS = {
    80: (163, "mma.sync"),
    86: (99, "mma.sync"),
    89: (99, "mma.sync"),
    90: (227, "wgmma.mma_async"),
    100: (227, "tcgen05.mma"),
    120: (99, "mma.sync"),
}
SHAPES = {  # the width, the rows' type, whether there are weights, and whether there are routes
    "128": (128, torch.float32, False, False),
    "768": (768, torch.float32, True, False),
    "768 routed": (768, torch.float32, True, True),
    "100 routed": (100, torch.float16, True, True),
    "130": (130, torch.float16, False, False),
    "200 routed": (200, torch.float32, True, True),
    "64": (64, torch.float32, True, False),
    "24 routed": (24, torch.float32, False, True),
    "1": (1, torch.bfloat16, True, False),
}
SOME = [(80, "768"), (86, "130"), (89, "100 routed"), (90, "128"), (90, "768 routed"), (100, "768")]
SOME += [(120, "1"), (120, "64")]


@pytest.fixture
def compile_launches(monkeypatch):
    from triton.backends.compiler import GPUTarget

    from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner, _product_tile

    def compile_launches(arch, width, dtype, weighted, routed):
        compiled, run = {}, triton.JITFunction.run

        def compile_only(function, *args, grid, warmup, **options):
            args = [triton.MockTensor(arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args]
            kernel = run(function, *args, grid=grid, warmup=True, **options)
            compiled[kernel.hash] = kernel

        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{arch}",  # the key of Triton's cache of compiled kernels
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        _product_tile.cache_clear()
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        with (
            fake_cuda() as device,
            Watch(),
            mock.patch("torch.cuda.get_device_capability", return_value=divmod(arch, 10)),
        ):
            rows, centers = torch.empty(5000, width, dtype=dtype, device=device), torch.empty(300, width, device=device)
            weights = torch.empty(5000, dtype=torch.float64, device=device) if weighted else None
            routes = Routes(centers[:9], torch.empty(9, 70, dtype=torch.int32, device=device), 3) if routed else None
            results = [
                method(AlwaysRoutedAssigner, rows, centers, weights, tally=tally, routes=routes)
                for method, tally in [(assign, True), (assign, False), (step, True)]
            ]
            _, _, *sums = results[-1]
            past = sums[2][:, 0], centers, sums[2]
            AlwaysRoutedAssigner.ema_update(centers, *sums, *past, 5000, 0.5, 0.5, True)
        assert {part.device for result in results for part in result} == {device}
        return compiled.values()

    return compile_launches


def spilled_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(("arch", "shape"), list(product(CARDS, SHAPES)) if os.environ.get("EVERY_CARD") else SOME)
def test_compiles_to_fit_the_card(compile_launches, tmp_path, arch, shape):
    compiled, (shared_kib, instruction) = compile_launches(arch, *SHAPES[shape]), CARDS[arch]
    assert len({kernel.name for kernel in compiled}) == 8 + ("routed" in shape)
    for kernel in compiled:
        name = kernel.name
        assert (instruction in kernel.asm["ptx"]) == (name in ("route", "screen_all", "screen_routed")), name
        assert kernel.metadata.shared <= 1024 * shared_kib, name
        assert spilled_bytes(kernel, tmp_path) == 0, name
        assert "tt.atomic" not in kernel.asm["ttir"], name
        # The floor of a cluster's count would be 0 in float32, and an empty cluster's center then NaN.
        assert name != "update_clusters" or re.search(r"e-300> : tensor<\w+xf64>", kernel.asm["ttir"])

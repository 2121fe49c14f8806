"""Rows and centers in, labels and totals out: three kernels behind one signature."""

import torch

from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import Kernel
from kmeans_lit.kernels.tiled import tiled_kernel

KERNELS = ("auto", "torch", "numba", "triton")
TINY_WORK = 2**16  # rows x K below which plain torch is done before Numba has loaded


def choose_kernel(name: str, device: torch.device, work: int) -> Kernel:
    """Return the kernel called `name`. `work` is the job's rows x K, which guides "auto"."""
    if name == "numba" or (name == "auto" and device.type == "cpu" and work > TINY_WORK):
        if device.type != "cpu":
            raise UserError(f"model.kernel=numba runs on the CPU, not on {device.type}. Use model.kernel=auto.")
        from kmeans_lit.kernels.fused import fused_kernel

        return fused_kernel
    return tiled_kernel

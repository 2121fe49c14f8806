"""Rows and centers in, labels and totals out: four kernels behind one interface, `Assigner`."""

import warnings
from functools import cache
from importlib.util import find_spec

# `import torch` would clash with the folder of that name.
from torch import Tensor, cuda, float32, float64, version
from torch import device as Device
from torch import dtype as DType

from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import Assigner
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.kernels.torch import TiledAssigner
from kmeans_lit.kernels.triton import fault_of_triton

KERNELS = ("auto", "torch", "numba", "triton", "triton-tf32")
WIDE_ROW = 32  # columns that count as one more row
TINY_WORK = 2**16  # rows x K below which plain torch is done before Numba or Triton has loaded


def kernel_for(name: str, points: Tensor, k: int, rows: int | None = None) -> type[Assigner]:
    """Return the kernel for `k` centers and these points, which may be some of a job's `rows`.

    Sparse points have only one, whatever the `name`.
    """
    if is_sparse(points):
        from kmeans_lit.kernels.sparse.assigner import SparseAssigner

        return SparseAssigner
    work = (rows or len(points)) * k * max(1, points.shape[1] // WIDE_ROW)
    return choose_kernel(name, points.device, work, points.dtype)


def choose_kernel(name: str, device: Device, work: int, dtype: DType = float32) -> type[Assigner]:
    """Return the kernel called `name`. `work` is the job's rows x K, which guides "auto".

    `dtype` is that of the centers. Only the torch kernel has float64, so it stands in for the others there.
    """
    if name not in KERNELS:
        raise UserError(f"There is no kernel called {name!r}. Set model.kernel to one of {', '.join(KERNELS)}.")
    if name == "auto":
        name = _fastest(device, work)
    if name == "torch" or dtype == float64:
        return TiledAssigner
    if name == "numba":
        if device.type != "cpu":
            raise UserError(f"model.kernel=numba runs on the CPU, not on {device.type}. Use model.kernel=auto.")
        from kmeans_lit.kernels.cpu import NumbaAssigner

        return NumbaAssigner
    if obstacle := _triton_obstacle(device):
        raise UserError(f"model.kernel={name} {obstacle}, or use model.kernel=auto.")
    if device.type == "cuda" and not _trusts_triton(cuda.current_device() if device.index is None else device.index):
        return TiledAssigner
    from kmeans_lit.kernels.triton.assigner import TritonAssigner, TritonTF32Assigner

    return TritonAssigner if name == "triton" else TritonTF32Assigner


def _fastest(device: Device, work: int) -> str:
    if work <= TINY_WORK:
        return "torch"
    if device.type == "cpu":
        return "numba"
    return "torch" if _triton_obstacle(device) else "triton"


@cache
def _triton_obstacle(device: Device) -> str | None:
    """Return why Triton cannot run on `device`, and the mend; None if it can."""
    if find_spec("triton") is None:
        return "needs Triton, which is not installed. Run `pip install triton` (Linux only)"
    if device.type == "cpu":
        from kmeans_lit.kernels.triton.assigner import INTERPRETED

        return None if INTERPRETED else "runs on an NVIDIA GPU, not on the CPU. Set trainer.accelerator=gpu"
    if device.type != "cuda" or version.hip or cuda.get_device_capability(device) < (8, 0):
        return "needs an NVIDIA GPU of compute capability 8.0 or later. Run it on one"
    return None


@cache
def _trusts_triton(index: int) -> bool:
    """Try Triton once on each card, and warn if it fails."""
    if fault := fault_of_triton(Device("cuda", index)):
        warnings.warn(
            f"The Triton kernel failed its trial on GPU {index}, so the slower torch kernel runs instead: {fault}. "
            "Triton needs a C compiler and Python's headers. model.kernel=torch skips the trial.",
            RuntimeWarning,
            stacklevel=1,
        )
    return not fault

"""Choose the devices, and say why a GPU cannot be used, or has run out of memory."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kmeans_lit.errors import UserError, require_choice, require_whole

WHEELS = "docs/gpu.md lists the wheel and the driver for each card."
APPLE = "Apple's GPU has no float64, which exact k-means needs, so kmeans_lit runs on the CPU instead."


def choose_devices(accelerator: str, devices: Any) -> list[torch.device]:
    """Return a device for each process, as Lightning's options of these names would, without importing it."""
    require_choice("accelerator", accelerator, ("cpu", "gpu", "cuda", "mps", "auto"))
    wanted, cpu = _parsed(devices), torch.device("cpu")
    if declines_apple_gpu(accelerator):
        return [cpu]
    if accelerator == "cpu" or (accelerator == "auto" and _kind_of_gpu() != "cuda"):
        return [cpu] * (1 if wanted == "auto" else require_whole("devices on a CPU", wanted, 1))
    if (kind := _kind_of_gpu()) != "cuda" or accelerator == "mps":
        cause = why_no_gpu(accelerator) if kind is None else f"the one here is {kind}"
        raise UserError(f"accelerator={accelerator!r} needs a GPU, but {cause}. {WHEELS}")
    present = range(torch.accelerator.device_count())
    if not isinstance(wanted, list | tuple):
        wanted = present if wanted in ("auto", -1) else range(require_whole("devices", wanted, 1))
    if not wanted or len(set(wanted) & set(present)) < len(wanted):
        raise UserError(f"devices={devices!r} must count or list some of the GPUs here, which are {list(present)}.")
    for device in (chosen := [torch.device(kind, index) for index in wanted]):
        require_kernels_for(device)
    return chosen


def _parsed(devices: Any) -> Any:
    """Read "2" as a count, and "2," or "0,2" as a list."""
    if not isinstance(devices, str) or devices == "auto":
        return devices
    try:
        return [int(index) for index in devices.split(",") if index.strip()] if "," in devices else int(devices)
    except ValueError:
        raise UserError(f"devices must be a count, a list of GPUs or 'auto', not {devices!r}.") from None


def _kind_of_gpu() -> str | None:
    gpu = torch.accelerator.current_accelerator(check_available=True)
    return None if gpu is None else gpu.type


def declines_apple_gpu(accelerator: str) -> bool:
    """Tell whether `accelerator` would mean Apple's GPU, and if so warn that the CPU stands in."""
    apple = accelerator in ("gpu", "auto", "mps") and _kind_of_gpu() == "mps"
    if apple:
        warnings.warn(APPLE, RuntimeWarning, stacklevel=1)
    return apple


def free_bytes(device: torch.device) -> int:
    """What torch has reserved and does not use is free too, though not to the driver."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def reporting_full_gpu(options: str) -> Iterator[None]:
    """Turn torch's paragraph and its traceback into one line, which names the `options` that take the memory."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"The GPU ran out of memory. Lower {options}, or free the GPU of other work.") from None


def require_gpu(accelerator: str) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns of an old driver, and the message says it better
        if accelerator in ("gpu", "cuda", "mps") and not torch.accelerator.is_available():
            raise UserError(
                f"trainer.accelerator={accelerator} needs a GPU, but {why_no_gpu(accelerator)}. {WHEELS} "
                "Leave the option out to run on the CPU."
            )


def require_kernels_for(device: torch.device) -> None:
    """torch finds a card that its wheel has no code for, and fails only at the first operation."""
    if device.type != "cuda" or not torch.version.cuda:
        return
    with warnings.catch_warnings(action="ignore"):
        major, minor = torch.cuda.get_device_capability(device)
    card = 10 * major + minor
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    # Machine code runs on later cards of its generation, and PTX on all later ones.
    if built and not any(number <= card and (kind == "compute" or number // 10 == major) for kind, number in built):
        age = "old" if all(card < number for _, number in built) else "new"
        raise UserError(
            f"The {torch.cuda.get_device_name(device)}, of compute capability {major}.{minor}, is too {age} for "
            f"torch {torch.__version__}, which is built for CUDA {torch.version.cuda}. {WHEELS}"
        )


def why_no_gpu(accelerator: str) -> str:
    wheel = f"torch {torch.__version__}"
    if accelerator == "mps" or sys.platform == "darwin":
        return f"{wheel} finds no Apple GPU"
    if not (torch.version.cuda or torch.version.hip):
        return f"{wheel} is a CPU-only wheel"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # only its words tell the causes apart
        if re.search("too old|insufficient", str(error)):
            return f"the NVIDIA driver is too old for {wheel}, which is built for CUDA {torch.version.cuda}"
        if "no NVIDIA driver" in str(error):
            return "this machine has no NVIDIA driver"
        if "No CUDA GPUs" not in str(error):
            return f"{wheel} cannot start CUDA: {str(error).splitlines()[0].rstrip('.')}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "the driver shows no card" + ("" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible!r}")

"""Copies between the host and a device. A plain `to`, `item` or mask makes the host wait for all queued work."""

import torch
from torch import Tensor

CPU = torch.device("cpu")
MOST_PINNED_BYTES = 2**30  # torch never gives pinned memory back, so a user's whole array must not be pinned


def computing_device(device: torch.device) -> torch.device:
    """Return where work for `device` is done. Apple's GPU has no float64, which totals and exact labels need."""
    return CPU if device.type == "mps" else device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to `device`. Only pinned memory can be copied from while the host goes on."""
    if device.type == "cuda" and tensor.is_cpu and (tensor.nbytes <= MOST_PINNED_BYTES or tensor.is_pinned()):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def picked(values: Tensor, chosen: Tensor | slice) -> Tensor:
    """Return `values[chosen]`, for a slice, or a mask or positions that are on the host."""
    if isinstance(chosen, slice) or values.is_cpu:
        return values[chosen]
    return values.index_select(0, send(chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen, values.device))


class AsyncHostCopy:
    """Tensors on their way to the host, in one copy. `wait` is for that copy alone, not for work queued since."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._arrived = list(tensors), None
        if tensors[0].is_cuda:
            self._packed = torch.cat([tensor.flatten().double() for tensor in tensors]).to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[Tensor]:
        if self._arrived is None:
            return [tensor.cpu() for tensor in self._tensors]
        self._arrived.synchronize()
        parts = self._packed.split([tensor.numel() for tensor in self._tensors])
        return [part.view(like.shape).to(like.dtype) for part, like in zip(parts, self._tensors, strict=True)]


def read(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors on the host, for one wait."""
    return AsyncHostCopy(*tensors).wait()

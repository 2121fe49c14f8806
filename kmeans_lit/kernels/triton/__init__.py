"""A trial of the Triton kernel against the torch one, on small cases that a wrong build would not survive."""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import UTILITY, Routes
from kmeans_lit.kernels.torch import TiledAssigner


def fault_of_triton(device: torch.device) -> str | None:
    """Return what is wrong with Triton on `device`, or None. The torch kernel's answers come from the CPU."""
    for width, routed in (100, True), (200, False):  # a row in one product, and in several of the widest tile
        rows, centers, axes, weights, anchors, members = parts = _hostile_case(width)
        expected = TiledAssigner(centers, axes, Routes(anchors, members, 2) if routed else None).assign(rows, weights)
        rows, centers, axes, weights, anchors, members = (part.to(device) for part in parts)
        try:
            from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner

            assigner = AlwaysRoutedAssigner(centers, axes, Routes(anchors, members, 2) if routed else None)
            labels, distances, totals = (part.cpu() for part in assigner.assign(rows, weights))
        except Exception as error:  # from a compiler, a linker or the driver, and so of any type
            return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"
        if not torch.equal(labels, expected.labels):
            return "its labels were wrong"
        if not (
            torch.allclose(distances, expected.distances, 1e-4, 0)
            and torch.allclose(totals[..., :UTILITY], expected.totals[..., :UTILITY], 1e-4, 0)
            and torch.allclose(totals[..., UTILITY].sum(), expected.totals[..., UTILITY].sum(), 0.02, 0)
        ):
            return "its distances or totals were wrong"
    return None


def _hostile_case(width: int) -> tuple[Tensor, ...]:
    """Return three groups of 70 centers, one of them beyond what float16 resolves, and rows that tie.

    All are whole numbers, so that differences are exact and a tie is a tie in any order of summation.
    """
    draw = torch.Generator().manual_seed(0)
    centers, noise, axes = torch.randint(-9, 10, (3, 210, width), generator=draw, dtype=torch.float32, device="cpu")
    members = torch.arange(210, dtype=torch.int32, device="cpu").view(70, 3).T.contiguous()
    centers[1::3] += 20
    centers[2::3] += 1e5
    centers[-6:] = centers[:6]
    centers *= 2
    rows = torch.cat([centers + noise, centers[:9], (centers[:90] + centers[3:93]) / 2])
    return rows, centers, axes, 1 + rows[:, 0].double() % 3, centers[:3], members

"""A trial of the Triton kernel against the torch one, on small cases that a wrong build would not survive.

This module loads without Triton. The kernel itself is in `assigner`.
"""

import torch
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, UTILITY, Assigner, Routes
from kmeans_lit.kernels.torch import TiledAssigner


def fault_of_triton(device: torch.device) -> str | None:
    """Return what is wrong with Triton on `device`, or None. The torch kernel's answers come from the CPU."""
    for width, is_step in (100, True), (200, False):  # a row in one product, and in several of the widest tile
        case = _hostile_case(width)
        expected_labels, *expected_sums, expected_extras = _results(TiledAssigner, is_step, *case)
        try:
            from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner

            labels, *sums, extras = _results(AlwaysRoutedAssigner, is_step, *(part.to(device) for part in case))
        except Exception as error:  # from a compiler, a linker or the driver, and so of any type
            return f"it raised {type(error).__name__}: {str(error).strip()[-300:]}"
        if not torch.equal(labels, expected_labels):
            return "its labels were wrong"
        if not (
            all(torch.allclose(*pair, 1e-4, 1e-2) for pair in zip(sums, expected_sums, strict=True))
            and torch.allclose(extras[..., :UTILITY], expected_extras[..., :UTILITY], 1e-4, 0)
            and torch.allclose(extras[..., UTILITY].sum(), expected_extras[..., UTILITY].sum(), 0.02, 0)
        ):
            return "its distances or totals were wrong"
    return None


def _results(kernel: type[Assigner], is_step: bool, *case: Tensor) -> list[Tensor]:
    """Return the results of a routed step and of an update, or else of exact labels and their totals."""
    rows, centers, prices, axes, weights, anchors, members = case
    if is_step:  # which need not settle ties, so it gets no rows that lie midway
        assigner = kernel(centers, routes=Routes(anchors, members, 2), prices=prices)
        labels, *sums = assigner.step_totals(rows[:-90], weights[:-90], axes)
        numbers = axes[:, : 2 * EXTRAS + 1].double().square()
        numbers[::7] = 0  # clusters with no rows and no past
        extras, averages, counts = numbers[:, :EXTRAS].contiguous(), numbers[:, EXTRAS:-1], numbers[:, -1]
        for cosine in False, True:
            moved, past = centers.clone(), (counts.clone(), axes.clone(), averages.clone())
            assigner.ema_update(moved, axes * extras[:, :1].float(), axes.flip(0), extras, *past, 7, 0.75, 0.25, cosine)
            sums = [moved, *past, *sums]
        return [part.cpu() for part in (labels, *sums)]
    return [part.cpu() for part in kernel(centers, prices=prices).assign(rows, weights)]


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
    rows = torch.cat([centers + noise, centers[:9].repeat(150, 1), (centers[:90] + centers[3:93]) / 2])
    prices = torch.zeros(210, device="cpu")
    prices[60:] = axes[60:, 0].sign()
    return rows, centers, prices, axes, 1 + rows[:, 0].double() % 3, centers[:3], members

"""Calls for a child process in which Triton interprets."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kmeans_lit.kernels.triton import fault_of_triton
from tests.gpu.cases import step


def in_small_parts(method, *case):
    from kmeans_lit.kernels.triton import assigner

    with mock.patch.multiple(assigner, MOST_PAIRS=1500, LONGEST_RUN=128, WIDEST_TILE=64, SHORTEST_PIECE=8):
        return method(assigner.AlwaysRoutedAssigner, *case)


def shares_in_doubt(rows, centers):
    """Return the shares of `rows` that need a check, and that measure a whole lane in it."""
    from kmeans_lit.kernels.triton import assigner, screen

    prepared = assigner.TritonAssigner(centers)
    records = prepared._screen(prepared._round(rows), None)
    second, reach = (records[:, field.value].view(torch.float32) for field in (screen.SECOND, screen.REACH))
    return float((second <= reach).float().mean()), float(records[:, screen.CROWDED.value].bool().float().mean())


def launches_of_a_step(*case):
    """Return the names of what a step launches, from preparing its assigner on. A sort counts as one."""
    from triton.runtime.interpreter import GridExecutor

    from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "empty" not in func.__name__:
                launches.append(func.__name__)
            return func(*args, **kwargs or {})

    launches = []
    with (
        mock.patch.object(GridExecutor, "__call__", lambda self, *_, **__: launches.append(self.fn.__name__)),
        Operations(),
    ):
        step(AlwaysRoutedAssigner, *case)
    return launches


def fault_without_the_check():
    with mock.patch("kmeans_lit.kernels.triton.assigner.TritonAssigner.exact", False):
        return fault_of_triton(torch.device("cpu"))


def fit_on_the_simulated_device(model, data):
    """Return the centers from the CPU and from `auto` on the device, the launches, and the waits inside passes."""
    from triton.runtime.interpreter import GridExecutor

    from tests.gpu.simulated_cuda import simulated_cuda
    from tests.gpu.test_simulated_fits import fit

    def launch(executor, *arguments, **options):
        assert all(part.is_cuda and part.is_contiguous() for part in arguments if isinstance(part, torch.Tensor))
        launches.append(executor.fn.__name__)
        with _disable_current_modes():
            return run(executor, *(getattr(part, "held", part) for part in arguments), **options)

    expected, launches, run = fit(model, data, max_epochs=2)[0], [], GridExecutor.__call__
    trusted = {"_triton_obstacle": lambda device: None, "_trusts_triton": lambda index: True, "TINY_WORK": 0}
    with (
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.multiple("kmeans_lit.kernels", **trusted),
        simulated_cuda() as card,
    ):
        module, waits = fit(model | {"kernel": "auto"}, data, card, max_epochs=2)
    return expected.centers, module.centers, launches, waits.inside

"""Calls for a child process in which Triton interprets."""

from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kmeans_lit.kernels.triton import fault_of_triton
from tests.gpu.cases import assign


def assign_in_small_parts(*case):
    from kmeans_lit.kernels.triton import assigner, search

    with mock.patch.multiple(search, MOST_PAIRS=1500, MOST_SCORES=3000, CHECKERS=1):
        return assign(assigner.AlwaysRoutedAssigner, *case)


def shares_in_doubt(rows, centers):
    from kmeans_lit.kernels.triton.search import Search

    return Search(centers, None, exact=True).shares_in_doubt(rows)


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

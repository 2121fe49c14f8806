"""Calls for a child process in which Triton interprets."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kmeans_lit.kernels.triton import fault_of_triton


def in_small_parts(method, *case):
    from kmeans_lit.kernels.triton import assigner

    with mock.patch.multiple(assigner, MOST_PAIRS=1500, LONGEST_RUN=128, WIDEST_TILE=64, SHORTEST_PIECE=8):
        return method(assigner.AlwaysRoutedAssigner, *case)


def shares_in_doubt(rows, centers):
    """Return the shares of `rows` that need a check, and that measure a whole lane in it."""
    from kmeans_lit.kernels.triton import assigner, screen

    prepared = assigner.TritonAssigner(centers)
    records = prepared._screen(prepared._round(rows), None, prepared._worst_share)
    second, reach = (records[:, field.value].view(torch.float32) for field in (screen.SECOND, screen.REACH))
    return float((second <= reach).float().mean()), float(records[:, screen.CROWDED.value].bool().float().mean())


def fault_without_the_check():
    with mock.patch("kmeans_lit.kernels.triton.assigner.TritonAssigner.exact", False):
        return fault_of_triton(torch.device("cpu"))


@contextmanager
def card_with_triton():
    from triton.runtime.interpreter import GridExecutor

    from tests.gpu.simulated_cuda import simulated_cuda

    def launch(executor, *arguments, **options):
        tensors = [part for part in arguments if isinstance(part, torch.Tensor)]
        assert all(part.is_cuda and part.is_contiguous() for part in tensors)
        card.launch(executor.fn.__name__, tensors)
        with _disable_current_modes():
            return run(executor, *(getattr(part, "held", part) for part in arguments), **options)

    run = GridExecutor.__call__
    trusted = {"_triton_obstacle": lambda device: None, "_trusts_triton": lambda index: True, "TINY_WORK": 0}
    with (
        mock.patch.object(GridExecutor, "__call__", launch),
        mock.patch.multiple("kmeans_lit.kernels", **trusted),
        simulated_cuda() as card,
    ):
        yield card


def fit_on_the_simulated_device(model, data):
    """Return the centers from the CPU and from `auto` on the device, the launches, and the waits inside passes."""
    from tests.gpu.test_simulated_fits import fit

    expected = fit(model, data, max_epochs=2)[0]
    with card_with_triton() as card:
        module, waits = fit(model | {"kernel": "auto"}, data, card, max_epochs=2)
    return expected.centers, module.centers, [name for name, _ in card.launches], waits.inside


def launches_of_steps(k, width, routed, distance, dtype):
    """Return the launches of each ordinary step on rows that are on the card, and of each step that relocates.

    Also return the ordinary ones' waits, and the addresses of the state's tensors around every step.
    """
    from kmeans_lit.core.batch import Batch
    from kmeans_lit.core.fitter import Fitter
    from kmeans_lit.core.params import Hyperparameters
    from kmeans_lit.core.routing import Router
    from kmeans_lit.core.schedule import Budget
    from kmeans_lit.core.stats import DatasetStats
    from kmeans_lit.kernels.triton.assigner import TritonAssigner
    from tests.gpu.simulated_cuda import CUDA

    def addresses():
        return [part.held.data_ptr() for part in (state.centers, *vars(state.method.running).values())]

    rows = torch.randn(2000, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    fitter = Fitter(Hyperparameters(k=k, init=rows[:k], distance=distance, relocate=True, sample_size=400))
    stats = DatasetStats(2000, 2000, rows.double().mean(0), rows.double().std(0), shuffled=True)
    fitter.start(stats, lambda size: (rows, torch.ones(len(rows), dtype=torch.float64)))
    state, ordinary, relocating, waits = fitter.model.state, [], [], []
    with card_with_triton() as card, mock.patch.object(TritonAssigner, "least_routed_work", 0):
        fitter.device, _ = CUDA, fitter.model.to(CUDA)
        held, places = state.centers, [addresses()]
        for batch in rows[400:900].split(100):
            if routed:  # after a relocation, this also sends the routes before the step
                state.router = Router(state.centers[:4].clone(), torch.arange(k) % 4, 3, 0.02)
                assert state.routes.members.is_cuda
            batch = Batch(batch.to(CUDA))
            card.launches, card.waits = [], []
            fitter.step(batch, budget=Budget(pass_steps=20))
            places.append(addresses())
            if state.method.schedule.since_relocation:
                ordinary.append(card.launches.copy())
                waits.append(card.waits.copy())
            else:
                relocating.append(card.launches.copy())
        assert state.centers is held
    return ordinary, relocating, waits, places

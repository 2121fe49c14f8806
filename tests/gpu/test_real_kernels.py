"""The kernels on a real GPU."""

from functools import partial

import pytest
import torch

from kmeans_lit.kernels import TiledAssigner, _triton_obstacle, choose_kernel
from kmeans_lit.kernels.base import WEIGHT
from kmeans_lit.kernels.triton import fault_of_triton
from tests.gpu.cases import (
    CASES,
    FLOAT16_ERROR,
    FLOAT64_CASES,
    HOSTILE,
    ROUTED_CASES,
    UPDATES,
    assert_bad_rows_stay_apart,
    assert_errs_only_within_tf32,
    assert_float16_step_matches_float64,
    assert_labels_are_exact,
    assert_loses_only_rounding,
    assert_matches_float64,
    assert_update_follows_the_formulas,
    assign,
    gaussian,
    hostile,
    priced,
    routed,
    squared_distances,
    step,
    update,
)

pytestmark = pytest.mark.gpu


def require_triton(device):
    if obstacle := _triton_obstacle(device):
        pytest.skip(f"this kernel {obstacle}")


@pytest.fixture(params=["torch", "triton"])
def assigner(request, device):
    """Either kernel, following routes at any size. Triton is not chosen by name, which would hide a failed trial."""
    if request.param == "torch":
        return TiledAssigner
    require_triton(device)
    from kmeans_lit.kernels.triton.assigner import AlwaysRoutedAssigner

    return AlwaysRoutedAssigner


@pytest.fixture
def kernel(assigner):
    return partial(assign, assigner)


def test_triton_passes_its_trial_and_auto_picks_it(device):
    require_triton(device)
    assert fault_of_triton(device) is None
    assert choose_kernel("auto" if device.type == "cuda" else "triton", device, 10**9).exact


@pytest.mark.parametrize("case", [*CASES.values(), *ROUTED_CASES.values()])
def test_matches_float64_and_trains_without_waiting(kernel, device, case, waits_are_errors):
    moved = case.to(device)
    assert_matches_float64(case, kernel(*moved), FLOAT16_ERROR)
    if case.tally:
        with waits_are_errors():
            kernel(*moved)


@pytest.mark.parametrize("case", [*CASES.values(), *ROUTED_CASES.values()])
def test_a_step_matches_float64_and_never_waits(assigner, device, case, waits_are_errors):
    moved = case.to(device)
    assert_float16_step_matches_float64(case, step(assigner, *moved))
    with waits_are_errors():
        step(assigner, *moved)


@pytest.mark.parametrize("case", UPDATES)
def test_an_update_follows_the_formulas(assigner, device, case):
    def on_device(*arguments):
        return update(assigner, *(part.to(device) for part in arguments[:-4]), *arguments[-4:])

    assert_update_follows_the_formulas(on_device, *case)


@pytest.mark.parametrize("width", [96, 768])
def test_a_routed_step_with_many_centers_matches_float64(assigner, device, width):
    case = gaussian(*((3000, width, 800) if device.type == "cuda" else (60, width, 30)), weights=True, axes=True)
    case = priced(routed(case, 6, 6), 0.01)
    assert_float16_step_matches_float64(case, step(assigner, *case.to(device)))


@pytest.mark.parametrize("name", FLOAT64_CASES)
def test_torch_takes_float64_without_waiting(device, name, waits_are_errors):
    moved = FLOAT64_CASES[name].to(device)
    with waits_are_errors():
        assignment = assign(TiledAssigner, *moved)
    assert_matches_float64(FLOAT64_CASES[name], assignment)


@pytest.mark.parametrize("kind", HOSTILE)
def test_labels_are_exact_on_hostile_points(kernel, device, kind):
    """The error bounds assume how a card adds up products, which only a card can confirm."""
    for width, k in [(3, 2000), (128, 1000), (768, 1000)] if device.type == "cuda" else [(3, 40)]:
        assert_labels_are_exact(kernel, hostile(kind, width, k)._replace(tally=False), device)


@pytest.mark.parametrize("kind", HOSTILE)
def test_labels_are_exact_with_prices(kernel, device, kind):
    for width, k in [(16, 4500), (200, 600)] if device.type == "cuda" else [(3, 40)]:
        case = hostile(kind, width, k)
        assert_labels_are_exact(kernel, priced(case._replace(rows=case.rows[::7].clone(), tally=False), 0.1), device)


@pytest.mark.parametrize("probes", [None, 2])
def test_training_keeps_tight_clusters_apart_whatever_the_precision(kernel, device, matmul_precision, probes):
    case = hostile("far groups", 48, 300 if device.type == "cuda" else 30)
    case = case._replace(rows=case.rows[: len(case.centers)])
    assert_loses_only_rounding(kernel, routed(case, 6, probes) if probes else case, device)


def test_rows_that_are_not_finite_stay_apart(kernel, device):
    assert_bad_rows_stay_apart(kernel, device)


def test_low_precision_errs_only_within_tf32(device):
    require_triton(device)
    assert_errs_only_within_tf32(partial(assign, choose_kernel("triton-tf32", device, 0)), device)


@pytest.mark.parametrize("width", [16, 128, 768])
def test_agrees_with_the_cpu_whatever_the_global_precision(kernel, device, matmul_precision, width):
    case = gaussian(5000 if device.type == "cuda" else 100, width, 300, tally=False, offset=3.0)
    with torch.autocast(device.type, torch.bfloat16):
        labels = kernel(*case.to(device)).labels.cpu()
    pairs = torch.stack([labels, assign(TiledAssigner, *case).labels], 1).long()
    torch.testing.assert_close(*squared_distances(case).gather(1, pairs).T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("probes", [None, 2])
@pytest.mark.parametrize("method", [assign, step])
def test_gives_the_same_bits_twice_and_never_waits(assigner, method, device, waits_are_errors, probes):
    case = gaussian(1_000_000 if device.type == "cuda" else 2000, 20, 5, weights=True, axes=True)
    case = (routed(case, 3, probes) if probes else case).to(device)
    first = method(assigner, *case)
    with waits_are_errors():
        second = method(assigner, *case)
    assert all(map(torch.equal, first, second))


def test_reaches_past_two_to_the_31_cells(kernel, device):
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    count = 2**24 + 100 if device.type == "cuda" else 1000
    rows = torch.zeros(count, 128, dtype=torch.float16, device=device)
    rows[-50:] = 1
    labels, distances, totals = kernel(rows, rows[[0, -1]].float())
    assert labels.sum() == labels[-50:].sum() == 50
    assert not distances.any()
    assert totals[:, WEIGHT].tolist() == [count - 50, 50]
    assert totals[:, 0].tolist() == [0, 50]

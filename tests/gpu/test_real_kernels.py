"""The kernels on a real GPU."""

from functools import partial

import pytest
import torch

from kmeans_lit.kernels import TiledAssigner, choose_kernel
from kmeans_lit.kernels.base import WEIGHT
from tests.gpu.cases import (
    CASES,
    FLOAT64_CASES,
    ROUTED_CASES,
    assert_bad_rows_stay_apart,
    assert_errs_only_within_tf32,
    assert_matches_float64,
    assign,
    gaussian,
    squared_distances,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["torch", "triton"])
def kernel(request, device):
    return partial(assign, choose_kernel(request.param, device, 0))


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(kernel, device, name):
    assert_matches_float64(CASES[name], kernel(*CASES[name].to(device)))


@pytest.mark.parametrize("case", [*ROUTED_CASES.values(), *FLOAT64_CASES.values()])
def test_torch_routes_and_takes_float64_without_waiting(device, case, waits_are_errors):
    moved = case.to(device)
    with waits_are_errors():
        assignment = assign(TiledAssigner, *moved)
    assert_matches_float64(case, assignment)


def test_rows_that_are_not_finite_stay_apart(kernel, device):
    assert_bad_rows_stay_apart(kernel, device)


def test_low_precision_errs_only_within_tf32(device):
    assert_errs_only_within_tf32(partial(assign, choose_kernel("triton-tf32", device, 0)), device)


@pytest.mark.parametrize("width", [16, 128, 768])
def test_agrees_with_the_cpu_whatever_the_global_precision(kernel, device, matmul_precision, width):
    case = gaussian(5000 if device.type == "cuda" else 100, width, 300, tally=False, offset=3.0)
    with torch.autocast(device.type, torch.bfloat16):
        labels = kernel(*case.to(device)).labels.cpu()
    pairs = torch.stack([labels, assign(TiledAssigner, *case).labels], 1).long()
    torch.testing.assert_close(*squared_distances(case).gather(1, pairs).T, rtol=1e-6, atol=0)


def test_gives_the_same_bits_twice_and_never_waits(kernel, device, waits_are_errors):
    case = gaussian(1_000_000 if device.type == "cuda" else 2000, 20, 5, weights=True, axes=True).to(device)
    first = kernel(*case)
    with waits_are_errors():
        second = kernel(*case)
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
    assert totals[:, 0, WEIGHT].tolist() == [count - 50, 50]
    assert totals[:, 0, 0].tolist() == [0, 50]

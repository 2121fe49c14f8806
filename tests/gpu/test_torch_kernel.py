"""The torch kernel's CUDA branch, with no GPU: its values on the CPU, its devices on fake tensors."""

import pytest
import torch

from kmeans_lit.kernels import choose_kernel, tiled
from kmeans_lit.kernels.sorted_sums import SHORTEST_PIECE, add_by_slot, sort_into_runs
from kmeans_lit.kernels.tiled import TiledAssigner
from tests.gpu.cases import (
    CASES,
    FLOAT64_CASES,
    ROUTED_CASES,
    assert_bad_rows_stay_apart,
    assert_matches_float64,
    assign,
    gaussian,
)
from tests.gpu.fake_cuda import Watch, fake_cuda


class ClaimsCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False


def tiled_kernel(*case):
    return assign(TiledAssigner, *case)


def cuda_branch(rows, centers, *rest):
    return tiled_kernel(rows.as_subclass(ClaimsCuda), centers.as_subclass(ClaimsCuda), *rest)


@pytest.mark.parametrize("name", CASES)
def test_cuda_branch_matches_float64(name, monkeypatch):
    monkeypatch.setattr(tiled, "GPU_TILE_CELLS", 2**13)
    monkeypatch.setattr(
        tiled, "add_by_slot", lambda to, slots, terms: add_by_slot(to, slots, terms.as_subclass(ClaimsCuda))
    )
    monkeypatch.setattr(torch.Tensor, "index_add_", None)  # which is atomic on CUDA
    assert_matches_float64(CASES[name], cuda_branch(*CASES[name]))


def test_cuda_branch_keeps_bad_rows_apart():
    assert_bad_rows_stay_apart(cuda_branch)


@pytest.mark.parametrize("cells", [2**10, tiled.CPU_TILE_CELLS])
@pytest.mark.parametrize("name", ROUTED_CASES)
def test_routes_match_float64(name, cells, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE_CELLS", cells)
    assert_matches_float64(ROUTED_CASES[name], tiled_kernel(*ROUTED_CASES[name]))


def test_routes_keep_bad_rows_apart():
    assert_bad_rows_stay_apart(tiled_kernel, case=ROUTED_CASES["partial last tiles"])


@pytest.mark.parametrize("kernel", [tiled_kernel, cuda_branch])
@pytest.mark.parametrize("name", FLOAT64_CASES)
def test_float64_points_are_told_apart(kernel, name):
    assert_matches_float64(FLOAT64_CASES[name], kernel(*FLOAT64_CASES[name]))


@pytest.mark.parametrize("name", ["auto", "numba", "triton"])
def test_float64_points_get_the_torch_kernel(name):
    assert choose_kernel(name, torch.device("cpu"), 10**9, dtype=torch.float64) is TiledAssigner


@pytest.mark.parametrize("kernel", [tiled_kernel, cuda_branch])
def test_global_precision_changes_nothing(kernel, matmul_precision):
    case = gaussian(2000, 64, 100, offset=10.0)
    with torch.autocast("cpu", torch.bfloat16):
        assignment = kernel(*case)
    assert_matches_float64(case, assignment)


def test_pieces_stay_short_when_one_slot_has_every_row():
    runs = sort_into_runs(torch.full([5000], 2), 4)
    assert runs.cuts.diff().max() == SHORTEST_PIECE
    assert runs.cuts[runs.first_pieces].tolist() == [0, 0, 0, 5000, 5000]


@pytest.mark.parametrize(
    "case",
    [
        *(CASES[name] for name in ["one center", "no rows", "wide", "bfloat16", "repeated centers"]),
        ROUTED_CASES["partial last tiles"],
        *FLOAT64_CASES.values(),
    ],
)
def test_stays_on_the_device_and_never_waits(case):
    with fake_cuda() as device, Watch():
        case = case.map(lambda part: torch.empty_like(part, device=device))
        assert {part.device for part in tiled_kernel(*case)} == {device}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x.index_add_(0, x.long(), x),
    ],
)
def test_fake_tensors_catch(mistake):
    with (
        fake_cuda() as device,
        Watch(),
        pytest.raises((RuntimeError, AssertionError), match=r"two (different )?devices|aten\.|waits"),
    ):
        mistake(torch.ones(3, device=device))

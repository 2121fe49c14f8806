"""The torch kernel's CUDA branch, with no GPU: its values on the CPU, its devices on fake tensors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kmeans_lit.kernels import choose_kernel
from kmeans_lit.kernels import torch as tiled
from kmeans_lit.kernels.torch import SHORTEST_PIECE, TiledAssigner, add_by_slot, search, sort_into_pieces
from tests.gpu.cases import (
    CASES,
    FLOAT64_CASES,
    HOSTILE,
    ROUTED_CASES,
    assert_bad_rows_stay_apart,
    assert_labels_are_exact,
    assert_loses_only_rounding,
    assert_matches_float64,
    assert_step_matches_float64,
    assign,
    gaussian,
    hostile,
    priced,
    routed,
    squared_distances,
    step,
)
from tests.gpu.fake_cuda import Watch, fake_cuda


class ClaimsCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False


def tiled_kernel(*case):
    return assign(TiledAssigner, *case)


def cuda_branch(rows, centers, *rest, method=assign):
    return method(TiledAssigner, rows.as_subclass(ClaimsCuda), centers.as_subclass(ClaimsCuda), *rest)


@pytest.mark.parametrize("name", CASES)
def test_cuda_branch_matches_float64(name, monkeypatch):
    monkeypatch.setattr(tiled, "GPU_TILE_CELLS", 2**13)
    monkeypatch.setattr(
        tiled, "add_by_slot", lambda to, slots, terms: add_by_slot(to, slots, terms.as_subclass(ClaimsCuda))
    )
    monkeypatch.setattr(torch.Tensor, "index_add_", None)  # which is atomic on CUDA
    assert_matches_float64(CASES[name], cuda_branch(*CASES[name]))
    assert_step_matches_float64(CASES[name], cuda_branch(*CASES[name], method=step), label_error=1e-6)


@pytest.mark.parametrize("tally", [False, True])
def test_cuda_branch_keeps_bad_rows_apart(tally):
    assert_bad_rows_stay_apart(cuda_branch, case=gaussian(40, 3, 70, tally=tally))


@pytest.mark.parametrize("landmarks", [2, search.LANDMARKS])
@pytest.mark.parametrize("kind", HOSTILE)
def test_cuda_branch_labels_hostile_points_exactly(kind, landmarks, monkeypatch):
    monkeypatch.setattr(search, "LANDMARKS", landmarks)
    assert_labels_are_exact(cuda_branch, hostile(kind)._replace(tally=False))
    assert_labels_are_exact(cuda_branch, priced(hostile(kind))._replace(tally=False))


@given(st.sampled_from(HOSTILE), st.integers(1, 140), st.integers(1, 150), st.integers(0, 1000))
def test_cuda_branch_labels_exactly_at_any_shape(kind, width, k, seed):
    assert_labels_are_exact(cuda_branch, hostile(kind, width, k, seed)._replace(tally=False))


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_cuda_branch_labels_exactly_where_float32_squares_underflow_or_overflow(scale):
    assert_labels_are_exact(cuda_branch, hostile("plain", 8, 40).map(lambda part: part * scale)._replace(tally=False))


@pytest.mark.parametrize("k", [300, 2 * search.LANDMARKS])
@pytest.mark.parametrize("kind", ["far groups", "offset", "heavy tails", "lattice"])
def test_cuda_branch_trains_tight_clusters_apart(kind, k):
    assert_loses_only_rounding(cuda_branch, hostile(kind, 16, k))


def test_cuda_branch_trains_well_at_the_limit_of_float32():
    case = hostile("huge column", 16, 1024)  # whose values are an eighth of the clusters' spread apart
    near = case._replace(rows=case.rows[:1024])
    assert cuda_branch(*near).distances.sum() < 1.001 * squared_distances(near).amin(1).sum()


class Products(TorchDispatchMode):
    """Rounds the factors of float32 products as TF32 does, and refuses float64 ones."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__ or "cdist" in func.__name__:
            assert args[1].dtype == torch.float32, func
        if "mm" in func.__name__:
            args = *args[:-2], *((factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in args[-2:])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("way", ["training", "labelling", "routed"])
def test_cuda_branch_survives_tf32_without_float64(way, monkeypatch):
    def kernel(*case):
        with Products():
            return cuda_branch(*case)

    case = hostile("far groups")._replace(tally=way != "labelling")
    case = routed(case, 6, 2) if way == "routed" else case
    monkeypatch.setattr(search, "kept_bits", lambda device: 11)
    assert_loses_only_rounding(kernel, case)


def test_settings_that_round_cuda_products_are_seen(matmul_precision):
    assert search.kept_bits(torch.device("cuda")) == (11 if torch.backends.cuda.matmul.allow_tf32 else None)


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_the_newer_settings_are_seen_too(owner):
    torch.backends.cuda.matmul.fp32_precision = "none"
    owner.fp32_precision = "tf32"
    try:
        assert search.kept_bits(torch.device("cuda")) == 11
    finally:
        owner.fp32_precision = "none"


@pytest.mark.parametrize("cells", [2**10, tiled.CPU_TILE_CELLS])
@pytest.mark.parametrize("name", ROUTED_CASES)
def test_routes_match_float64(name, cells, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE_CELLS", cells)
    assert_matches_float64(ROUTED_CASES[name], tiled_kernel(*ROUTED_CASES[name]))
    assert_step_matches_float64(ROUTED_CASES[name], step(TiledAssigner, *ROUTED_CASES[name]), label_error=1e-6)


def test_routes_keep_bad_rows_apart():
    assert_bad_rows_stay_apart(tiled_kernel, case=ROUTED_CASES["partial last tiles"])


@pytest.mark.parametrize("kernel", [tiled_kernel, cuda_branch])
@pytest.mark.parametrize("name", FLOAT64_CASES)
def test_float64_points_are_told_apart(kernel, name):
    assert_matches_float64(FLOAT64_CASES[name], kernel(*FLOAT64_CASES[name]))


@pytest.mark.parametrize("scale", [1, 1e-170, 1e140])
@pytest.mark.parametrize("kind", HOSTILE)
def test_cuda_branch_labels_float64_points_exactly(kind, scale, monkeypatch):
    monkeypatch.setattr(search, "LANDMARKS", 2)
    monkeypatch.setattr(search, "kept_bits", lambda device: 11)  # which float64 products ignore
    case = hostile(kind, 5, 60).map(lambda part: (part.double() + 1e9) * scale)
    assert_labels_are_exact(cuda_branch, case._replace(tally=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("way", ["training", "labelling", "routed"])
def test_cuda_branch_uses_cdist_only_for_its_table_and_in_parts(dtype, way, monkeypatch):
    """A GPU spends a whole block of threads on each of its distances, and ROCm cannot launch many."""
    case = gaussian(500, 3, 20, tally=way != "labelling").map(lambda part: part.to(dtype))
    case, sizes, cdist = routed(case, 12, 2) if way == "routed" else case, [], torch.cdist
    with monkeypatch.context() as patch:
        patch.setattr(search, "LAUNCH_CELLS", 100)
        patch.setattr(torch, "cdist", lambda a, b, **how: sizes.append(len(a) * len(b)) or cdist(a, b, **how))
        assignment = cuda_branch(*case)
    assert max(sizes) <= 100 and sum(sizes) == (12 if way == "routed" else 20) ** 2
    assert_matches_float64(case, assignment)


@pytest.mark.parametrize("name", ["auto", "numba", "triton"])
def test_float64_points_get_the_torch_kernel(name):
    assert choose_kernel(name, torch.device("cpu"), 10**9, dtype=torch.float64) is TiledAssigner


@pytest.mark.parametrize("kernel", [tiled_kernel, cuda_branch])
@pytest.mark.parametrize("way", ["training", "labelling", "routed"])
def test_global_precision_changes_nothing(kernel, matmul_precision, way):
    case = gaussian(2000, 64, 100, tally=way != "labelling", offset=10.0)
    case = routed(case, 8, 2) if way == "routed" else case
    with torch.autocast("cpu", torch.bfloat16):
        assignment = kernel(*case)
    assert_matches_float64(case, assignment)


def test_pieces_stay_short_when_one_slot_has_every_row():
    _, cuts, first_pieces = sort_into_pieces(torch.full([5000], 2), 4)
    assert cuts.diff().max() == SHORTEST_PIECE
    assert cuts[first_pieces].tolist() == [0, 0, 0, 5000, 5000]


@pytest.mark.parametrize(
    "case",
    [
        *(CASES[name] for name in ["one center", "no rows", "wide", "bfloat16", "repeated centers"]),
        ROUTED_CASES["partial last tiles, with prices"],
        *FLOAT64_CASES.values(),
    ],
)
def test_training_stays_on_the_device_and_never_waits(case, matmul_precision):
    with fake_cuda() as device, Watch():
        case = case.map(lambda part: torch.empty_like(part, device=device))._replace(tally=True)
        assert {part.device for part in (*tiled_kernel(*case), *step(TiledAssigner, *case))} == {device}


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

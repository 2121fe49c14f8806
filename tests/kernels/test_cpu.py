import multiprocessing
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from kmeans_lit.kernels import cpu
from kmeans_lit.kernels.base import ERROR, UTILITY, WEIGHT
from kmeans_lit.kernels.cpu import NumbaAssigner
from kmeans_lit.kernels.torch import TiledAssigner
from tests.gpu.cases import (
    CASES,
    HOSTILE,
    Case,
    assert_labels_are_exact,
    assert_matches_float64,
    assert_step_matches_float64,
    assign,
    hostile,
    priced,
    step,
)

tiled_kernel, fused_kernel = partial(assign, TiledAssigner), partial(assign, NumbaAssigner)
both = pytest.mark.parametrize("kernel", [tiled_kernel, fused_kernel])


def check(kernel, rows, centers, weights=None):
    labels, distances, totals = kernel(rows, centers, weights)
    x, c = rows.double().numpy(), centers.double().numpy()
    squares, w = cdist(x, c, "sqeuclidean"), np.ones(len(x)) if weights is None else weights.numpy()
    nearest, ranked = squares.argmin(1), np.sort(squares, axis=1)
    np.testing.assert_array_equal(labels, nearest)
    np.testing.assert_allclose(distances, ranked[:, 0], rtol=1e-5)
    margins = ranked[:, min(1, len(c) - 1)] - ranked[:, 0]
    expected = np.zeros(totals.shape)
    np.add.at(expected, nearest, w[:, None] * np.c_[x, np.ones(len(x)), ranked[:, 0], margins])
    np.testing.assert_allclose(totals[..., :ERROR], expected[..., :ERROR], rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(totals[..., ERROR], expected[..., ERROR], rtol=1e-5)
    np.testing.assert_allclose(totals[..., UTILITY], expected[..., UTILITY], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("assigner", [TiledAssigner, NumbaAssigner])
@given(
    st.integers(0, 300),
    st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 33, 130]),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_agrees_with_float64_brute_force(assigner, count, width, k, weighted, dtype):
    draw = torch.Generator().manual_seed(count)
    rows, centers, axes = (torch.randn(n, width, generator=draw) for n in (count, k, k))
    weights = torch.rand(count, generator=draw, dtype=torch.float64) if weighted else None
    check(partial(assign, assigner), rows.to(dtype), centers, weights)
    case = Case(rows.to(dtype), centers, weights, axes)
    assert_step_matches_float64(case, step(assigner, *case))


@pytest.mark.parametrize("assigner", [TiledAssigner, NumbaAssigner])
@pytest.mark.parametrize("name", CASES)
def test_awkward_cases_match_float64_in_a_pass_and_in_a_step(assigner, name, monkeypatch):
    monkeypatch.setattr(cpu, "screens", lambda k, width: False)
    assert_matches_float64(CASES[name], assign(assigner, *CASES[name]))
    assert_step_matches_float64(CASES[name], step(assigner, *CASES[name]))


@both
@pytest.mark.parametrize("kind", HOSTILE)
def test_labels_are_exact_with_prices(kernel, kind):
    assert_labels_are_exact(kernel, priced(hostile(kind, 7, 50)))


@both
def test_close_centers_far_from_the_origin_are_told_apart(kernel):
    rows = torch.tensor([0.0, 100_000, 100_001]).repeat(50)[:, None] + torch.linspace(-0.2, 0.2, 150)[:, None]
    labels = kernel(rows, torch.tensor([[0.0], [100_000], [100_001]])).labels
    assert labels.tolist() == [0, 1, 2] * 50


@both
def test_ties_go_to_the_first_center_and_a_row_on_it_has_distance_zero(kernel):
    centers = torch.tensor([[9.0, 9.0], [0.1, 0.7], [0.1, 0.7]])
    labels, distances, _ = kernel(centers[1].repeat(100, 1), centers)
    assert set(labels.tolist()) == {1} and not distances.any()


@both
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
def test_a_row_that_is_not_finite_shows_in_its_distance_only(kernel, bad):
    rows = torch.arange(400.0).view(200, 2)
    rows[70, 1] = bad
    labels, distances, _ = kernel(rows, rows[:7].clone())
    assert (~distances.isfinite()).nonzero().flatten().tolist() == [70] and 0 <= labels[70] < 7


@pytest.mark.parametrize("private_totals", [cpu.PRIVATE_CELLS, 0])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_threads_change_nothing_and_torch_keeps_its_own_count(threads, private_totals, monkeypatch):
    monkeypatch.setattr(cpu, "PRIVATE_CELLS", private_totals)
    monkeypatch.setattr(cpu, "LARGE_CALL", 0)
    rows, before = torch.randn(5001, 20, generator=torch.Generator().manual_seed(0)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(fused_kernel, rows, rows[:50].clone())
        case = Case(rows, rows[:50].clone(), axes=rows[50:100].clone())
        assert_step_matches_float64(case, step(NumbaAssigner, *case), 1e-4)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_forked_workers_run_after_the_threads_have():
    rows = torch.randn(20_000, 8)
    fused_kernel(rows, rows[:50].clone())
    context = multiprocessing.get_context("fork")
    loader = torch.utils.data.DataLoader(rows, batch_size=10_000, num_workers=1, multiprocessing_context=context)
    assert sum(fused_kernel(batch, rows[:50].clone()).totals[..., WEIGHT].sum() for batch in loader) == 20_000

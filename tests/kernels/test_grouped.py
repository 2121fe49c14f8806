"""The CPU kernel's paths for many centers: the int8 screen, the search by differences, and routes."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans_lit.kernels import cpu
from kmeans_lit.kernels.base import UTILITY
from kmeans_lit.kernels.cpu import NumbaAssigner, grouped, jit
from kmeans_lit.kernels.cpu.simd import HAS_BYTE_PRODUCTS
from kmeans_lit.kernels.torch import TiledAssigner
from kmeans_lit.kernels.torch.search import principal_subspace
from tests.gpu.cases import (
    CASES,
    GROUPED,
    HOSTILE,
    ROUTED_CASES,
    Case,
    assert_bad_rows_stay_apart,
    assert_labels_are_exact,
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

kernel = partial(assign, NumbaAssigner)
KEY_ERROR, INT8_ERROR = 1e-4, 0.05  # of a margin, as a share of the second-nearest distance


@pytest.fixture(scope="module", params=[False, True], ids=["float32", "int8"])
def screened(request):
    """Send even the smallest call through the stages, in several chunks and panels."""
    if request.param and not HAS_BYTE_PRODUCTS:
        pytest.skip("no int8 dot products")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "screens", lambda k, width: request.param)
        for module, name, value in [
            (cpu, "LARGE_CALL", 0),
            (cpu, "PRIVATE_CELLS", 0),
            (grouped, "CHUNK_BYTES", 2**17),
            (grouped, "PANEL_SIZE", 100),
            (grouped, "FLOAT_PANEL_SIZE", 70),
        ]:
            patch.setattr(module, name, value)
        yield request.param


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(screened, name):
    assert_matches_float64(CASES[name], kernel(*CASES[name]), INT8_ERROR if screened else KEY_ERROR)


@pytest.mark.parametrize("kind", HOSTILE)
def test_labels_are_exact_on_hostile_points(screened, kind):
    assert_labels_are_exact(kernel, hostile(kind))


@pytest.mark.parametrize("scale", [0.1, 1e6])
@pytest.mark.parametrize("kind", HOSTILE)
def test_labels_are_exact_with_prices(screened, kind, scale):
    case = priced(hostile(kind), 0.1)
    case.prices[0] = -scale * case.prices.abs().max()
    assert_labels_are_exact(kernel, case)


@pytest.mark.parametrize("case", [*CASES.values(), *ROUTED_CASES.values()])
def test_a_step_matches_float64(screened, case):
    if screened and case.routes:  # rounding may swap the last group that a row probes for the next
        case = case._replace(routes=case.routes._replace(probes=len(case.routes.anchors)))
    errors = (INT8_ERROR, 0.02) if screened else (KEY_ERROR, 0)
    assert_step_matches_float64(case, step(NumbaAssigner, *case), *errors)


def test_a_step_keeps_tight_clusters_apart_beside_a_large_discount(screened):
    case = hostile("far groups")
    case.centers[0] = 1e6
    case = case._replace(prices=torch.zeros(300).index_fill(0, torch.tensor(0), -1e9))
    assert_step_matches_float64(case, step(NumbaAssigner, *case), INT8_ERROR, 0.02)


@settings(max_examples=60)
@given(st.sampled_from(HOSTILE), st.integers(1, 140), st.integers(1, 150), st.integers(0, 1000))
def test_labels_are_exact_at_any_shape(screened, kind, width, k, seed):
    assert_labels_are_exact(kernel, hostile(kind, width, k, seed))


@pytest.mark.parametrize("case", [gaussian(40, 50, 300), ROUTED_CASES["partial last tiles"]])
def test_rows_that_are_not_finite_stay_apart(screened, case):
    assert_bad_rows_stay_apart(kernel, case=case)


@pytest.mark.parametrize("probes", [None, 3])
def test_margins_are_not_biased(screened, probes):
    case = gaussian(4000, 64, 300)
    case = routed(case, 20, probes) if probes else case
    expected = squared_distances(case).topk(2, largest=False).values.diff().sum().item()
    assert kernel(*case).totals[..., UTILITY].sum().item() == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("name", ROUTED_CASES)
def test_routes_match_float64_without_a_screen(name, monkeypatch):
    monkeypatch.setattr(cpu, "screens", lambda k, width: False)
    assert_matches_float64(ROUTED_CASES[name], kernel(*ROUTED_CASES[name]), KEY_ERROR)


@pytest.mark.parametrize("assigner", [NumbaAssigner, TiledAssigner])
@given(st.sampled_from(GROUPED), st.integers(32, 140), st.integers(6, 30), st.integers(1, 7))
@settings(max_examples=15)
def test_routes_lose_nothing_to_rounding(screened, assigner, kind, width, groups, probes):
    case = routed(hostile(kind, width, 150), groups, probes)
    distances, best = assign(assigner, *case).distances, squared_distances(case).amin(1)
    # Rounding may swap the last group that a row probes for the next, so a few rows do better or worse.
    assert ((distances - best).abs() > 0.01 * best).float().mean() < 0.05


@pytest.mark.parametrize("width", [32, 64, 400])
def test_routed_labels_cost_no_measurable_inertia(screened, width):
    case = routed(gaussian(2000, width, 300), 4, 4)
    assert kernel(*case).distances.double().sum() < 1.0002 * squared_distances(case).amin(1).sum()


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_bounds_hold_where_float32_squares_underflow_or_overflow(screened, scale):
    case = routed(hostile("plain"), 1, 1).map(lambda part: part * scale if part.is_floating_point() else part)
    assert not kernel(*case._replace(rows=case.centers)).distances.any()
    if screened:
        assert_labels_are_exact(kernel, case._replace(routes=None))


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_row_on_a_scored_center_gets_it(screened, kind):
    case = routed(hostile(kind), 4, 4)
    assert not kernel(*case._replace(rows=case.centers)).distances.any()


@pytest.mark.parametrize("probes", [None, 2])
def test_neither_threads_nor_other_rows_change_a_result(screened, probes, monkeypatch):
    monkeypatch.setattr(jit, "SPAN_WORK", 1)
    case = priced(hostile("heavy tails"), 1e-3)._replace(axes=torch.ones(300, 48))
    case, before, results = routed(case, 20, probes) if probes else case, torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append((*kernel(*case), *step(NumbaAssigner, *case)))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
    some = kernel(*case._replace(rows=case.rows[5::7].contiguous()))
    assert torch.equal(some.labels, results[0][0][5::7]) and torch.equal(some.distances, results[0][1][5::7])


@pytest.fixture
def bounded(screened, monkeypatch):
    """Let every exact call begin in a subspace, however little that rules out."""
    monkeypatch.setattr(cpu, "SUBSPACE_WORK", 1)
    monkeypatch.setattr(cpu, "MOST_UNSURE", 1)
    monkeypatch.setattr(grouped, "BOUNDED_PANEL_SIZE", 50)
    monkeypatch.setattr(NumbaAssigner, "subspace_sizes", classmethod(lambda cls, scored, width: [15]))


def with_leading_axes(case, decay=0.8):
    width = case.centers.shape[1]
    turn = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q
    squeeze = decay ** torch.arange(width)[:, None] * turn
    return case._replace(rows=case.rows @ squeeze, centers=case.centers @ squeeze)


@pytest.mark.parametrize("decay", [None, 0.9, 0.5])
@pytest.mark.parametrize("kind", HOSTILE)
def test_bounds_from_a_subspace_keep_labels_exact(bounded, kind, decay):
    case = (with_leading_axes(hostile(kind), decay) if decay else hostile(kind))._replace(tally=False)
    assert_labels_are_exact(kernel, case)
    assert_labels_are_exact(kernel, priced(case, 0.1))


@pytest.mark.parametrize("scale", [1e-22, 1e-19, 1e17, 1e19])
def test_bounds_from_a_subspace_hold_at_the_ends_of_float32(bounded, scale):
    case = with_leading_axes(hostile("plain")).map(lambda part: part * scale)
    assert_labels_are_exact(kernel, case._replace(tally=False))


def test_bounds_from_a_subspace_settle_most_rows_and_keep_bad_ones_apart(bounded, monkeypatch):
    case, unsure = with_leading_axes(gaussian(500, 48, 300, tally=False)), []
    assert_bad_rows_stay_apart(kernel, case=case)
    monkeypatch.setattr(grouped.GroupedCenters, "settle", lambda _, rows, found: unsure.extend(found.margins < 0))
    kernel(*case)
    assert sum(unsure) < 0.02 * len(case.rows)


def step_in_subspace(case, alignment=0.3):
    subspace = replace(principal_subspace(case.centers, 15), alignment=alignment)
    assigner = NumbaAssigner(case.centers, case.routes, case.prices, subspace)
    return assigner.step_totals(case.rows, case.weights, torch.zeros_like(case.centers))


@pytest.mark.parametrize("change", [lambda case: case, partial(priced, scale=0.2), partial(routed, groups=5, probes=5)])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_step_in_a_subspace_matches_float64_where_the_rest_is_small(screened, change, offset):
    case = with_leading_axes(gaussian(700, 48, 300, weights=True))
    case = change(case._replace(rows=case.rows + offset, centers=case.centers + offset))
    assert_step_matches_float64(case, step_in_subspace(case), INT8_ERROR, 0.02)


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_row_on_a_center_gets_it_in_any_subspace(screened, kind):
    centers = hostile(kind).centers
    assert not step_in_subspace(Case(centers, centers), alignment=0).distances.any()


@settings(max_examples=40)
@given(st.sampled_from(HOSTILE), st.integers(1, 140), st.integers(2, 150), st.integers(2, 12), st.integers(0, 1000))
def test_the_n_nearest_are_those_of_float64(screened, kind, width, k, n, seed):
    case = hostile(kind, width, k, seed)
    labels, squares = NumbaAssigner(case.centers).nearest(case.rows, min(n, k))
    expected = squared_distances(case)
    torch.testing.assert_close(squares, expected.sort(1).values[:, :n], rtol=1e-13, atol=0)
    torch.testing.assert_close(squares, expected.gather(1, labels.long()), rtol=1e-13, atol=0)
    assert ((squares.diff() > 0) | (labels.diff() > 0)).all()  # ties come in order, and no center comes twice


def test_an_error_in_a_thread_is_raised(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        jit.spread(lambda start, stop: 1 / (stop - 100), 100, jit.SPAN_WORK)

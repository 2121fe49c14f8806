"""The Triton kernel's values, from Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans_lit.kernels import TiledAssigner, choose_kernel
from kmeans_lit.kernels.triton import fault_of_triton
from tests.gpu.cases import (
    CASES,
    FLOAT16_ERROR,
    GROUPED,
    HOSTILE,
    ROUTED_CASES,
    UPDATES,
    Case,
    assert_bad_rows_stay_apart,
    assert_errs_only_within_tf32,
    assert_float16_step_matches_float64,
    assert_labels_are_exact,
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
from tests.gpu.interpreted import (
    fault_without_the_check,
    fit_on_the_simulated_device,
    in_small_parts,
    launches_of_steps,
    shares_in_doubt,
)

pytest.importorskip("triton")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def in_child():
    """Return a function that calls another in a child: Triton settles at import whether it interprets or compiles."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            child.submit(int).result()
        yield lambda *call: child.submit(*call).result()


@pytest.fixture(scope="module")
def interpreted(in_child):
    named = {
        name: partial(in_child, assign, in_child(choose_kernel, name, CPU, 0)) for name in ("triton", "triton-tf32")
    }
    return named | {
        "routed": partial(in_child, in_small_parts, assign),
        "step": partial(in_child, in_small_parts, step),
    }


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(interpreted, name):
    assert_matches_float64(CASES[name], interpreted["triton"](*CASES[name]), FLOAT16_ERROR)


@pytest.mark.parametrize("name", ROUTED_CASES)
def test_routes_match_float64(interpreted, name):
    assert_matches_float64(ROUTED_CASES[name], interpreted["routed"](*ROUTED_CASES[name]), FLOAT16_ERROR)


@pytest.mark.parametrize("case", [*CASES.values(), *ROUTED_CASES.values()])
def test_a_step_matches_float64(interpreted, case):
    assert_float16_step_matches_float64(case, interpreted["step"](*case))


@pytest.mark.parametrize("discount", [0, 1e9])
def test_a_step_keeps_tight_clusters_apart(interpreted, discount):
    case = hostile("far groups", k=40)._replace(prices=torch.zeros(40))
    case.centers[0], case.prices[0] = 1e6, -discount
    assert_float16_step_matches_float64(case, interpreted["step"](*case))


@pytest.mark.parametrize("case", UPDATES)
def test_the_fused_update_and_torchs_follow_the_formulas(in_child, case):
    assert_update_follows_the_formulas(partial(in_child, in_small_parts, update), *case)
    assert_update_follows_the_formulas(partial(update, TiledAssigner), *case)


@pytest.mark.parametrize(
    ("routed", "distance", "dtype", "most", "most_relocating"),
    [(False, "euclidean", torch.float32, 21, 49), (True, "euclidean", torch.float32, 23, 51),
     (True, "cosine", torch.float16, 25, 59), (True, "cosine", torch.float32, 26, 60)],
)  # fmt: skip
def test_a_step_is_a_few_launches_that_a_graph_could_replay(in_child, routed, distance, dtype, most, most_relocating):
    k, width = 40, 24
    ordinary, relocating, waits, addresses = in_child(launches_of_steps, k, width, routed, distance, dtype)
    assert len(ordinary) >= 3 and all(launches == ordinary[0] for launches in ordinary)  # in names and in shapes
    assert all(places == addresses[0] for places in addresses)
    names = [name for name, _ in ordinary[0]]
    assert len(names) <= most and ("screen_routed" in names) == routed
    # The host reads only once, between the search and the update, which it calls off for a batch with NaN.
    assert all(places == ["core/step.py:summed"] for places in waits)
    assert names[-2:] == ["_to_copy", "update_clusters"] and ordinary[0][-2][1] == [((6,), 48)]
    assert relocating and max(map(len, relocating)) <= most_relocating
    # A launch is charged for all of each tensor that it is given.
    state = [size for _, tensors in ordinary[0] for shape, size in tensors if shape[:1] == (k,) and shape[-1] >= width]
    assert max(state) <= 4 * k * width and sum(state) <= 68 * k * width


def test_many_anchors_lose_few_rows_their_groups(interpreted):
    case = routed(gaussian(300, 8, 400, tally=False), 200, 8)
    distances, best = interpreted["routed"](*case).distances, squared_distances(case).amin(1)
    assert ((distances - best).abs() > 1e-3 * best).float().mean() < 0.01


def test_routes_are_followed_only_at_large_k(interpreted):
    few, many = ROUTED_CASES["bfloat16"], routed(gaussian(20, 4000, 1450, tally=False), 8, 1)
    assert_matches_float64(few._replace(routes=None), interpreted["triton"](*few), FLOAT16_ERROR)
    assert_labels_are_exact(interpreted["triton"], many)
    assert (squared_distances(many).amin(1) > squared_distances(many._replace(routes=None)).amin(1)).any()


@pytest.mark.parametrize("kind", HOSTILE)
def test_labels_are_exact_on_hostile_points(interpreted, kind):
    assert_labels_are_exact(interpreted["triton"], hostile(kind, k=80)._replace(tally=False))
    assert_labels_are_exact(interpreted["routed"], priced(hostile(kind, 8, 140))._replace(tally=False))


@settings(max_examples=12)
@given(st.sampled_from(HOSTILE), st.integers(1, 140), st.integers(1, 80), st.integers(0, 1000))
def test_labels_are_exact_at_any_shape(interpreted, kind, width, k, seed):
    assert_labels_are_exact(interpreted["triton"], hostile(kind, width, k, seed)._replace(tally=False))


@pytest.mark.parametrize("scale", [1e-22, 1e19])
def test_labels_are_exact_where_float32_squares_underflow_or_overflow(interpreted, scale):
    assert_labels_are_exact(interpreted["triton"], hostile("plain", 8, 40).map(lambda part: part * scale))


def test_rounding_that_all_points_the_wrong_way_is_checked(interpreted):
    """Each value of the nearest center rounds away from the row, and those of the next toward it."""
    step = 2.0**-10  # of float16, between 1 and 2
    centers = torch.zeros(7, 64)  # most of them, so that the origin stays
    centers[0], centers[1] = 1.25 + 0.51 * step, 1 - 0.74 * step
    case = Case(torch.full([1, 64], 1.125 - 0.1 * step), centers)
    assert interpreted["triton-tf32"](*case).labels.tolist() == [1]
    assert interpreted["triton"](*case).labels.tolist() == squared_distances(case).argmin(1).tolist() == [0]


@pytest.mark.parametrize("kind", GROUPED)
def test_routes_lose_nothing_to_rounding(interpreted, kind):
    case = routed(hostile(kind, 20, 60), 12, 2)._replace(tally=False)
    distances, best = interpreted["routed"](*case).distances, squared_distances(case).amin(1)
    # Rounding may swap the last group that a row probes for the next, so a few rows do better or worse.
    assert ((distances - best).abs() > 1e-3 * best).float().mean() < 0.02


def test_few_rows_need_a_check_even_far_from_the_origin(in_child):
    checked, scanned = in_child(shares_in_doubt, *gaussian(2000, 128, 256, offset=100.0)[:2])
    assert 0 < checked < 0.1
    assert scanned < 0.01


@pytest.mark.parametrize("name", ["triton", "triton-tf32", "routed"])
def test_rows_that_are_not_finite_stay_apart(interpreted, name):
    assert_bad_rows_stay_apart(interpreted[name], case=routed(gaussian(40, 3, 70), 5, 2))


def test_low_precision_errs_only_within_tf32(interpreted):
    assert_errs_only_within_tf32(interpreted["triton-tf32"])


def test_passes_its_trial_but_not_without_the_check(in_child):
    assert in_child(fault_of_triton, CPU) is None
    assert in_child(fault_without_the_check) == "its labels were wrong"


def test_a_whole_fit_mixes_no_devices_and_only_the_core_waits_inside_a_pass(in_child):
    options = {"k": 12, "sample_size": 40, "distance": "cosine"}, {"batch_size": 600}
    expected, found, launches, waits = in_child(fit_on_the_simulated_device, *options)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert launches.count("screen_all") >= 8
    assert len(waits) >= 4
    assert all(place.startswith("core/") for inside_a_step in waits for place in inside_a_step)

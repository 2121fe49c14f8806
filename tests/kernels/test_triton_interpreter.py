"""The Triton kernel's values, from Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch

from kmeans_lit.kernels import choose_kernel
from tests.gpu.cases import (
    CASES,
    ROUTED_CASES,
    assert_bad_rows_stay_apart,
    assert_errs_only_within_tf32,
    assert_matches_float64,
    assign,
)

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def interpreted():
    """Return kernels by name that run in a child: Triton settles at import whether it interprets or compiles."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            kernels = {
                name: child.submit(choose_kernel, name, torch.device("cpu"), 0).result()
                for name in ("triton", "triton-tf32")
            }
        yield {name: partial(run_in, child, kernel) for name, kernel in kernels.items()}


def run_in(child, kernel, *case):
    return child.submit(assign, kernel, *case).result()


@pytest.mark.parametrize("name", CASES)
def test_matches_float64(interpreted, name):
    assert_matches_float64(CASES[name], interpreted["triton"](*CASES[name]))


def test_routes_are_ignored(interpreted):
    case = ROUTED_CASES["bfloat16"]
    assert_matches_float64(case._replace(routes=None), interpreted["triton"](*case))


@pytest.mark.parametrize("name", ["triton", "triton-tf32"])
def test_rows_that_are_not_finite_stay_apart(interpreted, name):
    assert_bad_rows_stay_apart(interpreted[name])


def test_low_precision_errs_only_within_tf32(interpreted):
    assert_errs_only_within_tf32(interpreted["triton-tf32"])

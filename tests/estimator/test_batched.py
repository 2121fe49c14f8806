"""`kmeans` on many problems, against brute force, scikit-learn and itself on one problem at a time."""

import itertools
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
import torch
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit import kmeans
from kmeans_lit.core.init import borders
from kmeans_lit.errors import UserError
from kmeans_lit.estimator import batched
from tests.gpu.simulated_cuda import CUDA, simulated_cuda
from tests.support import ROOT, blobs

SEEDS = st.integers(0, 2**31)


def exact_error(values, weights):
    pairs = [tuple(map(Fraction, pair)) for pair in zip(values.tolist(), weights.tolist(), strict=True)]
    mean = sum(value * weight for value, weight in pairs) / (sum(weight for _, weight in pairs) or 1)
    return sum(weight * (value - mean) ** 2 for value, weight in pairs)


def best_of_all_cuts(values, weights, k):
    values, weights, count = np.sort(values), weights[np.argsort(values)], len(values)
    runs = itertools.combinations_with_replacement(range(count + 1), 2)
    errors = {(start, end): exact_error(values[start:end], weights[start:end]) for start, end in runs}
    cuts = itertools.combinations_with_replacement(range(count + 1), k - 1)
    return float(min(sum(errors[run] for run in itertools.pairwise([0, *cut, count])) for cut in cuts))


def assert_consistent(rows, weights, found):
    squares = np.square(rows[..., None, :] - found.centers[..., None, :, :].astype(float)).sum(-1)
    own = np.take_along_axis(squares, found.labels[..., None], -1)[..., 0]
    np.testing.assert_allclose(own, squares.min(-1), rtol=1e-12)
    np.testing.assert_allclose(found.inertia, (own * weights).sum(-1), rtol=1e-12)


@given(SEEDS, st.integers(1, 11), st.integers(1, 5), st.booleans(), st.booleans(), st.sampled_from([0, 1e3, 1e9]))
def test_one_column_has_the_least_inertia_of_all_cuts(seed, count, k, ties, weighted, gap):
    rng = np.random.default_rng(seed)
    values = (rng.integers(0, 6, count) if ties else rng.standard_normal(count)) + gap * rng.integers(0, 2, count)
    weights = rng.choice([0, 0.1, 1, 7], count) if weighted else np.ones(count)
    found = kmeans(values[:, None], k, weights)
    assert found.inertia == pytest.approx(best_of_all_cuts(values, weights, k), rel=1e-9, abs=0)
    assert (np.diff(found.centers[:, 0]) >= 0).all()
    assert_consistent(values[:, None], weights, found)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("far", "heavy"), [*itertools.product([(1e30, -9999), (1e100, 1e20), (0, 0)], [1, 1e14]), ((0, 0), 1e30)]
)
def test_far_values_and_heavy_ones_cost_the_others_no_digits(seed, far, heavy):
    values, weights = np.r_[far, np.random.default_rng(seed).standard_normal(10)], np.r_[1, 1, heavy, heavy, [1] * 8]
    assert kmeans(values[:, None], 6, weights).inertia == pytest.approx(best_of_all_cuts(values, weights, 6), rel=1e-7)


@given(SEEDS, st.integers(2, 6), st.sampled_from([1, 1e9, 1e30]), st.sampled_from([1e12, 1e30, 1e90]), st.booleans())
def test_one_column_is_solved_however_unequal_its_weights(seed, k, far, heavy, two_kinds):
    rng = np.random.default_rng(seed)
    values, powers = rng.standard_normal(10) * np.r_[far, far, [1] * 8], rng.random(10)
    weights = heavy ** (powers.round() if two_kinds else powers)
    assert kmeans(values[:, None], k, weights).inertia == pytest.approx(best_of_all_cuts(values, weights, k), rel=1e-6)


def test_a_long_column_whose_weights_leave_too_few_digits_is_refused():
    rng = np.random.default_rng(0)
    values, weights = np.r_[1e30, rng.standard_normal(40_000)], np.r_[1e-30, np.ones(40_000)]
    with pytest.raises(UserError, match="weights differ by a factor of over 1e"):
        kmeans(values[:, None], 8, weights)
    assert kmeans(values[:, None], 8).inertia == pytest.approx(kmeans(values[1:, None], 7).inertia)


def test_far_values_that_weigh_next_to_nothing_do_not_get_a_long_column_refused():
    values, weights = np.r_[np.random.default_rng(0).standard_normal(40_000), 1e9], np.exp(-np.arange(40_001) / 400)
    without = kmeans(values[:-1, None], 8, weights[:-1])
    assert kmeans(values[:, None], 8, weights).inertia == pytest.approx(without.inertia)


@given(SEEDS, st.integers(1, 300), st.integers(1, 20), st.sampled_from([3, 40, 10**9]))
def test_the_compiled_program_and_numpys_give_the_same_bits(seed, count, k, distinct):
    rows = np.random.default_rng(seed).integers(0, distinct, (3, count, 1)) / 7
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(borders, "TINY_WORK", 0)
        compiled = kmeans(rows, k)
    np.testing.assert_array_equal(kmeans(rows, k).centers, compiled.centers)


@pytest.mark.parametrize("k", [1, 7, 100, 700])
@pytest.mark.parametrize("kind", ["normal", "lognormal", "rounded", "groups"])
def test_a_long_column_reaches_the_optimum_from_bins(kind, k, monkeypatch):
    rng = np.random.default_rng(0)
    normal, weights = rng.standard_normal((10_000, 1)), rng.choice([0, 1, 5], 10_000)
    far = 1e7 * rng.integers(0, 3, normal.shape)
    rows = {"normal": normal, "lognormal": np.exp(2 * normal), "rounded": normal.round(2), "groups": normal + far}[kind]
    monkeypatch.setattr(borders, "MOST_EXACT", 10**9)
    best = kmeans(rows, k, weights).inertia
    monkeypatch.setattr(borders, "MOST_EXACT", 2000)
    monkeypatch.setattr(borders, "REACH", 256)
    assert kmeans(rows, k, weights).inertia == pytest.approx(best, rel=1e-9)


@given(SEEDS, st.integers(1, 120), st.sampled_from([1, 2, 9]), st.integers(1, 18), st.booleans())
def test_a_problem_does_not_depend_on_its_neighbors(seed, count, width, k, ties):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((2, 4, count, width)) * 10.0 ** rng.integers(-6, 6, (2, 4, 1, 1))
    rows, weights = rows.round() if ties else rows, rng.choice([0, 1, 2.5], rows.shape[:-1])
    weights[0] = 1
    together = kmeans(rows, k, weights, seed)
    assert_consistent(rows, weights, together)
    for index in ((0, 1), (1, 3)):
        for part, alone in zip(together, kmeans(rows[index], k, weights[index], seed), strict=True):
            np.testing.assert_array_equal(part[index], alone)


def test_many_problems_have_less_inertia_than_a_loop_over_scikit_learn(monkeypatch):
    monkeypatch.setattr(batched, "CELLS", 2**16)  # in several parts
    rows = np.random.default_rng(0).standard_normal((60, 256, 8))
    found = kmeans(rows, 16)
    assert found.inertia.sum() < sum(sklearn.cluster.KMeans(16, random_state=0).fit(some).inertia_ for some in rows)
    members = found.labels[:, None] == np.arange(16)[:, None]
    np.testing.assert_allclose(found.centers, members @ rows / members.sum(2, keepdims=True), atol=1e-12)


@pytest.mark.parametrize("width", [1, 3])
def test_few_distinct_rows_come_back_and_padding_changes_nothing(width):
    rows = np.random.default_rng(0).standard_normal((4, 30, width), np.float32)
    rows[1], rows[2], weights = rows[1, np.arange(30) % 3], 0.1, np.ones((4, 30))
    weights[:, 20:], weights[3] = 0, 0
    found = kmeans(rows, 5, weights)
    assert found.inertia[0] > 0 and not found.inertia[1:].any()
    for problem in (1, 2):
        assert set(map(tuple, found.centers[problem])) == set(map(tuple, rows[problem]))
    rows[:, 20:] = 1e30
    np.testing.assert_array_equal(kmeans(rows, 5, weights).centers[:3], found.centers[:3])


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("k", [40, 41, 50])
def test_with_a_center_for_each_row_all_come_back(k, width):
    rows = np.random.default_rng(0).standard_normal((30, 40, width))
    found = kmeans(rows, k)
    np.testing.assert_array_equal(np.take_along_axis(found.centers, found.labels[..., None], 1), rows)


@pytest.mark.parametrize("scale", [1e-160, 1e-200, 1e-300])
def test_rows_whose_squares_underflow_get_their_labels(scale):
    rows, truth = blobs(300, 2, 4, spread=0.01)
    padded = np.stack([np.r_[rows * scale, [[1e100, 1]]], np.r_[rows, [[0, 0]]]])
    found = kmeans(padded, 4, weights=[1] * 300 + [0])
    for labels, centers, unit in zip(found.labels[:, :300], found.centers, (scale, 1), strict=True):
        assert len(set(zip(labels, truth, strict=True))) == len(set(labels)) == 4
        np.testing.assert_allclose(centers / unit, [rows[labels == at].mean(0) for at in range(4)], rtol=1e-6)


@pytest.mark.parametrize("cause", ["large", "tight", "minute"])
def test_a_problem_that_products_cannot_serve_is_fitted_by_itself(cause, monkeypatch):
    rows, truth = blobs(300, 2, 4, spread=0.01)
    rows = {"large": rows, "tight": rows + 1e9 * (truth[:, None] % 2), "minute": rows * 1e-100}[cause]
    if cause == "large":
        monkeypatch.setattr(batched, "MOST_CELLS", 100)
    found = kmeans(np.stack([rows, rows[::-1]]), 4)
    assert len(set(zip(found.labels[0], truth, strict=True))) == 4
    assert found.inertia[1] == pytest.approx(found.inertia[0], rel=1e-5, abs=0)
    assert_consistent(rows, 1, kmeans(rows, 4))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("name", ["float64", "float32", "bfloat16", "float8_e4m3fn", "int64", "uint16", "bool"])
def test_a_tensor_gives_tensors_and_is_left_as_it_was(name, width):
    rows = (9 * torch.rand(3, width, 40, generator=torch.Generator().manual_seed(0))).to(getattr(torch, name)).mT
    before, dtype = rows.clone(), torch.float32 if name in ("float32", "bfloat16", "float8_e4m3fn") else torch.float64
    with torch.autocast("cpu"):
        found = kmeans(rows.requires_grad_(rows.is_floating_point()), 4, torch.arange(40))
    assert [part.dtype for part in found] == [dtype, torch.int64, torch.float64] and torch.equal(rows, before)
    np.testing.assert_allclose(found.inertia, kmeans(before.double().numpy(), 4, range(40)).inertia, rtol=1e-6)
    assert [part.shape for part in kmeans(rows[:0], 4)] == [(0, 4, width), (0, 40), (0,)]


@pytest.mark.parametrize("width", [1, 4])
def test_a_simulated_gpu_agrees_with_the_cpu_and_keeps_tables_on_the_device(width):
    rows = torch.from_numpy(np.random.default_rng(0).standard_normal((5, 60, width), np.float32))
    rows[1] = rows[1, torch.arange(60) % 2]
    expected = kmeans(rows, 6, np.arange(60) % 3)
    with simulated_cuda() as card:
        found = kmeans(rows.to(CUDA), 6, np.arange(60) % 3)
        assert all(part.is_cuda for part in found)
        assert width == 1 or max(shape.numel() for shape in card.fetched) <= rows[1].numel()
        for part, wanted in zip(found, expected, strict=True):
            torch.testing.assert_close(part.cpu(), wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.where(np.arange(48).reshape(2, 3, 4, 2) == 43, np.nan, 0), 2), r"Problem \[1, 2\] holds NaN"),
        ((torch.tensor([[[0.0]], [[-np.inf]]]).half(), 2), r"Problem \[1\] holds NaN, an infinity"),
        ((np.ones((2, 4, 1)), 2, [[1] * 4, [1, -1, 1, 1]]), r"Problem \[1\] holds a weight that is negative"),
        ((np.ones((2, 4, 1)), 2, [1, np.nan, 1, 1]), "The input holds a weight"),
        ((np.ones((2, 4, 1)), 2, np.ones(3)), r"shape \(2, 4\), not \(3,\)"),
        ((np.ones(4), 2), r"values\[..., None\]"),
        ((np.ones((2, 0, 3)), 2), "N x D"),
        ((scipy.sparse.eye_array(4), 2), "dense"),
        ((np.ones((4, 1), complex), 2), "real numbers"),
        ((torch.ones(4, 1, dtype=torch.cfloat), 2), "real numbers"),
        ((np.ma.masked_equal([[1], [2], [-999]], -999), 2), "mask"),
        ((np.ones((4, 1)), 0), "k must be"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        kmeans(*arguments)


def test_tiny_problems_load_no_compiler_and_no_lightning():
    calls = "k.kmeans(rows[..., :1], 8); k.kmeans(rows, 8); k.KMeans(8).fit(rows[0, :, :1])"
    script = f"import sys, numpy, kmeans_lit as k; rows = numpy.random.rand(3, 500, 2); {calls}"
    check = "assert not {'numba', 'lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{script}; {check}"], cwd=ROOT, check=True)

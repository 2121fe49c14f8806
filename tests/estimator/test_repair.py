"""What happens after a fit to empty clusters, and to rows that are far out."""

import numpy as np
import pytest
import torch

from kmeans_lit import KMeans
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.kernels.torch import TiledAssigner
from tests.support import blobs, brute_force, train

ROWS = np.random.default_rng(0).permutation(blobs(6000, 8, 200)[0])


@pytest.fixture(params=["estimator", "command"])
def fit(request, tmp_path):
    """Return a function that makes one pass, and returns the centers, the labels and the inertia."""

    def estimator(rows, k, weights=None, **model):
        found = KMeans(k, max_iter=1, random_state=0, **model).fit(rows, sample_weight=weights)
        return found.cluster_centers_, found.labels_, found.inertia_

    def command(rows, k, weights=None, **model):
        if "init" in model:
            np.save(tmp_path / "init.npy", model["init"])
            model["init"] = str(tmp_path / "init.npy")
        summary = train(tmp_path / "out", {"path": rows, "weight": weights}, model, {"max_epochs": 1}, k=k)
        return np.load(tmp_path / "out/centers.npy"), np.load(tmp_path / "out/labels.npy"), summary["inertia"]

    return estimator if request.param == "estimator" else command


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("empty", [1, 3, 40])
def test_a_repair_costs_in_proportion_to_the_centers_that_it_moves(fit, dtype, empty, monkeypatch):
    rows, pairs, assign, train_step = ROWS.astype(dtype), [], TiledAssigner.assign, Fitter.step

    def counted(kernel, points, *given, **options):
        pairs.append(len(points) * len(kernel.centers))
        return assign(kernel, points, *given, **options)

    def step(fitter, *given):
        """Whatever training does, it ends with some centers out of every row's reach."""
        train_step(fitter, *given)
        fitter.model.state.centers = fitter.model.state.centers.index_fill(0, torch.arange(empty), 100)
        pairs.clear()

    monkeypatch.setattr("kmeans_lit.data.batch_plan.BATCH_BYTES", 100_000)
    monkeypatch.setattr("kmeans_lit.kernels._fastest", lambda *_: "torch")
    monkeypatch.setattr("kmeans_lit.runs.results.plan.VIEW_ROWS", 50)
    monkeypatch.setattr(TiledAssigner, "assign", counted)
    monkeypatch.setattr(Fitter, "step", step)
    centers, labels, inertia = fit(rows, 200, init=rows[:200])
    true_labels, squares = brute_force(rows, centers)
    assert len(set(labels)) == 200 and (labels == true_labels).all() and inertia == pytest.approx(squares.sum())
    assert sum(pairs) <= len(rows) * (200 + 15 * empty)  # one labelling, and little more for each moved center


@pytest.mark.parametrize("kernel", ["torch", "numba"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_far_row_of_weight_zero_is_only_labelled(fit, dtype, kernel, tmp_path):
    rows, weights = ROWS[:1000].astype(dtype), np.r_[np.ones(999), 0]
    rows[-1, 2] = 1e25
    centers, labels, inertia = fit(rows, 5, weights, kernel=kernel)
    true_labels, squares = brute_force(rows[:-1], centers)
    assert (labels[:-1] == true_labels).all() and 0 <= labels[-1] < 5 and inertia == pytest.approx(squares.sum())
    if (path := tmp_path / "out/distances.npy").exists():
        assert np.load(path).dtype == np.float32
        np.testing.assert_allclose(np.load(path), np.r_[squares**0.5, 1e25], rtol=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_stand_in_that_float32_holds_exactly_sends_few_rows_to_float64(fit, dtype, monkeypatch):
    rows, pairs, assign = np.random.default_rng(0).normal(size=(4000, 16)).astype(dtype), [0], TiledAssigner.assign
    rows[:40, 0] = 9999999

    def counted(kernel, points, *given, **options):
        pairs.append(len(points) * len(kernel.centers) * (kernel.centers.dtype == torch.float64))
        return assign(kernel, points, *given, **options)

    monkeypatch.setattr(TiledAssigner, "assign", counted)
    centers, labels, inertia = fit(rows, 200, sample_size=1000)
    true_labels, squares = brute_force(rows, centers)
    assert (labels == true_labels).all() and inertia == pytest.approx(squares.sum(), rel=1e-6)
    assert sum(pairs) <= 0.05 * len(rows) * 200

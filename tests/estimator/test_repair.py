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

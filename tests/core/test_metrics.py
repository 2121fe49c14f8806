import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as theirs

from kmeans_lit.core.batch import Batch
from kmeans_lit.core.evaluate import metrics
from kmeans_lit.core.evaluate.labelling import Labelled, Representatives
from kmeans_lit.parallel.distributed import World
from tests.support import blobs


def labelled(labels, points=None, squares=None, classes=None, first=0):
    batch = Batch(torch.empty(len(labels), 0) if points is None else points)
    batch.classes, batch.span = classes, range(first, first + len(labels))
    return Labelled(batch, batch.rows, labels, squares)


@pytest.fixture(params=["torch", "compiled"])
def _either_way(request, monkeypatch):
    if request.param == "compiled":
        monkeypatch.setattr("kmeans_lit.core.evaluate.nearest.COMPILED_CELLS", 0)


@pytest.mark.usefixtures("_either_way")
@given(st.integers(0, 1000), st.integers(1, 200))
def test_scores_match_scikit_learn_whatever_the_batches(seed, batch_size):
    rng = np.random.default_rng(seed)
    rows, truth = blobs(200, 3, 4, spread=3, seed=seed)
    labels = np.where(rng.random(200) < 0.2, rng.integers(0, 4, 200), truth)
    labels[0] = 5  # a cluster of one, after an empty one
    points, clusters = torch.from_numpy(rows), torch.from_numpy(labels)
    batches = list(map(labelled, clusters.split(batch_size), points.split(batch_size)))

    centers = torch.from_numpy(rng.random((6, 3)))
    separation, table = metrics.CalinskiHarabasz(World(), centers), metrics.Contingency(World(), centers, 4)
    for batch in batches:
        separation.update(batch)
    sizes, means = separation.sizes_and_means()
    overlap = metrics.DaviesBouldin(World(), means)
    for batch in batches:
        overlap.update(batch)
    table.update(labelled(clusters, classes=torch.from_numpy(truth)))

    assert sizes.tolist() == np.bincount(labels).tolist()
    assert float(separation.compute()) == pytest.approx(theirs.calinski_harabasz_score(rows, labels), rel=1e-9)
    assert float(overlap.compute()) == pytest.approx(theirs.davies_bouldin_score(rows, labels), rel=1e-6)
    assert metrics.silhouette(points, clusters, torch.ones(200).double()) == pytest.approx(
        theirs.silhouette_score(rows, labels), abs=1e-7
    )
    assert metrics.adjusted_rand(table.compute()[0]) == pytest.approx(theirs.adjusted_rand_score(truth, labels))


def test_two_million_labels_agree_with_themselves():
    labels, table = torch.arange(2_000_000) % 3, metrics.Contingency(World(), torch.eye(3), 3)
    table.update(labelled(labels, classes=labels))
    assert metrics.adjusted_rand(table.compute()[0]) == 1


def test_the_first_of_equally_near_rows_is_the_representative():
    nearest = Representatives(World(), torch.eye(3))
    nearest.update(labelled(torch.tensor([0, 0, 1]), squares=torch.tensor([1.0, 1.0, 5.0]), first=10))
    nearest.update(labelled(torch.tensor([0, 1]), squares=torch.tensor([1.0, 4.0]), first=13))
    assert nearest.compute().tolist() == [10, 14, -1]

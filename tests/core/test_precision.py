"""The inertia is that of the saved centers on the input's own values."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score, calinski_harabasz_score, silhouette_score
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansModule
from tests.support import blobs, brute_force, inertia, stock_trainer, train

algorithms = pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])


def timestamps(zeros):
    truth = np.r_[np.zeros(zeros, int), np.arange(900) % 3 + 1]
    return np.where(truth, 1.7e9 + 30 * truth + np.random.default_rng(0).normal(size=len(truth)), 0)[:, None], truth


@algorithms
@pytest.mark.parametrize("zeros", [300, 3000])
def test_groups_that_float32_would_merge(tmp_path, algorithm, zeros):
    rows, truth = timestamps(zeros)
    summary = train(tmp_path / "out", {"path": rows}, {"algorithm": algorithm}, k=4)
    labels = np.load(tmp_path / "out/labels.npy")
    assert adjusted_rand_score(labels, truth) == 1
    assert summary["inertia"] == pytest.approx(inertia(rows, np.load(tmp_path / "out/centers.npy")), rel=1e-6)
    assert summary["calinski_harabasz"] == pytest.approx(calinski_harabasz_score(rows, labels), rel=1e-5)
    gaps = abs(rows - rows.T)
    assert summary["silhouette"] == pytest.approx(silhouette_score(gaps, labels, metric="precomputed"), rel=1e-5)
    np.testing.assert_array_equal(KMeansModule.load_from_checkpoint(tmp_path / "out/model.ckpt")(rows), labels)


def test_such_groups_that_come_after_the_sample():
    rows, truth = timestamps(3000)
    rows[:3000] += np.random.default_rng(0).normal(size=(3000, 1))
    stock_trainer().fit(module := KMeansModule(4, sample_size=500), DataLoader(torch.from_numpy(rows), 300))
    streamed = KMeans(4, random_state=0)
    for chunk in np.split(rows, 13):
        streamed.partial_fit(chunk)
    assert adjusted_rand_score(module(rows), truth) == adjusted_rand_score(streamed.predict(rows), truth) == 1


def test_a_no_data_value_at_the_end_of_float32_gets_a_cluster():
    rows, truth = blobs(spread=0.3)
    model = KMeans(6, random_state=0).fit(rows := np.r_[rows, [[0, -3.4e38, 0]]])
    assert adjusted_rand_score(model.labels_, [*truth, 5]) == 1
    assert model.inertia_ == pytest.approx(inertia(rows, model.cluster_centers_), rel=1e-6)


def test_float32_centers_have_their_own_inertia():
    rows = (blobs(spread=0.05)[0] + 1e5).astype(np.float32)
    model = KMeans(5, random_state=0).fit(rows)
    assert model.cluster_centers_.dtype == np.float32
    assert model.inertia_ == pytest.approx(inertia(rows, model.cluster_centers_), rel=1e-6)


def test_ordinary_rows_stay_in_float32():
    palette = np.random.default_rng(0).integers(0, 256, (8, 3), np.uint8).repeat(50, 0)
    for rows in (blobs()[0], blobs()[0] + 1e6, palette):
        assert KMeans(8, random_state=0).fit(rows).module_.model.state.centers.dtype == torch.float32


def test_float16_rows_inside_autocast():
    rows = torch.from_numpy(blobs()[0]).half()
    with torch.autocast("cpu"):
        inside = KMeans(5, sample_size=100, random_state=0).fit(rows).partial_fit(rows)
    plain = KMeans(5, sample_size=100, random_state=0).fit(rows.float()).partial_fit(rows.float())
    np.testing.assert_array_equal(inside.labels_, plain.labels_)
    np.testing.assert_array_equal(inside.labels_, brute_force(rows, inside.cluster_centers_)[0])
    np.testing.assert_allclose(inside.cluster_centers_, plain.cluster_centers_, rtol=1e-6)

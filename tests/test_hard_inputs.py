"""Small inputs of the kinds that break k-means libraries, each with its right answer."""

import json
import warnings

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.errors import UserError
from tests.support import blobs, brute_force, stock_trainer, train

algorithms = pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])


@algorithms
def test_a_starting_center_far_from_every_row(algorithm):
    rows = np.array([[0.0], [1], [5], [6]])
    model = KMeans(3, init=[[0], [5], [1e6]], algorithm=algorithm).fit(rows)
    assert set(model.labels_) == {0, 1, 2} and model.inertia_ == pytest.approx(0.5) and model.n_iter_ < 10


def test_a_batch_from_one_blob_leaves_the_other_center_alone():
    rng = np.random.default_rng(0)
    model = KMeans(2, random_state=0).partial_fit(rng.normal([[100], [200]] * 50))
    before, high = model.cluster_centers_.copy(), model.cluster_centers_.argmax()
    for _ in range(5):
        model.partial_fit(rng.normal(101, size=(50, 1)))
    assert model.cluster_centers_[high] == before[high] and 100.5 < model.cluster_centers_[1 - high] < 101.5


@algorithms
@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("k", range(11, 17))
def test_sixteen_distinct_points(algorithm, init, k):
    rows = np.array([(x, y) for x in range(4) for y in range(4)] * 3)
    assert len(set(KMeans(k, algorithm=algorithm, init=init, random_state=k).fit_predict(rows))) == k


@algorithms
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_fewer_distinct_rows_than_clusters(algorithm, distance):
    rows = np.array([[0.1, 0.7], [0.3, 0.2], [5.1, -1]]).repeat(5, axis=0)
    with pytest.raises(UserError, match="k=4 is more than the 3 distinct"):
        stock_trainer().fit(KMeansModule(4, algorithm=algorithm, distance=distance), KMeansDataModule(rows))
    with pytest.warns(ConvergenceWarning, match=r"clusters \(3\)"):
        assert KMeans(4, algorithm=algorithm, distance=distance).fit(rows).inertia_ < 1e-24


def test_fewer_rows_than_clusters(tmp_path):
    with pytest.raises(UserError, match="k=4 is more than the 3 rows"):
        train(tmp_path / "out", {"path": np.eye(3)}, k=4)
    assert not (tmp_path / "out").exists()


@algorithms
def test_five_rows_among_a_million_copies(algorithm):
    rows = np.full((1_000_005, 2), 0.3)
    rows[100_000::200_000] = [[1, 1], [2, 1], [3, 7], [-4, 2], [0.31, 0.3]]
    model = KMeans(6, algorithm=algorithm, random_state=0).fit(rows)
    assert model.inertia_ == 0 and sorted(np.bincount(model.labels_)) == [1, 1, 1, 1, 1, 1_000_000]


@algorithms
@pytest.mark.parametrize(("offset", "unit"), [(1e5, 1), (1.7e9, 1), (1.7e15, 1e3), (0, 1e-25), (0, 1e25)])
def test_offsets_and_units_change_no_label(algorithm, offset, unit):
    rows = np.random.default_rng(0).normal([[0, 0], [1, 0]] * 100, 0.05)
    plain = KMeans(2, algorithm=algorithm, random_state=0).fit(rows)
    moved = KMeans(2, algorithm=algorithm, random_state=0).fit(rows * unit + offset)
    assert adjusted_rand_score(moved.labels_, [0, 1] * 100) == adjusted_rand_score(plain.labels_, moved.labels_) == 1
    np.testing.assert_array_equal(moved.predict(rows * unit + offset), moved.labels_)
    assert moved.inertia_ == pytest.approx(plain.inertia_ * unit**2, rel=1e-3, abs=0)


def test_timestamps_with_zeros_for_unknown():
    truth = np.arange(1100) % 11 % 4
    rows = np.where(truth, 1.7e9 + 20 * truth + np.random.default_rng(0).standard_normal(1100), 0)[:, None]
    model = KMeans(4, random_state=0).fit(rows)
    assert adjusted_rand_score(model.labels_, truth) == 1
    assert model.inertia_ == pytest.approx(
        sum(np.var(rows[truth == j]) * (truth == j).sum() for j in range(4)), rel=1e-4
    )


def test_close_clusters_beside_a_distant_one():
    rows = np.random.default_rng(0).normal([[0], [100_000], [100_001]] * 100, 0.05)
    assert adjusted_rand_score(KMeans(3, random_state=0).fit_predict(rows), [0, 1, 2] * 100) == 1


def test_thirty_million_rows_add_up():
    side = np.float32(0.3**0.5)
    rows = np.tile(np.array([-side, side], np.float32), 15_000_000)[:, None]
    model = KMeans(1, algorithm="lloyd", random_state=0).fit(rows)
    assert model.inertia_ == pytest.approx(9e6, rel=1e-6)
    assert model.module_.model.state.inertia == pytest.approx(9e6, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kernel", ["torch", "numba"])
def test_pixel_values_in_small_types(dtype, precision, kernel):
    pixels = torch.randint(0, 256, (600, 3), generator=torch.Generator().manual_seed(0))
    plain, small = KMeansModule(3, kernel=kernel), KMeansModule(3, kernel=kernel)
    stock_trainer().fit(plain, DataLoader(pixels.float(), 200))
    stock_trainer(precision=precision).fit(small, DataLoader(pixels.to(dtype), 200))
    assert torch.equal(small.centers, plain.centers)
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(small(pixels.to(dtype)), brute_force(pixels, plain.centers)[0])


def test_the_last_row_of_over_two_billion_values(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (2**21 + 1, 1024))
    rows[-1] = 255
    rows.flush()
    module = KMeansModule(2)
    stock_trainer().fit(module, DataLoader(torch.tensor([[0.0], [255.0]]).expand(2, 1024), 2))
    batches = KMeansDataModule(tmp_path / "sparse.npy").predict_dataloader().batches
    last = batches[len(batches.plan) - 1, False]
    labels = module.predict_step(last)
    assert (
        last.span.stop == len(rows) and (module.centers[labels[-1]] == 255).all() and (labels[:-1] != labels[-1]).all()
    )


def test_a_sorted_file_does_as_well_as_a_shuffled_one(tmp_path):
    rows = blobs(40_000, 8, 20, spread=3)[0]
    options = {"k": 20, "model": {"sample_size": 200}, "trainer": {"max_epochs": 2}}
    in_order = train(tmp_path / "a", {"path": rows, "batch_size": 1000}, **options)
    shuffled = train(
        tmp_path / "b", {"path": np.random.default_rng(0).permutation(rows), "batch_size": 1000}, **options
    )
    assert in_order["inertia"] == pytest.approx(shuffled["inertia"], rel=0.01)


@algorithms
def test_results_of_a_run_cut_short_belong_to_its_centers(tmp_path, algorithm):
    rows = np.random.default_rng(0).random((3000, 4))
    model = {"algorithm": algorithm, "sample_size": 50}
    summary = train(tmp_path / "out", {"path": rows}, model, {"max_epochs": 1}, k=12)
    labels, squares = brute_force(rows, np.load(tmp_path / "out/centers.npy"))
    np.testing.assert_array_equal(np.load(tmp_path / "out/labels.npy"), labels)
    assert summary["sizes"] == np.bincount(labels).tolist() and summary["inertia"] == pytest.approx(squares.sum())
    assert (summary["stopped"], summary["epochs"]) == ("max_epochs", 1)


def test_threads_keep_the_cluster_numbers():
    rows, before, labels = blobs(50_000, 8, 12)[0], torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            labels.append(KMeans(12, random_state=3).fit_predict(rows))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(*labels)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_bad_weight_is_named(tmp_path, weight):
    with pytest.raises(UserError, match=r"weight at .*row 2"):
        train(tmp_path / "out", {"path": np.eye(4), "weight": np.array([1, 1, weight, 1])}, k=2)


@pytest.mark.parametrize(
    "form", [np.float32, np.asfortranarray, lambda a: a.astype(">f8"), lambda a: a[:, ::-1].copy()[:, ::-1], np.array]
)
def test_any_layout_of_an_array_works_quietly_and_stays_as_it_was(form):
    rows = blobs()[0] + 1000
    plain, given = KMeans(5, random_state=0).fit(rows), form(rows)
    given.flags.writeable = form is not np.array
    kept = given.copy()
    with warnings.catch_warnings(action="error"):
        assert adjusted_rand_score(KMeans(5, random_state=0).fit_predict(given), plain.labels_) == 1
        np.testing.assert_array_equal(plain.predict(given), plain.labels_)
    np.testing.assert_array_equal(given, kept)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "missing value"), (np.inf, "infinity")])
def test_a_bad_value_in_the_last_batch(tmp_path, value, word):
    rows = blobs(5000)[0]
    rows[-1, 2] = value
    with pytest.raises(UserError, match=rf"{word}.*path\.npy, row 4999, column 2"):
        train(tmp_path / "out", {"path": rows, "batch_size": 100})
    assert not (tmp_path / "out").exists()


def test_a_zero_row_under_cosine_distance(tmp_path):
    rows = np.array([[3.0, 0], [0, 0], [0, 2], [5, 0], [0, 1e-30]])
    summary = train(tmp_path / "out", {"path": rows}, {"distance": "cosine"}, k=2)
    assert sorted(np.load(tmp_path / "out/centers.npy").tolist()) == [[0, 1], [1, 0]]
    assert np.load(tmp_path / "out/distances.npy").tolist() == [0, 1, 0, 0, 0]
    assert np.load(tmp_path / "out/labels.npy")[1] == 0 and summary["inertia"] == 2


def test_a_constant_column_has_no_effect_when_standardized(tmp_path):
    rows = blobs()[0]
    plain = train(tmp_path / "a", {"path": rows, "scale": "standard"}, k=5)
    padded = train(tmp_path / "b", {"path": np.c_[rows, np.full(600, 0.1)], "scale": "standard"}, k=5)
    assert (
        padded["inertia"] == pytest.approx(plain["inertia"])
        and (np.load(tmp_path / "b/centers.npy")[:, 3] == 0.1).all()
    )
    module = KMeansModule.load_from_checkpoint(tmp_path / "b/model.ckpt")
    np.testing.assert_array_equal(module(np.c_[rows, np.full(600, 1e9)]), np.load(tmp_path / "b/labels.npy"))


@pytest.mark.parametrize(
    ("rows", "width", "k", "defined"),
    [(9, 2, 1, False), (9, 2, 9, False), (1, 1, 1, False), (9, 1, 3, True), (9, 4096, 3, True)],
)
def test_extreme_shapes(tmp_path, rows, width, k, defined):
    train(tmp_path / "out", {"path": np.random.default_rng(0).random((rows, width))}, k=k)
    summary = json.loads((tmp_path / "out/summary.json").read_text(), parse_constant=pytest.fail)
    assert min(summary["sizes"]) > 0 and len(summary["sizes"]) == k
    assert [summary[score] is not None for score in ("calinski_harabasz", "davies_bouldin", "silhouette")] == [
        defined
    ] * 3

"""The fitted attributes are the model, in memory and in a pickle."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.exceptions import ConvergenceWarning

from kmeans_lit import KMeans, KMeansModule, MiniBatchKMeans
from tests.support import blobs, brute_force, inertia

ROWS = np.random.default_rng(0).permutation(blobs(300, 3, 4)[0])


def repickled(model):
    return pickle.loads(pickle.dumps(model))


def assert_follows(model, centers):
    labels, squares = brute_force(ROWS, centers)
    np.testing.assert_array_equal(model.predict(ROWS), labels)
    np.testing.assert_allclose(model.transform(ROWS), cdist(ROWS, centers), atol=1e-6)
    assert model.score(ROWS) == pytest.approx(-squares.sum())


@pytest.mark.parametrize("k", [4, 1, 7])
def test_assigned_centers_are_followed(either, k):
    model = either(4).fit(ROWS)
    model.cluster_centers_ = ROWS[:k].copy()
    assert_follows(model, ROWS[:k])
    assert_follows(repickled(model), ROWS[:k])


def test_centers_edited_in_place_are_followed(either):
    for model in (either(4).fit(ROWS), repickled(either(4).fit(ROWS))):
        for cluster in range(2):
            model.cluster_centers_[cluster] = ROWS[cluster]
            assert_follows(model, model.cluster_centers_.copy())


def test_centers_need_no_fit(either):
    model = either()
    model.cluster_centers_, model._n_threads = ROWS[:5].copy(), 1  # scikit-learn's predict needs that too
    assert_follows(model, ROWS[:5])
    with pytest.raises(ValueError, match=r"dimension|features"):
        model.transform(ROWS[:, :2])


@pytest.mark.parametrize("form", [np.ndarray.tolist, torch.tensor, np.asfortranarray])
def test_assigned_centers_are_the_whole_model_here(form):
    model = KMeans()
    model.cluster_centers_ = form(ROWS[:5])
    assert_follows(model, ROWS[:5])
    np.testing.assert_array_equal(model.module_.centers, ROWS[:5])
    assert len(model.get_feature_names_out()) == 5
    assert -model.partial_fit(ROWS).score(ROWS) < inertia(ROWS, ROWS[:5]) and len(model.cluster_centers_) == 5


@pytest.mark.parametrize("pickled", [False, True])
def test_a_stream_goes_on_from_edited_centers_with_their_weight(library, pickled):
    model = library.MiniBatchKMeans(2, init=[[0], [100]], reassignment_ratio=0).partial_fit([[0.0], [100]] * 3)
    model.cluster_centers_[:] = [[50], [-50]]
    model = repickled(model) if pickled else model
    np.testing.assert_allclose(model.partial_fit([[54.0], [-58]]).cluster_centers_, [[51], [-52]], rtol=1e-6)


def test_a_stream_goes_on_from_another_number_of_centers():
    model = KMeans(4, random_state=0).fit(ROWS)
    model.cluster_centers_ = ROWS[:2].copy()
    labels = brute_force(ROWS, ROWS[:2])[0]
    means = [ROWS[labels == cluster].mean(0) for cluster in (0, 1)]
    np.testing.assert_allclose(model.partial_fit(ROWS).cluster_centers_, means, rtol=1e-5)


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_a_pickle_changes_nothing_for_a_stream(library, first):
    model = getattr(library.MiniBatchKMeans(4, random_state=0), first)(ROWS[:200])
    copied = repickled(model)
    for batch in np.split(ROWS[200:], 2):
        np.testing.assert_array_equal(*(each.partial_fit(batch).cluster_centers_ for each in (model, copied)))
    assert -copied.partial_fit(ROWS[:1] + 1).score(ROWS) < 1.1 * inertia(ROWS, model.cluster_centers_)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fits_pickle_is_its_attributes_and_holds_nothing_of_torch(name, dtype):
    rows = np.random.default_rng(0).random((300, 400)).astype(dtype)
    model = {"KMeans": KMeans, "MiniBatchKMeans": MiniBatchKMeans}[name](10, max_iter=1, sample_size=20).fit(rows)
    model.predict(rows)
    stored = pickle.dumps(model)
    assert len(stored) < model.cluster_centers_.nbytes + model.labels_.nbytes + 2000 and b"torch" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).predict(rows), model.labels_)


@pytest.mark.parametrize("options", [{}, {"algorithm": "elkan"}, {"distance": "cosine"}], ids=str)
def test_the_module_of_a_pickle_saves_and_loads(options):
    model = KMeans(4, **options).fit(ROWS)
    module = repickled(model).module_
    (loaded := KMeansModule(**module.hparams)).load_state_dict(module.state_dict())
    np.testing.assert_array_equal(loaded(ROWS), model.labels_)
    np.testing.assert_allclose(loaded.centers, model.cluster_centers_, rtol=1e-6)


@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_a_streams_inertia_is_true_where_float32_blurs_the_rows(first):
    rng = np.random.default_rng(0)
    rows = np.r_[1e5 * rng.normal(size=(300, 1)), 1.7e9 + rng.normal([[0], [30]] * 50)]
    model = getattr(KMeans(3, random_state=0), first)(rows)
    for batch in (rows[-10:], rows, rows[-1:]):
        assert model.partial_fit(batch).inertia_ == pytest.approx(inertia(batch, model.cluster_centers_), rel=1e-9)


@given(
    st.integers(0, 999),
    st.sampled_from([0, 1e4, 1.7e9]),
    st.sampled_from([1e-25, 1, 1e25]),
    st.sampled_from([0, 1e-9, 1e-3, 1]),
    st.sampled_from(["float32", "float64"]),
)
def test_rows_near_a_center_and_far_from_the_origin(seed, offset, unit, noise, dtype):
    rng, model = np.random.default_rng(seed), KMeans()
    k, width = rng.integers(1, 30, 2)
    centers = rng.normal(size=(k, width)) + offset * (rng.random((k, 1)) < 0.7)
    rows = centers[rng.integers(k, size=400)] + noise * rng.normal(size=(400, width))
    rows, model.cluster_centers_ = (unit * rows).astype(dtype), (unit * centers).astype(dtype)
    true = cdist(rows, model.cluster_centers_)
    np.testing.assert_allclose(model.transform(rows), true, rtol=1e-9 if dtype == "float64" else 2e-7)
    np.testing.assert_allclose(true[np.arange(400), model.predict(rows)], true.min(1), rtol=1e-6)
    assert model.score(rows) == pytest.approx(-np.square(true.min(1)).sum(), rel=1e-9, abs=0)


@given(
    st.integers(0, 999),
    st.sampled_from(["euclidean", "cosine"]),
    st.sampled_from([0, 1e4, 1.7e9]),
    st.sampled_from(["float32", "float64"]),
)
def test_the_nearest_centers_are_those_of_brute_force(seed, distance, offset, dtype):
    rng, model = np.random.default_rng(seed), KMeans(distance=distance)
    k, width = rng.integers(2, 30, 2)
    n, values = rng.integers(1, k + 1), rng.normal(size=(200, width)) + offset * (distance == "euclidean")
    rows, model.cluster_centers_ = values.astype(dtype), values[:k].astype(dtype)
    rows[-1] = 0
    with np.errstate(invalid="ignore"):
        true = np.nan_to_num(cdist(rows, model.cluster_centers_, distance), nan=1)
    labels, distances = model.nearest(rows, n)
    assert labels.shape == (200, n) and distances.dtype == dtype and (np.diff(np.sort(labels)) > 0).all()
    np.testing.assert_array_equal(labels[:, 0], model.predict(rows))
    np.testing.assert_allclose(distances, np.sort(true)[:, :n], rtol=1e-6, atol=1e-14)
    np.testing.assert_allclose(distances, np.take_along_axis(true, labels, 1), rtol=1e-6, atol=1e-14)
    with pytest.raises(ValueError, match=f"more than the {k} centers"):
        model.nearest(rows, k + 1)


def test_a_stream_begun_in_inference_mode_goes_on_outside_it():
    with torch.inference_mode():
        model = MiniBatchKMeans(4, random_state=0).partial_fit(torch.tensor(ROWS))
    plain = MiniBatchKMeans(4, random_state=0).partial_fit(ROWS)
    np.testing.assert_array_equal(*(each.partial_fit(ROWS).cluster_centers_ for each in (model, plain)))


def test_a_stream_follows_a_change_of_distance():
    model = MiniBatchKMeans(4, random_state=0).partial_fit(ROWS).set_params(distance="cosine").partial_fit(ROWS)
    np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1, rtol=1e-6)


def test_many_tiles_and_a_row_beyond_float32():
    model, rows = KMeans(), np.random.default_rng(0).normal(size=(3000, 100))
    model.cluster_centers_, rows[-1] = rows[::10].copy(), 1e40
    np.testing.assert_allclose(model.transform(rows), cdist(rows, model.cluster_centers_), rtol=1e-9)
    np.testing.assert_array_equal(model.predict(rows)[:-1], brute_force(rows[:-1], model.cluster_centers_)[0])


@pytest.mark.parametrize("count", [300, 20_000])  # for either kernel
@pytest.mark.parametrize("far", [1e20, 1e32, 1e200])
def test_a_center_that_is_moved_far_away_only_loses_its_rows(far, count):
    model, rows = KMeans(), np.random.default_rng(0).normal(size=(count, 4))
    model.cluster_centers_ = rows[:5].copy()
    model.cluster_centers_[1] = far
    true = cdist(rows, model.cluster_centers_)
    np.testing.assert_array_equal(model.predict(rows), true.argmin(1))
    np.testing.assert_allclose(model.transform(rows), true, rtol=1e-9)


def test_cosine_takes_centers_of_any_length_and_a_zero_row():
    model, rows = KMeans(distance="cosine"), np.r_[np.zeros((1, 3)), ROWS]
    model.cluster_centers_ = ROWS[:4] * [[1], [10], [1e-3], [5]]
    true = np.r_[np.ones((1, 4)), cdist(ROWS, ROWS[:4], "cosine")]
    np.testing.assert_allclose(model.transform(rows), true, atol=1e-14)
    assert (model.predict(rows) == true.argmin(1)).all() and model.score(rows) == pytest.approx(-2 * true.min(1).sum())


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("estimator", [KMeans, MiniBatchKMeans])
def test_fewer_rows_with_weight_than_clusters(estimator, distance):
    with pytest.warns(ConvergenceWarning, match=r"\(2\)"):
        model = estimator(4, distance=distance).fit(ROWS, sample_weight=np.arange(300) % 150 == 7)
    assert model.inertia_ < 1e-20 and model.representatives_.tolist() == [7, 157, -1, -1]
    assert len(set(model.partial_fit(ROWS).partial_fit(ROWS).labels_)) == 4


def test_sorting_the_clusters_renumbers_predictions():
    found = []
    for estimator in (KMeans, sklearn.cluster.KMeans):
        model = estimator(4, n_init=10, random_state=0).fit(ROWS)
        model.cluster_centers_ = model.cluster_centers_[model.cluster_centers_[:, 0].argsort()]
        found.append(model.predict(ROWS))
    np.testing.assert_array_equal(*found)


def test_a_stream_follows_a_change_of_its_other_arguments_and_goes_on_without_one():
    rows = np.random.default_rng(0).normal(size=(500, 4))
    model = KMeans(5, random_state=0).partial_fit(rows).partial_fit(rows)
    assert model.module_.model.state.steps == 2 and model.module_.model.state.max_relocations
    model.set_params(relocate=False, kernel="torch").partial_fit(rows)
    assert model.module_.model.kernel == "torch" and not model.module_.model.state.max_relocations

"""Attributes, methods, errors and warnings, on both libraries."""

import inspect
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
import torch
from hydra.utils import instantiate
from lightning_utilities import apply_to_collection
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_clusterer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils._param_validation import InvalidParameterError

import kmeans_lit
from kmeans_lit import KMeans, MiniBatchKMeans, Quantizer
from tests.support import blobs, brute_force, inertia

pytestmark = pytest.mark.filterwarnings("error")
ROWS = np.random.default_rng(0).permutation(blobs(240, 3, 3)[0])
FRAME = pd.DataFrame(ROWS, columns=list("abc"), index=range(1000, 1240))
WEIGHTS = np.random.default_rng(0).uniform(0.5, 3, 240)


def test_every_argument_and_method_is_there_with_its_default(name):
    ours, theirs = getattr(kmeans_lit, name), getattr(sklearn.cluster, name)
    mine = inspect.signature(ours).parameters
    for argument in inspect.signature(theirs).parameters.values():
        assert mine[argument.name].kind == argument.kind
        assert mine[argument.name].default == argument.default or argument.name == "algorithm"
    for method in (method for method in dir(theirs) if not method.startswith("_")):
        assert [*inspect.signature(getattr(ours, method)).parameters] == [
            *inspect.signature(getattr(theirs, method)).parameters
        ]


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "uint16", "bool", "object", "str"])
def test_attributes_and_results_have_the_same_types(name, method, dtype):
    def types(library):
        rows = (ROWS > 0 if dtype == "bool" else abs(10 * ROWS)).astype(dtype)
        model = getattr(getattr(library, name)(2, random_state=0), method if name != "KMeans" else "fit")(rows)
        found = {key: value for key, value in vars(model).items() if key.endswith("_") and key != "representatives_"}
        found |= {call: getattr(model, call)(rows) for call in ("predict", "transform", "score")}
        return {key: (type(value), np.shape(value), getattr(value, "dtype", None)) for key, value in found.items()}

    assert types(kmeans_lit) == types(sklearn.cluster)


@pytest.mark.parametrize(("fitted", "given"), [("float32", "float64"), ("float64", "float32")])
def test_distances_between_two_precisions_have_the_higher(either, fitted, given):
    assert either(3).fit(ROWS.astype(fitted)).transform(ROWS.astype(given)).dtype == np.float64


@pytest.mark.parametrize("weights", [None, WEIGHTS, 2.5], ids=["none", "each", "one"])
def test_results_follow_from_the_centers(either, weights):
    model = either(3, random_state=0).fit(ROWS, "ignored", weights)
    labels, squares = brute_force(ROWS, model.cluster_centers_)
    assert (model.labels_ == labels).all() and (model.predict(ROWS) == labels).all()
    assert model.inertia_ == pytest.approx((squares * (1 if weights is None else weights)).sum())
    assert model.score(ROWS, None, weights) == pytest.approx(-model.inertia_)
    np.testing.assert_allclose(model.transform(ROWS), cdist(ROWS, model.cluster_centers_))
    np.testing.assert_array_equal(clone(model).fit_predict(ROWS, None, weights), labels)
    np.testing.assert_allclose(clone(model).fit_transform(ROWS, None, weights), model.transform(ROWS))


def test_weights_pull_the_centers(either):
    model = either(1, random_state=0).fit([[0.0], [10.0]] * 600, sample_weight=[9, 1] * 600)
    assert model.cluster_centers_.item() == pytest.approx(1, abs=0.1)


def test_a_frame_gives_names_and_must_keep_them(either):
    model = either(2).fit(FRAME)
    assert model.feature_names_in_.dtype == object and [*model.feature_names_in_] == [*"abc"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(FRAME[[*"cab"]])
    with pytest.warns(UserWarning, match="valid feature names"):
        model.predict(ROWS)
    assert not hasattr(model.fit(pd.DataFrame(ROWS)), "feature_names_in_") and model.n_features_in_ == 3


def test_output_columns_are_named_after_the_class(either, name):
    model, names = either(2).set_output(transform="pandas"), [f"{name.lower()}{number}" for number in (0, 1)]
    for distances in (model.fit_transform(FRAME), model.transform(FRAME)):
        assert [*distances.columns] == names == [*model.get_feature_names_out()] and distances.index.equals(FRAME.index)


def test_weights_are_routed_through_a_pipeline(either):
    with sklearn.config_context(enable_metadata_routing=True):
        model = either(3, random_state=0).set_fit_request(sample_weight="mass").set_score_request(sample_weight=True)
        pipeline = make_pipeline(FunctionTransformer(), model).fit(ROWS, mass=WEIGHTS)
        expected = WEIGHTS @ brute_force(ROWS, model.cluster_centers_)[1]
        assert -pipeline.score(ROWS, sample_weight=WEIGHTS) == pytest.approx(expected) == model.inertia_


def test_clone_repr_and_positions(either, name):
    model = either(3, n_init=2, random_state=1).fit(ROWS)
    assert repr(model) == repr(clone(model)) == f"{name}(n_clusters=3, n_init=2, random_state=1)"
    assert is_clusterer(model) and not hasattr(clone(model), "cluster_centers_") and name in model._repr_html_()
    with pytest.raises(TypeError):
        either(3, "random")


def test_a_second_fit_forgets_the_first(either):
    again = either(3, random_state=0).fit(ROWS[:, :2] + 100).set_params(n_clusters=4).fit(ROWS)
    np.testing.assert_array_equal(again.cluster_centers_, either(4, random_state=0).fit(ROWS).cluster_centers_)


BAD_ARGUMENTS = {
    "n_clusters": [0, 2.0, "2", None],
    "init": ["kmeans++", 3, None],
    "n_init": [0, "many", 1.5],
    "max_iter": [0, None],
    "tol": [-1, "small"],
    "verbose": [-1],
    "random_state": [-1, "seed", np.random.default_rng(0)],
    "copy_x": ["yes"],
    "algorithm": ["full", "auto"],
    "batch_size": [0],
    "compute_labels": [None],
    "max_no_improvement": [-1],
    "init_size": [0],
    "reassignment_ratio": [-0.1],
}


def test_a_bad_argument_is_named_by_the_fit(either, name):
    for argument in getattr(sklearn.cluster, name)().get_params():
        for value in BAD_ARGUMENTS[argument]:
            model = either(**{argument: value})
            with pytest.raises(InvalidParameterError, match=argument):
                model.fit(ROWS)


@pytest.mark.parametrize(
    ("options", "rows", "weights", "words"),
    [
        ({}, ROWS[:2], None, "n_samples=2 should be >= n_clusters=3"),
        ({"init": ROWS[:3]}, ROWS[:2], None, "n_samples=2"),
        ({"init": ROWS[:2]}, ROWS, None, "shape"),
        ({"init": ROWS[:3, :2]}, ROWS, None, "3"),
        ({"init": ROWS[:3] * np.nan}, ROWS, None, "NaN|finite"),
        ({"init": lambda rows, k, random_state: rows[:2]}, ROWS, None, "shape"),
        ({}, ROWS[:, 0], None, "2D"),
        ({}, ROWS[:0], None, "0 sample"),
        ({}, np.r_[ROWS, [[0, np.nan, 0]]], None, "NaN"),
        ({}, np.r_[ROWS, [[0, np.inf, 0]]], None, "infinity"),
        ({}, [["a"], ["b"], ["c"]], None, "string"),
        ({}, ROWS, WEIGHTS[:5], "5"),
        ({}, ROWS, ROWS**2, "(?i)sample.weight"),
        ({}, ROWS, 0 * WEIGHTS, "weight.*zero"),
    ],
)
def test_bad_input_is_a_value_error_and_fits_nothing(either, options, rows, weights, words):
    with pytest.raises(ValueError, match=words):
        (model := either(3, **options)).fit(rows, sample_weight=weights)
    assert not hasattr(model, "cluster_centers_")


@pytest.mark.parametrize("method", ["predict", "transform", "score"])
def test_using_a_model_needs_a_fit_and_its_columns(either, method):
    with pytest.raises(NotFittedError):
        getattr(either(3), method)(ROWS)
    with pytest.raises(ValueError, match="2 features"):
        getattr(either(3).fit(ROWS), method)(ROWS[:, :2])


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("KMeans", {"init": ROWS[:3], "n_init": 5}, "n_init=5"),
        ("MiniBatchKMeans", {"init": ROWS[:3], "n_init": 5}, "n_init=5"),
        ("KMeans", {"n_clusters": 1, "algorithm": "elkan"}, "elkan"),
        ("MiniBatchKMeans", {"init_size": 2}, "init_size=2"),
    ],
)
def test_an_argument_that_cannot_apply_warns(library, name, options, words):
    with pytest.warns(RuntimeWarning, match=words) as caught:
        getattr(library, name)(**{"n_clusters": 3} | options).fit(ROWS)
    assert len(caught) == 1 and (library is not kmeans_lit or caught[0].filename == __file__)


@pytest.mark.parametrize("options", [{}, {"algorithm": "lloyd"}, {"init": "random"}, {"max_iter": 1}], ids=str)
@pytest.mark.parametrize(("distinct", "dtype"), [(1, "float64"), (3, "float64"), (3, "float32")])
def test_fewer_distinct_rows_than_clusters_warns_and_works(library, options, distinct, dtype):
    rows = ROWS[:distinct].repeat(8 + 4 * np.arange(distinct), 0).astype(dtype)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(\d\).*n_clusters \(5\)") as caught:
        model = library.KMeans(5, random_state=0, **options).fit(rows)
    assert len(caught) == 1 and model.cluster_centers_.shape == (5, 3) and model.cluster_centers_.dtype == dtype
    assert len(set(model.labels_)) == distinct and model.n_iter_ >= 1
    assert inertia(rows, model.cluster_centers_) < 1e-9 > model.inertia_
    np.testing.assert_allclose(model.cluster_centers_[model.predict(rows)], rows, rtol=1e-5)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("kind", [KMeans, MiniBatchKMeans, Quantizer])
def test_hydra_and_lightning_pass_an_estimator_on_whole(kind):
    """Both take a dataclass apart."""
    estimator = kind(3)
    assert instantiate({"_target_": "types.SimpleNamespace"}, given=estimator).given.get_params()["n_clusters"] == 3
    assert apply_to_collection([estimator], torch.Tensor, torch.Tensor.cpu) == [estimator]


def go_on(estimator):
    estimator.partial_fit(np.random.default_rng(9).normal(size=(500, 3)))
    return estimator.cluster_centers_


def test_a_copy_of_a_stream_goes_on_by_itself():
    """Multiprocessing would share its tensors, and inference mode would freeze them."""
    stream = MiniBatchKMeans(8, random_state=0)
    for chunk in np.random.default_rng(0).normal(size=(4, 500, 3)):
        stream.partial_fit(chunk)
    sent = pickle.loads(ForkingPickler.dumps(stream))
    with torch.inference_mode():
        copied = pickle.loads(pickle.dumps(stream))
    expected = go_on(sent)
    np.testing.assert_array_equal(go_on(stream), expected)
    np.testing.assert_array_equal(go_on(copied), expected)

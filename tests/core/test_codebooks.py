"""Residual and product codebooks, against float64 brute force and scikit-learn."""

import pickle

import numpy as np
import pytest
import sklearn.cluster
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.estimator_checks import check_estimator
from torch.utils.data import DataLoader

from kmeans_lit import KMeansDataModule, KMeansModule, Quantizer
from kmeans_lit.data.loader import Batches
from kmeans_lit.errors import UserError
from tests.support import blobs, greedy_codes, stock_trainer

KINDS = ["levels", "parts"]
ROWS = blobs(3000, 6, 20, spread=2)[0]


def error_of_scikit_learn(rows, kind, streamed):
    """Fit three books one after another, each on all the rows or in a pass of its own."""
    left = rows.copy()
    for part in [left] * 3 if kind == "levels" else np.hsplit(left, 3):
        fitted = sklearn.cluster.MiniBatchKMeans(16, random_state=0)
        for chunk in np.split(part, range(600, len(part), 200)) if streamed else ():
            fitted.partial_fit(chunk)
        fitted = fitted if streamed else sklearn.cluster.KMeans(16, n_init=3, random_state=0).fit(part)
        part -= fitted.cluster_centers_[fitted.predict(part)]
    return np.square(left).sum()


@given(
    st.integers(0, 2**31),
    st.sampled_from(KINDS),
    st.integers(1, 3),
    st.integers(1, 9),
    st.sampled_from([(1, 0), (1, 1e9), (1e-12, 0), (1e15, 0)]),
)
def test_codes_and_errors_are_those_of_the_codebooks(seed, kind, count, k, units):
    rows = blobs(200, 6, seed=seed)[0] * units[0] + units[1]
    quantizer = Quantizer(k, random_state=seed, **{kind: count})
    codes = quantizer.fit_transform(rows)
    expected, errors = greedy_codes(rows, quantizer.codebooks_, kind)
    assert codes.dtype == np.uint8 and quantizer.codebooks_.shape == (count, k, 6 // count if kind == "parts" else 6)
    np.testing.assert_array_equal(codes, expected)
    np.testing.assert_allclose(quantizer.errors_, errors, rtol=1e-4)
    assert quantizer.inertia_ == pytest.approx(np.square(rows - quantizer.inverse_transform(codes)).sum(), rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("way", "share"), [("dataset", 1.02), ("one pass", 1.1), ("sorted stream", 1)])
def test_the_error_is_about_that_of_separate_fits(kind, way, share):
    rows = np.random.default_rng(0).permutation(ROWS) if way == "one pass" else ROWS
    module, loader = KMeansModule(16, sample_size=600, **{kind: 3}), DataLoader(torch.from_numpy(rows), 200)
    streamed = way != "dataset"
    stock_trainer(max_epochs=1 if streamed else 100).fit(module, loader if streamed else KMeansDataModule(rows))
    error = np.square(rows - module.export().decode(module(rows)).numpy()).sum()
    assert module.fitter.stopped != streamed and error < share * error_of_scikit_learn(rows, kind, streamed)
    assert stock_trainer().test(module, loader, verbose=False)[0]["test_inertia"] == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_all_books_share_one_read_of_each_batch(kind, monkeypatch):
    reads, read = [], Batches.__getitem__
    monkeypatch.setattr("kmeans_lit.data.loader.KEPT_BYTES", 0)
    monkeypatch.setattr(Batches, "__getitem__", lambda self, place: reads.append(place) or read(self, place))
    trainer = stock_trainer(max_epochs=2)
    trainer.fit(KMeansModule(8, sample_size=100, tol=0, **{kind: 3}), KMeansDataModule(ROWS, batch_size=500))
    assert len(reads) == trainer.global_step > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_book_may_have_more_entries_than_it_needs(kind):
    rows = np.column_stack([np.tile(np.arange(4.0), 10), np.ones(40)])
    quantizer = Quantizer(8, random_state=0, **{kind: 2}).fit(rows)
    np.testing.assert_array_equal(quantizer.inverse_transform(quantizer.transform(rows)), rows)
    np.testing.assert_array_equal(quantizer.export()(torch.from_numpy(rows)), quantizer.transform(rows))


@pytest.mark.parametrize("kind", KINDS)
def test_given_codebooks_keep_their_codes(kind):
    first = Quantizer(8, random_state=0, **{kind: 2}).fit(ROWS)
    second = Quantizer(8, init=first.codebooks_, random_state=1, **{kind: 2}).fit(ROWS[::2])
    second = pickle.loads(pickle.dumps(second))
    assert (first.transform(ROWS) == second.transform(ROWS)).mean() > 0.85
    np.testing.assert_array_equal(second.module_(ROWS), second.transform(ROWS))


@pytest.mark.parametrize("kind", KINDS)
def test_cosine_quantizes_the_directions(kind):
    rows = ROWS[::3] * 10.0 ** np.random.default_rng(0).integers(-20, 20, (1000, 1))
    rows[5] = 0
    directions = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-100)
    quantizer = Quantizer(8, distance="cosine", random_state=0, **{kind: 2}).fit(rows)
    codes, errors = greedy_codes(directions, quantizer.codebooks_, kind)
    np.testing.assert_array_equal(quantizer.transform(3 * rows), codes)
    np.testing.assert_allclose(quantizer.errors_, errors, rtol=1e-4)
    plain = Quantizer(8, random_state=0, **{kind: 2}).fit(directions)
    assert quantizer.inertia_ == pytest.approx(plain.inertia_, rel=0.02)
    again = Quantizer(8, distance="cosine", init=quantizer.codebooks_, **{kind: 2}).fit_transform(rows)
    assert (again == codes).mean() > 0.95


def test_codes_take_the_smallest_type():
    assert [Quantizer(k, max_iter=1).fit_transform(ROWS[:600]).dtype for k in (256, 257)] == [np.uint8, np.uint16]


def test_it_is_a_scikit_learn_estimator():
    unequal = dict.fromkeys(["check_sample_weight_equivalence_on_dense_data"], "a seed fixes the fit of given rows")
    check_estimator(Quantizer(2, levels=2), expected_failed_checks=unequal, on_skip=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 2, "parts": 2}, "not both"),
        ({"parts": 4}, "These do: 1, 2, 3, 6"),
        ({"levels": 0}, "whole number"),
        ({"balance": True, "max_size": 1000}, "not both"),
        ({"parts": 2, "max_size": 1000}, "single clustering"),
        ({"levels": 2, "init": np.zeros((4, 6))}, "2 codebooks of k=4"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        stock_trainer().fit(KMeansModule(4, **options), KMeansDataModule(ROWS))

"""What each argument brings about, on both libraries."""

import numpy as np
import pytest
import sklearn.cluster
from sklearn.datasets import load_digits, load_wine

import kmeans_lit
from kmeans_lit.estimator.fitting import Problem
from tests.support import blobs, brute_force, inertia

ROWS = np.random.default_rng(0).permutation(blobs(400, 2, 12, spread=0.6)[0])  # which has many local optima


def some_rows(X, n_clusters, random_state):
    return X[random_state.permutation(len(X))[:n_clusters]]


def both(name, rows, seeds, *arguments, **options):
    return (
        np.array([getattr(library, name)(*arguments, random_state=s, **options).fit(rows).inertia_ for s in seeds])
        for library in (kmeans_lit, sklearn.cluster)
    )


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize(("rows", "k"), [(ROWS, 12), (load_wine().data, 8), (load_digits().data[:500], 10)])
def test_one_fit_is_worth_ten_restarts(rows, k, init):
    ours, theirs = both("KMeans", rows, range(3), k, init=init, n_init=10)
    assert (ours <= 1.0005 * theirs).all()


@pytest.mark.parametrize("options", [{"algorithm": "lloyd", "n_init": 10}, {"algorithm": "elkan", "init": "random"}])
def test_the_textbook_algorithm_really_restarts(options):
    ours, theirs = both("KMeans", ROWS, range(10), 12, **options)
    once, _ = both("KMeans", ROWS, range(10), 12, **options | {"n_init": 1})
    assert (ours <= once).all() and ours.max() < 0.9 * once.max() and ours.mean() < 1.1 * theirs.mean()


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({"n_init": 10}, 1),
        ({"n_init": 25}, 3),
        ({"init": "random"}, 1),
        ({"n_init": 3, "relocate": False}, 3),
        ({"algorithm": "lloyd"}, 1),
        ({"algorithm": "lloyd", "init": "random"}, 10),
        ({"init": lambda X, k, random_state: X[:k]}, 1),
    ],
)
def test_the_fits_that_n_init_costs_us(options, fits, monkeypatch):
    made, fit = [], Problem.fit
    monkeypatch.setattr(Problem, "fit", lambda *given: made.append(fit(*given)) or made[-1])
    assert kmeans_lit.KMeans(2, **options).fit(ROWS).inertia_ == min(fit.found.inertia for fit in made)
    assert len(made) == fits


@pytest.mark.parametrize("algorithm", ["lloyd", "elkan"])
@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 0.05}, {"max_iter": 2}], ids=str)
def test_from_the_same_centers_the_textbook_algorithm_gives_the_same_result(algorithm, options):
    ours, theirs = (
        library.KMeans(7, init=ROWS[:7].tolist(), algorithm=algorithm, **options).fit(ROWS)
        for library in (kmeans_lit, sklearn.cluster)
    )
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-5)
    assert (ours.labels_ == theirs.labels_).all() and ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
def test_a_callable_gets_the_same_draws_and_its_best_start_wins(algorithm):
    for seed in range(3):
        ours = kmeans_lit.KMeans(9, init=some_rows, n_init=4, algorithm=algorithm, random_state=seed).fit(ROWS)
        theirs = sklearn.cluster.KMeans(9, init=some_rows, n_init=4, random_state=seed).fit(ROWS)
        assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-3)


@pytest.mark.parametrize("n_init", ["auto", 2])
def test_a_callable_is_called_once_per_start(either, name, n_init):
    calls = []

    def init(X, n_clusters, random_state):
        calls.append((X.shape, X.dtype, n_clusters, type(random_state)))
        return some_rows(X, n_clusters, random_state)

    either(3, init=init, n_init=n_init).fit((100 * ROWS).astype(int))
    count = n_init if n_init != "auto" else 10 if name == "KMeans" else 3
    assert calls == count * [(ROWS.shape, np.float64, 3, np.random.RandomState)]


@pytest.mark.parametrize(
    ("options", "size"), [({"init_size": 50}, 50), ({"batch_size": 20}, 60), ({"batch_size": 1}, 15)]
)
def test_a_callable_gets_init_size_rows(library, options, size):
    sizes = []
    library.MiniBatchKMeans(5, init=lambda X, k, random_state: sizes.append(len(X)) or X[:k], **options).fit(ROWS)
    assert set(sizes) == {size}


def test_mini_batches_go_on_from_the_best_start(library):
    rows, starts = np.array([[0.0], [1], [10], [20]] * 50), iter([[[0], [1], [15]], [[20], [10], [1]], [[0], [1], [2]]])
    model = library.MiniBatchKMeans(3, init=lambda X, k, random_state: next(starts), random_state=0).fit(rows)
    np.testing.assert_allclose(model.cluster_centers_, [[20], [10], [0.5]], atol=0.1)


def test_given_centers_keep_their_numbers_and_are_not_changed(either):
    rows, truth = blobs(300, 3, 4, spread=0.3)
    given = rows[::75][::-1].copy()
    assert (either(4, init=given).fit_predict(rows) == 3 - truth).all() and (given == rows[::75][::-1]).all()


def test_random_state(either):
    def centers(state):
        return either(20, max_iter=1, random_state=state).fit(ROWS[:60]).cluster_centers_.tobytes()

    shared = np.random.RandomState(0)
    assert centers(1) == centers(1) != centers(2)
    assert centers(np.random.RandomState(0)) == centers(shared) != centers(shared)
    assert len({np.random.seed(0) or centers(None) for _ in range(2)}) == 1


@pytest.mark.parametrize("verbose", [0, 1, True])
def test_verbose_prints(either, verbose, capsys):
    either(2, verbose=verbose).fit(ROWS)
    assert ("inertia" in capsys.readouterr().out) == bool(verbose)


@pytest.mark.parametrize("copy_x", [True, False])
def test_the_rows_are_as_they_were(library, copy_x):
    library.KMeans(3, copy_x=copy_x).fit(rows := ROWS.copy())
    np.testing.assert_allclose(rows, ROWS, rtol=0, atol=0 if copy_x else 1e-12)


def test_max_iter_limits_the_passes(either):
    assert either(12, init=ROWS[:12], max_iter=2).fit(ROWS).n_iter_ == 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 10},
        {"tol": 0.5},
        {"max_no_improvement": 0},
        {"max_no_improvement": None, "max_iter": 3},
        {"init_size": 13, "n_init": 3},
        {"reassignment_ratio": 0},
        {"reassignment_ratio": 0.9},
    ],
    ids=str,
)
def test_what_tunes_their_steps_changes_nothing_here(options):
    ours, theirs = both("MiniBatchKMeans", ROWS, [0], 12, **options)
    assert ours == kmeans_lit.KMeans(12, random_state=0).fit(ROWS).inertia_ <= theirs


def test_steps_count_batches_and_go_on_after_a_fit(library):
    model = library.MiniBatchKMeans(3, batch_size=100, random_state=0).fit(blobs(90_000, 2, 3)[0])
    steps, passes = model.n_steps_, model.n_iter_
    assert steps > passes >= 1 and (model.partial_fit(ROWS).n_steps_, model.n_iter_) == (steps + 1, passes)
    assert library.MiniBatchKMeans(3).partial_fit(ROWS).partial_fit(ROWS[:1]).n_steps_ == 2


def test_without_compute_labels(library):
    model = library.MiniBatchKMeans(3, compute_labels=False, random_state=0).fit(ROWS)
    assert not hasattr(model, "labels_") and model.inertia_ == pytest.approx(-model.score(ROWS), rel=0.2)
    model = library.MiniBatchKMeans(3, compute_labels=False).partial_fit(ROWS)
    assert not hasattr(model, "labels_") and not hasattr(model, "inertia_") and len(set(model.predict(ROWS))) == 3


def test_partial_fit_describes_the_latest_rows(library):
    model, weights = library.MiniBatchKMeans(4, random_state=0).partial_fit(ROWS.astype("f4")), np.arange(7.0)
    model.partial_fit(latest := ROWS[:7].astype("f4"), None, weights)
    labels, squares = brute_force(latest, model.cluster_centers_)
    assert (model.labels_ == labels).all() and model.inertia_ == pytest.approx(weights @ squares, rel=1e-5)
    with pytest.raises(ValueError, match="1 features"):
        model.partial_fit(latest[:, :1])
    with pytest.raises(ValueError, match="n_samples=3"):
        library.MiniBatchKMeans(4).partial_fit(ROWS[:3])


@pytest.mark.parametrize("init", ["random", some_rows, ROWS[:4]], ids=["random", "callable", "array"])
def test_a_stream_takes_any_init(library, init):
    model = library.MiniBatchKMeans(4, init=init, random_state=0)
    for batch in np.split(ROWS, 4):
        model.partial_fit(batch)
    assert inertia(ROWS, model.cluster_centers_) < 0.4 * inertia(ROWS, [ROWS.mean(0)])


def test_without_reassignment_a_stream_leaves_idle_centers_alone(library):
    model = library.MiniBatchKMeans(3, reassignment_ratio=0, random_state=0).partial_fit([[0.0], [1], [2]])
    for _ in range(3):
        model.partial_fit([[100.0], [200], [300]] * 20)
    assert sorted(model.cluster_centers_.flat)[:2] == [0, 1]

import pytest

from kmeans_lit.report.ranking import JobResult, Ranking


def test_best_k_has_the_best_median_and_its_best_seed_is_the_model(make_job):
    scores = {2: [1, 1, 1], 3: [5, 7, 6], 4: [2, 99, 2]}
    jobs = [make_job(k, seed, calinski_harabasz=value) for k in scores for seed, value in enumerate(scores[k])]
    best = Ranking(jobs, "calinski_harabasz").best
    assert best.k == 3
    assert best.spread("calinski_harabasz") == {"min": 5, "median": 6, "max": 7}
    assert best.best_job("calinski_harabasz").seed == 1


def test_another_score_can_decide_and_disagreement_is_noted(make_job):
    scores = {2: (1, 0.9, 0.1), 3: (9, 0.5, 0.8), 4: (5, 0.2, 0.3), 5: (1, 0.9, 0.1)}
    jobs = [make_job(k, calinski_harabasz=a, davies_bouldin=b, silhouette=c) for k, (a, b, c) in scores.items()]
    assert Ranking(jobs, "davies_bouldin").best.k == 4
    assert Ranking(jobs, "calinski_harabasz").notes == ["The scores disagree: Davies-Bouldin prefers K=4."]


@pytest.mark.parametrize(("best", "note"), [(3, "lower edge"), (5, "upper edge")])
def test_a_best_k_at_the_edge_is_noted(make_job, best, note):
    jobs = [make_job(k, calinski_harabasz=float(k == best)) for k in (3, 4, 5)]
    assert note in Ranking(jobs, "calinski_harabasz").notes[0]


def test_failed_and_unscored_jobs_are_not_ranked(make_job):
    jobs = [make_job(1, calinski_harabasz=None), make_job(2), JobResult("k-9", 9, 0, {}, {}, "too few rows")]
    assert Ranking(jobs, "calinski_harabasz").best.k == 2
    unlabelled = Ranking(jobs, "accuracy")
    assert unlabelled.best is None
    assert "No job has a value for Accuracy" in unlabelled.notes[0]


def test_jobs_on_another_basis_are_ranked_apart(make_job):
    jobs = [
        make_job(k, options={"data.scale": scale}, basis={"scale": scale}, calinski_harabasz=float(k == best))
        for scale, best in {"none": 2, "standard": 3}.items()
        for k in (2, 3)
    ]
    ranking = Ranking(jobs, "calinski_harabasz")
    assert ranking.best is None
    assert [winner.label for winner in ranking.winners] == ["K=2 data.scale=none", "K=3 data.scale=standard"]
    assert "differ in scale" in ranking.notes[0]


def test_variants_on_one_basis_compete(make_job):
    jobs = [make_job(2, options={"model.init": init}, calinski_harabasz=len(init)) for init in ("random", "k-means++")]
    assert Ranking(jobs, "calinski_harabasz").verdict == "Best K by Calinski-Harabasz: 2 with model.init=k-means++"


@pytest.mark.parametrize(
    ("score", "values", "ties"),
    [
        ("calinski_harabasz", [97, 98.5, 100, 99.5], [5, 3]),
        ("davies_bouldin", [0.505, 0.9, 0.5, 0.52], [2]),
        ("silhouette", [0.1, 0.195, 0.2, 0.18], [3]),
        ("silhouette", [0.1, 0.15, 0.2, None], []),
    ],
)
def test_near_ties_come_closest_first(make_job, score, values, ties):
    ranking = Ranking([make_job(k, **{score: value}) for k, value in enumerate(values, 2)], score)
    assert (ranking.best.k, [tie.k for tie in ranking.ties]) == (4, ties)
    assert any("nearly tie" in note for note in ranking.notes) == bool(ties)


def test_an_outlier_cluster_of_the_best_k_is_noted(make_job):
    notes = Ranking([make_job(3, sizes=[120, 1, 79])], "calinski_harabasz").notes
    assert notes[-1] == "Cluster 1 at K=3 has only 1 row: it is an outlier rather than a segment."

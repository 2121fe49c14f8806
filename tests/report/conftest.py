from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kmeans_lit.report.notes import small_clusters
from kmeans_lit.report.page import render_page
from kmeans_lit.report.profiles import RunView
from kmeans_lit.report.ranking import JobResult, Ranking
from kmeans_lit.report.snapshot import Snapshot


@pytest.fixture
def make_run():
    """Return a function that makes the view and the summary of a run, with no training."""

    def make(k=3, width=2, rows=200, columns=None, standardized=False, cosine=False, **scores):
        rng = np.random.default_rng(0)
        centers = rng.normal(scale=4, size=(k, width))
        labels = np.arange(rows) % k
        sample = centers[labels] + rng.normal(size=(rows, width))
        sizes = np.bincount(labels, minlength=k)
        representatives = np.full((k, width), np.nan)
        representatives[:rows] = sample[:k]
        view = RunView(
            columns=columns,
            sample=sample[:10_000],
            sample_labels=labels[:10_000],
            centers=centers,
            representatives=representatives,
            mean=sample.mean(axis=0),
            deviation=sample.std(axis=0),
            standardized=standardized,
            cosine=cosine,
            means=centers,
            weights=sizes,
        )
        summary = {
            "k": k,
            "seed": 0,
            "rows": rows,
            "rows_dropped": 0,
            "rows_held_out": 0,
            "columns": columns,
            "width": width,
            "left_out": {},
            "notes": [],
            "inertia": 100.0 / k,
            "sizes": sizes.tolist(),
            "representatives": [cluster if size else None for cluster, size in enumerate(sizes)],
            "calinski_harabasz": 10.0,
            "davies_bouldin": 0.5,
            "silhouette": 0.6,
            "silhouette_rows": rows,
            "epochs": 3,
            "stopped": "converged",
            "seconds": 0.25,
            "basis": {"data": "blobs", "scale": "none"},
        }
        summary |= scores
        return view, {"outliers": small_clusters(summary["sizes"])} | summary

    return make


@pytest.fixture
def make_job(make_run):
    """Return a function that makes a finished job of a sweep, with the given scores."""

    def make(k, seed=0, options=None, **scores):
        name = "_".join(map(str, [f"k-{k}", seed, *(options or {}).values()]))
        return JobResult(name, k, seed, options or {}, make_run(k=k, **scores)[1])

    return make


@pytest.fixture
def no_pictures(monkeypatch):
    """They are most of a small job's time."""
    for module in ("page", "figures"):
        monkeypatch.setattr(f"kmeans_lit.report.{module}.png", lambda figure: b"")


@pytest.fixture
def small_jobs(tmp_path, monkeypatch, no_pictures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kmeans_lit.data.batch_plan.BATCH_BYTES", 8000)


@pytest.fixture
def page_of():
    """Return a function that makes the page of a sweep whose one job is in the folder `out`."""

    def page(summary):
        ranking = Ranking([JobResult("out", summary["k"], 0, {}, summary)], "calinski_harabasz")
        return render_page(ranking, lambda job: Snapshot.load(Path(job.name)))

    return page


@pytest.fixture
def marketing():
    return marketing_table()


def marketing_table(rows=2240):
    """25 columns of a shop's customers in four segments, the telling ones last. 21 have complained."""
    rng = np.random.default_rng(0)
    segment = rng.choice(4, rows, p=[0.4, 0.27, 0.21, 0.12])

    def score(*means):
        return np.take(means, segment) + rng.normal(size=rows)

    table = {
        "ID": rng.permutation(20_000)[:rows],
        "Year_Birth": rng.integers(1945, 1997, rows),
        "Education": rng.choice(["Graduation", "PhD", "Master", "Basic"], rows, p=[0.5, 0.22, 0.2, 0.08]),
        "Marital_Status": rng.choice(["Married", "Together", "Single", "Divorced"], rows),
        "Dt_Customer": np.datetime64("2022-08-01") + rng.integers(0, 700, rows),
        "Recency": rng.integers(0, 100, rows),
        "Complain": (rng.permutation(rows) < 21).astype(int),
        **{f"AcceptedCmp{n}": (score(-1, -0.5, 0.3, 0) > 1.7).astype(int) for n in range(1, 6)},
        "Kidhome": np.clip(score(2, -1, -2, 1) / 2, 0, 2).round(),
        "Teenhome": np.clip(score(-1, 2, -1, 2) / 2, 0, 2).round(),
        "Income": np.where(rng.permutation(rows) < 24, np.nan, (52_000 + 7_000 * score(-3, 1, 4, 0)).round()),
        **{
            f"Num{way}": (8 + score(*rng.permutation([-3, -1, 1, 3]))).round()
            for way in ("Deals", "Web", "Store", "Visits")
        },
        **{
            f"Mnt{goods}": np.exp(3.5 + 0.45 * score(*rng.permutation([-4, -1, 1, 4]))).round()
            for goods in ("Fruits", "Fish", "Sweets", "Gold", "Meat", "Wines")
        },
    }
    return pd.DataFrame(table)

"""A table of categories, dates and skewed amounts through whole jobs, against pandas."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kmeans_lit.config import DataConfig, PredictConfig, TrainConfig
from kmeans_lit.report.figures import png
from kmeans_lit.report.notes import change_table
from kmeans_lit.report.terminal import run_text
from kmeans_lit.runs import jobs
from tests.processes import TRAIN, finish
from tests.support import blobs, train

pytestmark = pytest.mark.usefixtures("small_jobs")

PLANS = ["Pro", "Basic", "Team"]


def customers(rows=600, seed=0, plans=PLANS):
    rng = np.random.default_rng(seed)
    segment = np.arange(rows) % 3
    days = np.array([900, 0, 450])[segment] + rng.integers(0, 150, rows)
    table = pd.DataFrame({
        "customer_id": [f"C{row:04}" for row in range(rows)],
        "plan": np.take(plans, np.where(rng.random(rows) < 0.92, segment, rng.integers(0, 3, rows))),
        "sign-up": pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D"),
        "spend": np.exp(np.array([7.5, 2.5, 5])[segment] + 0.5 * rng.normal(size=rows)).round(2),
        "visits": np.array([20, 20, 45])[segment] + rng.integers(-5, 6, rows),
    })  # fmt: skip
    return table, segment


def run(table, out="out", model=None, resume=False, **data):
    table.to_csv(path := Path(f"{out}.csv"), index=False)
    data = {"path": path, "scale": "auto", "missing": "mean"} | data
    return train(Path(out), data, model, k=3, logger="none", resume=resume), np.load(f"{out}/labels.npy")


def test_profiles_and_centers_are_in_the_tables_terms(page_of):
    table, _ = customers()
    table.loc[5::20, "plan"], table.loc[7::20, "spend"] = None, np.nan
    summary, labels = run(table)
    groups, profiles = table.groupby(labels), summary["profiles"]
    assert profiles[labels[0]]["description"] == "high spend, low visits, recent sign-up, mostly Pro"
    for cluster, rows in groups:
        mean, row = profiles[cluster]["mean"], table.iloc[summary["representatives"][cluster]]
        assert mean["plan"] == pytest.approx(rows.plan.fillna("(missing)").value_counts(normalize=True).to_dict())
        assert (mean["spend"], mean["visits"]) == pytest.approx((rows.spend.mean(), rows.visits.mean()))
        assert mean["sign-up"] == str(rows["sign-up"].mean().date())
        assert summary["representative_ids"][cluster] == row.customer_id
        values = {**row.drop("customer_id"), "sign-up": str(row["sign-up"].date())}
        filled = [name for name, value in values.items() if pd.isna(value)]
        assert [name for name in values if profiles[cluster]["representative"][name] != values[name]] == filled
        assert profiles[cluster]["filled"] == filled
    dummies = pd.get_dummies(table.plan.dropna(), dtype=float)
    between = dummies.groupby(labels[dummies.index]).transform("mean").var().sum()
    assert summary["separation"]["plan"] == pytest.approx(between / dummies.var().sum())

    centers = pd.read_csv("out/centers.csv", parse_dates=["sign-up"])
    assert centers.plan[labels[:3]].tolist() == PLANS and centers["plan=Pro"][labels[0]] > 0.85
    assert (centers["sign-up"] - groups["sign-up"].mean()).abs().max() <= pd.Timedelta(days=2)
    np.testing.assert_allclose(centers.spend, groups.spend.median(), rtol=0.25)
    assert {"centers.npy", "model.npz"} == set(summary["omitted"]) and not [*Path("out").glob("centers.npy")]
    assert "typical" in page_of(summary) and profiles[0]["description"] in run_text(Path("out"), summary)


def test_a_gap_does_not_make_a_row_representative():
    table, rng = customers()[0], np.random.default_rng(0)
    for name in ("region", "channel"):  # in which the usual mix is nearer to every center than any real value
        table[name] = rng.choice([*"abcde", None], len(table))
    summary, _ = run(table)
    assert [profile["filled"] for profile in summary["profiles"]] == [[], [], []]


def test_new_categories_are_counted():
    table, _ = customers(150)
    assert run(table, "last")[0]["rows_other"] == {}
    table.loc[:30, "plan"], table.loc[31:40, "plan"] = "Gold", None
    table.to_csv("new.csv", index=False)
    quiet = {"enable_progress_bar": False}
    summary = jobs.predict(PredictConfig("last/model.ckpt", "new", data=DataConfig(path="new.csv"), trainer=quiet))
    assert summary["rows_other"] == {"plan": 31} and "(other): plan in 31 rows." in run_text(Path("new"), summary)


def test_a_sweep_prints_each_note_once_and_records_it_for_each_job(capsys, page_of):
    customers(60, plans=["=1+1", "b", "c"])[0].to_csv("rows.csv", index=False)
    data, quiet, opened = DataConfig(path="rows.csv"), {"enable_progress_bar": False}, {}
    summaries = [
        jobs.train(TrainConfig(k=k, out=out, data=data, trainer=quiet), opened) for k, out in ((2, "a"), (3, "out"))
    ]
    printed, notes = capsys.readouterr().out, summaries[1]["notes"]
    assert notes == summaries[0]["notes"] and [printed.count(note) for note in notes] == [1, 1, 1]
    assert "apostrophe" in notes[-1] and "apostrophe" not in page_of(summaries[1])


def test_a_finished_run_does_not_miss_the_omitted_files(monkeypatch):
    first, _ = run(table := customers(90)[0])
    monkeypatch.delattr("kmeans_lit.runs.finishing.label_and_score")
    assert run(table, resume=True)[0] == first


def test_compressed_amounts_keep_their_centers_in_the_inputs_units():
    table = customers()[0][["spend", "visits"]]
    summary, labels = run(table)
    assert summary["omitted"] == ["model.npz"] and not Path("out/model.npz").exists()
    np.testing.assert_allclose(np.load("out/centers.npy"), table.groupby(labels).median(), rtol=0.2)


def test_users_text_stays_text(page_of, monkeypatch):
    monkeypatch.setattr("kmeans_lit.report.figures.png", png)  # a formula would be an error
    names = ["<b>", "=1+1", "$a$"]
    table, _ = customers(150, plans=names)
    table = table.rename(columns={"plan": "<i>", "spend": r"$\x$", "visits": "=2+2"})
    table["customer_id"] = "<u>" + table.customer_id
    summary, _ = run(table)
    page, text = page_of(summary), run_text(Path("out"), summary)
    assert not re.search("<[biu]>", page) and all(name in page for name in ("&lt;b&gt;", "=1+1", "$a$", "&lt;u&gt;C"))
    assert all(name in text for name in (*names, r"high $\x$", "<u>C"))
    centers = pd.read_csv("out/centers.csv")
    assert sorted(centers["<i>"]) == ["$a$", "'=1+1", "<b>"] and "'=2+2" in centers


def test_next_month_says_what_moved_and_what_grew(page_of):
    _, before = run(customers()[0], "last")
    table, segment = customers(900, seed=1)
    table.loc[segment == 2, "visits"] += 8
    table = table[(segment != 1) | (table.index < 450)]
    summary, labels = run(table, model={"init": "last/model.ckpt"})
    changes, (_, shrunk, moved) = summary["changes"], before[:3]
    assert changes["sizes_before"] == np.bincount(before).tolist()
    assert changes["radii"][moved] > 3 * max(np.delete(changes["radii"], moved))
    radius = np.load("out/distances.npy")[labels == moved].mean()
    assert changes["radii"][moved] == pytest.approx(changes["distances"][moved] / radius, rel=0.01)
    means = table.groupby(labels).visits.transform("mean")
    assert summary["separation"]["visits"] == pytest.approx(means.var() / table.visits.var())
    text = run_text(Path("out"), summary)
    assert re.search(rf"\n +{shrunk} +200 +150 +-25% +33.3% +20.0% +0\.\d\d  (barely|a little)", text)
    assert all(re.search(r"most in visits, from 4[45]\.\d to 5[23]\.\d", said) for said in (text, page_of(summary)))


def test_only_a_cluster_that_is_gone_has_lost_all():
    changes = {"radii": [1] * 3, "sizes_before": [500, 500, 0], "shifts": [None] * 3}
    table = change_table({"changes": changes, "sizes": [1, 0, 9], "rows": 10}, 3)
    assert [row[table.header.index("Change")] for row in table.rows] == ["-99%", "-100%", "-"]


def test_an_array_moves_by_the_distance_between_its_centers():
    rows = blobs(300, 40, 3)[0]
    train(Path("last"), {"path": rows}, k=3)
    summary = train(Path("out"), {"path": rows + 0.1}, {"init": "last/model.ckpt"}, k=3)
    gaps = np.linalg.norm(np.load("out/centers.npy") - np.load("last/centers.npy"), axis=1)
    assert (
        summary["changes"]["distances"] == pytest.approx(gaps, rel=1e-4) and summary["changes"]["shifts"] == [None] * 3
    )


def test_two_processes_profile_all_the_rows(start):
    table, _ = customers()
    table.loc[::7, "visits"] = None
    table.to_csv("rows.csv", index=False)
    options = "data.path=rows.csv", "data.scale=auto", "data.missing=mean", "trainer.devices=2"
    finish(start(TRAIN, "k=3", "out=out", *options))
    summary, groups = json.loads(Path("out/summary.json").read_bytes()), table.groupby(np.load("out/labels.npy"))
    for (cluster, rows), profile in zip(groups, summary["profiles"], strict=True):
        assert profile["mean"]["visits"] == pytest.approx(rows.visits.mean())
        assert profile["mean"]["plan"] == pytest.approx(rows.plan.value_counts(normalize=True).to_dict())
        assert summary["representative_ids"][cluster] == table.customer_id[summary["representatives"][cluster]]

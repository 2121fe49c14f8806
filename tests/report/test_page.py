"""What the report says of a real-looking table, and what it keeps to itself."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.report import figures
from kmeans_lit.report.page import render_page
from kmeans_lit.report.ranking import JobResult, Ranking
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.report.terminal import run_text
from kmeans_lit.runs import jobs
from kmeans_lit.wording import shortened
from tests.support import blobs, train

pytestmark = pytest.mark.usefixtures("small_jobs")


def run(table, k=2, **data):
    table.to_csv("rows.csv", index=False)
    return train(Path("out"), {"path": "rows.csv", **data}, k=k)


def test_the_page_says_what_was_clustered_and_leads_with_what_separates(marketing):
    summary = run(marketing, 4, scale="auto", missing="mean")
    ranking = Ranking([JobResult("out", 4, 0, {}, summary, input="<i>shop.csv")], "elbow")
    page = render_page(ranking, lambda job: Snapshot.load(Path("out")))
    top = page[page.index("<h1>") : page.index("<h2>")]
    assert summary["cells_filled"] == {"Income": 24} and "24 cells filled in" in run_text(Path("out"), summary)
    assert "&lt;i&gt;shop.csv" in top and "2,240 rows of 24 columns; 24 cells filled in" in top
    said = re.findall("<dt>(.*?)</dt><dd>(.{8})", top)
    assert {("Income", "24 missi"), ("ID", "left out"), ("Dt_Customer", "date, as")} <= set(said)
    assert all(name in top for name in marketing) and "standardized" in top and "logarithm" in top
    assert ">1% true<" in page and "% false" not in page

    strongest = list(summary["separation"])
    assert re.findall("<strong>(.*?)<", re.search('class="lead">.*?</p>', page, re.S)[0]) == strongest[:3]
    header = re.search('<table class="profile">.*?</thead>', page, re.S)[0]
    assert re.findall(">([^<]+)</th>", header)[1:] == strongest and strongest[0] in marketing.columns[-11:]

    # Only the clusters' dots have a color.
    others = re.findall(r"#([0-9a-f]{6}|[0-9a-f]{3})\b", re.sub('<span class="dot".*?>', "", page))
    assert len(others) > 20 and all(color == color[: len(color) // 3] * 3 for color in others)


@pytest.mark.parametrize("spelling", [(0, 1), (1, 0), (False, True), ("no", "yes"), ("fine", "upset")], ids=str)
def test_a_rare_flag_takes_no_cluster(spelling):
    rows, _ = blobs(2240, 2, 4, seed=1)
    flag = np.random.default_rng(0).permutation(2240) < 21
    summary = run(pd.DataFrame(rows, columns=["x", "y"]).assign(z=np.take(spelling, flag.astype(int))), 4, scale="auto")
    assert min(summary["sizes"]) > 200 and summary["separation"]["z"] < 0.01


def test_a_flag_is_described_as_a_category_and_stays_a_number():
    table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=300), "complain": 1 * (np.arange(300) < 60)})
    summary = run(table, 3, scale="auto")
    assert summary["profiles"][np.load("out/labels.npy")[0]]["description"] == "all complain"
    assert sorted(np.load("out/centers.npy")[:, 1].round(5)) == [0, 0, 1]
    table.assign(complain=2).to_csv("new.csv", index=False)
    assert jobs.predict(PredictConfig("out/model.ckpt", "new", data=DataConfig(path="new.csv")))["rows"] == 300


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("ssn", "1234567{:02}"),
        ("SSN", "123-45-67{:02}"),
        ("id", "123-45-67{:02}"),
        ("login", "ann{}@example.com"),
        ("homeAddress", "Elm-Street-{}x"),
        ("passport_id", "X76543{:02}"),
        ("user_id", "+49-30-55501{:02}"),
        ("身份证编号", "1101011990030{:02}"),
    ],
)
def test_personal_numbers_and_addresses_name_no_row(name, form, page_of):
    values = [form.format(row) for row in range(12)]
    summary = run(pd.DataFrame({name: values, "x": [0, 1, 2, 20, 21, 22] * 2}))
    stored = summary | {"id_column": name, "representative_ids": values[:2]}  # as an earlier release wrote it
    told = [Path("out/summary.json").read_text(), *map(page_of, (summary, stored)), run_text(Path("out"), stored)]
    assert not any(value in text for value in values for text in told) and "Representative row" in told[-1]
    assert pd.read_csv("out/labels.csv", dtype=str)[name].str.lstrip("'").tolist() == values


@pytest.mark.parametrize("scale", ["none", "auto"])
def test_long_names_that_begin_alike_are_told_apart(scale, page_of):
    ends = ["roomy", "cramped", "old"]
    names = [f"Share of households who answered that their dwelling is {end}" for end in ends]
    summary = run(pd.DataFrame(blobs(60, 3, 2)[0] * [1, 1, 0] + [0, 0, 1], columns=names), scale=scale)
    separation = run_text(Path("out"), summary).partition("Separation")[2]
    axes = str(np.load("out/snapshot.npz")["axis_names"])
    assert all(end in said for end in ends[:2] for said in (separation, summary["profiles"][0]["description"], axes))
    assert all(f"<th>{name}</th>" in page_of(summary) for name in names)


@given(st.lists(st.text("ab 名", max_size=12), unique=True))
def test_shortened_names_differ_as_the_names_do(names):
    assert len(set(shortened(names, 5))) == len(names)


@pytest.mark.parametrize(("name", "noted"), [("销售额", True), ("Größe", False)])
def test_a_name_that_no_font_can_draw_gets_a_note_that_names_one(name, noted, monkeypatch, capsys):
    monkeypatch.setattr(figures.font_manager, "findSystemFonts", list)
    monkeypatch.setattr(figures, "_fonts", figures._fonts.__wrapped__)
    run(pd.DataFrame(blobs(60, 2, 2)[0], columns=[name, "y"]))
    notes = json.loads(Path("out/summary.json").read_bytes())["notes"]
    assert ["Noto Sans CJK" in said for said in (str(notes), capsys.readouterr().out)] == [noted, noted]


def test_wide_rows_with_gaps_give_their_centers_and_call_them_so(page_of):
    table = pd.DataFrame(blobs(60, 300, 2)[0]).add_prefix("gene")
    table.iloc[::3, 5] = np.nan
    summary = run(table, missing="mean")
    assert summary["cells_filled"] == {"gene5": 20} and "mean" not in summary["profiles"][0]
    assert "Each cluster's center" in page_of(summary)

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from kmeans_lit.checkpoint.format_1 import load_snapshot, upgrade_summary
from kmeans_lit.report.ranking import JobResult, Ranking
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.report.terminal import run_text, sweep_text
from kmeans_lit.runs.sweep import write_sweep

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def finished(make_run, tmp_path):
    """Return a function that makes a job together with its folder."""

    def make(k, options=None, **shape):
        view, summary = make_run(k=k, **shape)
        folder = tmp_path / f"job-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        (snapshot := Snapshot.of(view, summary["sizes"])).save(folder)
        return JobResult(folder.name, k, 0, options or {}, summary | snapshot.profiles.entries(summary))

    return make


def test_users_text_stays_text_and_the_page_stands_alone(finished, tmp_path):
    names = ["<b>x</b>", "身高", r"$\a$"]
    options = {"data.label": r"=1+1 <b> $\a$"}
    job = finished(3, options, width=3, columns=names, cluster_names=names, left_out={"<b>": "text"}, notes=["<b>"])
    write_sweep(
        tmp_path, Ranking([job, JobResult("k-9", 9, 0, options, {}, "@<b>x</b>")], "calinski_harabasz"), tmp_path
    )

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<th>&lt;b&gt;x&lt;/b&gt;</th><th>身高</th>" in page
    assert re.findall("<b>(.*?)<", page) == ["k-9 failed:"]
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}
    with (tmp_path / "sweep.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    assert good["data.label"] == "'" + options["data.label"]
    assert (good["calinski_harabasz"], bad["calinski_harabasz"], bad["error"]) == ("10.0", "", "'@<b>x</b>")


def test_a_semicolon_or_a_stray_byte_in_an_error_stays_in_its_cell(finished, tmp_path):
    jobs = [finished(3), JobResult("k-9", 9, 0, {}, {}, "\udcff.csv;=1+1")]
    write_sweep(tmp_path, Ranking(jobs, "calinski_harabasz"), tmp_path)
    assert (tmp_path / "sweep.csv").read_text(encoding="utf-8-sig").endswith(',k-9,"\\udcff.csv;=1+1"\n')


def test_incomparable_jobs_have_no_best_k_but_a_profile_each(finished, tmp_path):
    jobs = [finished(k, {"data": name}, basis={"data": name}) for k, name in [(2, "a"), (3, "b")]]
    write_sweep(tmp_path, Ranking(jobs, "calinski_harabasz"), tmp_path)
    document = json.loads((tmp_path / "sweep.json").read_text())
    assert (document["best_k"], document["checkpoint"]) == (None, None)
    assert [group["best_k"] for group in document["groups"]] == [2, 3]
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("Profiles at") == 2


def test_a_thousand_wide_clusters_each_get_a_profile_in_a_bounded_page(finished, tmp_path):
    write_sweep(tmp_path, Ranking([finished(1000, width=300, rows=2000)], "silhouette"), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count('class="words id"') == page.count("<li>") == 1000
    assert "the 24 columns that differ most" in page
    assert len(page) < 4_000_000


def test_a_job_whose_folder_was_tidied_up_still_counts(make_job, tmp_path):
    write_sweep(tmp_path, Ranking([make_job(2)], "calinski_harabasz"), tmp_path)
    assert json.loads((tmp_path / "sweep.json").read_text())["best_k"] == 2
    assert {path.name for path in tmp_path.iterdir()} == {"sweep.csv", "sweep.json", "sweep.png", "report.html"}


def test_a_near_tie_is_said_and_both_are_profiled_ahead_of_the_other_k(finished, tmp_path, no_pictures):
    scores = {3: 1200.0, 4: 1566.3, 5: 1500.0, 7: 1567.2, 8: 1400.0}
    ranking = Ranking([finished(k, calinski_harabasz=score) for k, score in scores.items()], "calinski_harabasz")
    write_sweep(tmp_path, ranking, tmp_path)
    page, text = (tmp_path / "report.html").read_text(encoding="utf-8"), sweep_text(tmp_path, ranking)
    assert all("K=7 and K=4 nearly tie, at 1,567.2 and 1,566.3." in said for said in (page, text))
    assert re.findall(r"<h2>Profiles at K=(\d)", page) == re.findall(r"At K=(\d)", text) == ["7", "4"]
    assert re.findall(r"<summary>K=(\d)", page) == ["3", "5", "8"] and page.count("<li>") == sum(scores)
    document = json.loads((tmp_path / "sweep.json").read_text())
    assert (document["best_k"], document["ties"]) == (7, [4])


def test_the_page_of_many_jobs_stays_small(finished, tmp_path, no_pictures):
    first = finished(100, width=30, rows=1000)
    jobs = [JobResult(first.name, k, 0, {}, first.summary | {"silhouette": float(k == 9)}) for k in range(2, 102)]
    write_sweep(tmp_path, Ranking(jobs, "silhouette"), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<summary>K=") == 99 and page.count("<img") < 50 and len(page) < 2_000_000


def test_a_job_of_format_1_is_reported_whole(tmp_path, no_pictures):
    """Three clusters of the standardized iris flowers."""
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "k-3")
    summary = upgrade_summary(tmp_path / "k-3", json.loads((tmp_path / "k-3/summary.json").read_bytes()))
    ranking = Ranking([JobResult("k-3", 3, 0, {}, summary)], "calinski_harabasz")
    write_sweep(tmp_path, ranking, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<li>") == 3 and '<td class="down2">5.01</td>' in page  # the sepals of setosa
    for said in (page, sweep_text(tmp_path, ranking), run_text(tmp_path / "k-3", summary)):
        assert "high SepalWidthCm" in said and "low PetalLengthCm" in said
    columns = load_snapshot(tmp_path / "k-3", summary).profiles.columns
    assert np.mean([column.separation for column in columns]) == pytest.approx(1 - summary["inertia"] / 600, abs=1e-3)

from pathlib import Path

import pytest

from kmeans_lit.report.ranking import Ranking
from kmeans_lit.report.terminal import run_text, sweep_text
from kmeans_lit.wording import number


def test_wide_and_combining_characters_keep_the_columns_aligned(make_run):
    _, summary = make_run(rows=30, cluster_names=["山鸢尾", "cafe\u0301", "abcdef"])
    assert run_text(Path("out"), summary).splitlines()[2:6] == [
        "Cluster    Name  Rows  Share  Representative row",
        "      0  山鸢尾    10  33.3%                   0",
        "      1    cafe\u0301    10  33.3%                   1",
        "      2  abcdef    10  33.3%                   2",
    ]


def test_control_characters_are_spelt_out(make_run):
    _, summary = make_run(cluster_names=["\x1b[2J", "a\nb", "\u202e"])
    text = run_text(Path("out"), summary)
    assert all(spelt in text for spelt in (r"\x1b[2J", r"a\nb", r"\u202e"))


def test_a_large_k_lists_only_the_largest_clusters(make_run):
    _, summary = make_run(k=1000, rows=1500)
    text = run_text(Path("out"), summary)
    assert len(text.splitlines()) < 35
    assert "980 more, of at most 2 rows" in text


def test_a_sweep_shows_the_seeds_range_the_sample_size_and_the_checkpoint(make_job):
    jobs = [make_job(k, seed, calinski_harabasz=10.0 * k + seed) for k in (2, 3) for seed in (0, 1)]
    text = sweep_text(Path("out"), Ranking(jobs, "calinski_harabasz"))
    assert "30.0 to 31.0" in text
    assert "Silhouette is measured on 200 rows" in text
    assert f"Checkpoint: {Path('out/k-3_1/model.ckpt')}" in text


@pytest.mark.parametrize(("value", "text"), [(78, "78"), (1_700_000_001, "1,700,000,001"), (None, "-")])
def test_numbers(value, text):
    assert number(value) == text

"""results.describe, on planted topics."""

import csv
import json
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.text import Text

from kmeans_lit.config import DataConfig, PredictConfig, ResultsConfig
from kmeans_lit.errors import UserError
from kmeans_lit.report.terminal import run_text
from kmeans_lit.report.words import Corpus, telling_words
from kmeans_lit.runs import jobs
from kmeans_lit.runs.results import descriptions, external_sort
from tests.processes import TRAIN, finish
from tests.support import train

pytestmark = pytest.mark.usefixtures("small_jobs")

OUT = Path("out")
# The separator, the words that all of a language's texts use, and its topics.
LANGUAGES = {
    "English": (" ", "the of and people today said", ["goal striker league", "fire smoke alarm", "oven flour dough"]),
    "French": (" ", "les des une dans pour avec", ["marée voilier équipage", "vigne cépage cave", "impôt taux dette"]),
    "Hindi": (" ", "का है में और यह लिए", ["क्रिकेट खिलाड़ी विकेट", "किसान खेती बारिश"]),
    "Chinese": ("", "我们 今天 这个 已经 可以 非常", ["足球 世界杯 教练", "人工智能 算法 芯片", "火锅 辣椒 厨师"]),
    "Japanese": ("", "これは です ました そして とても から", ["サッカー 選手 試合", "コンピューター 半導体 開発"]),
    "Thai": ("", "และ ของ ที่ วันนี้ เป็น ไม่", ["ฟุตบอล ประตู แชมป์", "อาหาร มะม่วง ครัว"]),
}


def planted(languages, rows=60):
    """Return texts in random order, their topics, and each topic's words."""
    rng, texts, topics = np.random.default_rng(0), [], []
    for space, common, own in map(LANGUAGES.get, languages):
        for words in map(str.split, own):
            topics.append(set(words))
            texts += [
                space.join(rng.permutation([*rng.choice(words, 2), *rng.choice(common.split(), 9)]))
                for _ in range(rows)
            ]
    order = rng.permutation(len(texts))
    return [texts[row] for row in order], order // rows, topics


def save(texts, truth, width=30, **more):
    rows = 10 * np.eye(width)[truth] + np.random.default_rng(0).normal(size=(len(truth), width)) / 10
    vectors = pa.FixedSizeListArray.from_arrays(rows.astype("f4").ravel(), width)
    pq.write_table(pa.table({"text": texts, "embedding": vectors, **more}), "corpus.parquet", row_group_size=50)


def run(k=3, describe="text", data=None, out=OUT, **options):
    data = {"path": "corpus.parquet"} | (data or {})
    return train(out, data, k=k, logger="none", results=ResultsConfig(describe=describe), **options)


def words_by_topic(summary, truth, count=None):
    return {truth[summary["representatives"][one["cluster"]]]: set(one["words"][:count]) for one in summary["profiles"]}


@pytest.mark.parametrize("languages", [*([name] for name in LANGUAGES), list(LANGUAGES)], ids="+".join)
def test_the_planted_words_come_first(languages):
    texts, truth, topics = planted(languages)
    corpus, members = Corpus(), [[texts[row] for row in np.flatnonzero(truth == at)] for at in range(len(topics))]
    terms = [list(map(corpus.add, own)) for own in members]
    words = telling_words(dict(enumerate(map(corpus.candidates, members, terms))))
    assert [set(own[:3]) for own in words.values()] == topics


def test_the_terminal_the_summary_the_page_and_the_file_describe_each_cluster(page_of, monkeypatch):
    monkeypatch.setattr(external_sort, "RUN_BYTES", 2000)
    monkeypatch.setattr(external_sort, "PIECE_BYTES", 500)
    texts, truth, topics = planted(["English", "Chinese"])
    save(texts, truth)
    summary = run(6)
    assert summary["profiles"] == json.loads((OUT / "summary.json").read_bytes())["profiles"]
    assert words_by_topic(summary, truth, 3) == dict(enumerate(topics))
    terminal, page, table = run_text(OUT, summary), page_of(summary), pd.read_csv(OUT / "descriptions.csv")
    for profile, row, line in zip(summary["profiles"], summary["representatives"], table.itertuples(), strict=True):
        assert (line.rows, line.words, line.text) == (60, ", ".join(profile["words"]), texts[row])
        assert all(
            part in told for part in (line.words, line.text) for told in (terminal, page, profile["description"])
        )


def test_an_embeddings_columns_are_not_shown_beside_words(page_of):
    save(*planted(["English"])[:2], width=4)
    plain, described = run(describe=None), run(resume=True)
    for summary, shown in ((plain, True), (described, False)):
        assert ("column 1" in run_text(OUT, summary)) == ("column 1" in page_of(summary)) == shown
    assert all(f">{row}</td>" in page_of(described) for row in described["representatives"])


def test_it_is_added_to_a_finished_run_and_changes_nothing_else():
    texts, truth, _ = planted(["English"])
    save(texts, truth, width=4, title=[f"about subject{topic}" for topic in truth])
    before, together = run(describe=None), run(out=Path("together"))
    files = {path: path.stat().st_mtime_ns for path in OUT.glob("[!.]*.*") if path.name != "summary.json"}
    assert "words" not in before["profiles"][0] and not (OUT / "descriptions.csv").exists()
    assert run(resume=True)["profiles"] == together["profiles"] and "center" in together["profiles"][0]
    assert run(describe=None, resume=True)["profiles"] == together["profiles"]
    assert words_by_topic(run(describe="title", resume=True), truth) == {at: {f"subject{at}"} for at in range(3)}
    assert files == {path: path.stat().st_mtime_ns for path in files}


def test_two_processes_draw_the_same_texts_and_predict_describes_too(start):
    rng, truth = np.random.default_rng(0), np.arange(4500) % 3
    texts = [" ".join(f"word{at}" for at in rng.integers(40 * topic, 40 * topic + 40, 5)) for topic in truth]
    save(texts, truth, id=[f"doc-{row}" for row in range(len(texts))])
    summary = run()
    finish(start(TRAIN, "k=3", "data.path=corpus.parquet", "results.describe=text", "trainer.devices=2", "out=two"))
    data, results = DataConfig(path="corpus.parquet"), ResultsConfig(describe="text")
    predicted = jobs.predict(PredictConfig("out/model.ckpt", "new", data=data, results=results))
    assert predicted["profiles"] == summary["profiles"] and predicted["id_column"] == "id"
    assert predicted["representative_ids"] == [f"doc-{row}" for row in summary["representatives"]]
    assert len({Path(out, "descriptions.csv").read_bytes() for out in ("out", "two", "new")}) == 1


def test_text_stays_text_and_private(page_of, monkeypatch):
    drawn = []
    monkeypatch.setattr("kmeans_lit.report.figures.png", lambda figure: drawn.extend(figure.findobj(Text)) or b"")
    hostile = ["=cmd|'/C secret'!A0", "<script>alert('secret')</script> $\\x$", "\x1b[2J\u202e\x9b1m secret\r\nline"]
    save(hostile * 5, np.arange(15) % 3)
    Path("corpus.parquet").chmod(0o600)
    summary = run()
    terminal, page = run_text(OUT, summary), page_of(summary)
    assert r"\x1b[2J\u202e\x9b1m secret line" in terminal and "&lt;script&gt;" in page and "<script" not in page
    assert not set("\x1b\u202e\x9b\r") & set(terminal + page)
    with (OUT / "descriptions.csv").open(encoding="utf-8-sig") as file:
        assert f"'{hostile[0]}" in [line["text"] for line in csv.DictReader(file)]
    holders = {path.name: path for path in OUT.rglob("*") if path.is_file() and b"secret" in path.read_bytes()}
    assert {name: stat.S_IMODE(path.stat().st_mode) for name, path in holders.items()} == {
        "summary.json": 0o600,
        "descriptions.csv": 0o600,
    }
    assert drawn and not any("secret" in text.get_text() for text in drawn)  # the picture goes to trackers


def test_missing_huge_and_broken_texts_and_rows_of_no_weight():
    truth = np.arange(60) % 3
    texts = [[None, b" "][row % 2] for row in range(60)]
    texts[1::3] = [b"volcano \xff lava " + "岩".encode() * 500_000] * 20
    texts[2::3] = [b"glacier", b"advert"] * 10
    save(texts, truth, mass=[float(text != b"advert") for text in texts])
    summary = run(data={"weight": "mass"})
    found = words_by_topic(summary, truth)
    assert not found[0] and {"volcano", "lava"} <= found[1] and found[2] == {"glacier"}
    assert (OUT / "summary.json").stat().st_size < 10_000 and "“”" not in run_text(OUT, summary)


def test_the_counts_take_no_more_memory_for_more_words():
    corpus = Corpus()
    tracemalloc.start()
    for text in range(300):
        corpus.add(" ".join(f"word{text}x{word}" for word in range(100)))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert corpus.counts.sum() == 30_000 and held < 100_000


def test_a_large_cluster_is_sampled_from_all_over(monkeypatch):
    monkeypatch.setattr(descriptions, "MOST", 100)
    seen, candidates = [], Corpus.candidates
    monkeypatch.setattr(Corpus, "candidates", lambda self, *parts: seen.append(parts[0]) or candidates(self, *parts))
    save(["early"] * 1000 + ["late"] * 1000 + ["rare"] * 10, truth := np.arange(2010) // 2000)
    assert words_by_topic(run(2), truth)[1] == {"rare"}
    small, large = sorted(seen, key=len)
    assert len(small) == 10 and all(30 < large.count(word) < 70 for word in ("early", "late"))


def test_texts_that_repeat_are_no_category_unless_the_run_began_with_them():
    truth = np.arange(90) % 3
    notes = np.take(["late delivery", "broken screen", "wrong invoice"], truth)
    pd.DataFrame({"x": 10 * truth + np.linspace(0, 1, 90), "plan": ["a", "b"] * 45, "text": notes}).to_csv(
        "t.csv", index=False
    )
    data = {"path": "t.csv", "scale": "auto"}
    summary = run(data=data)
    assert summary["columns"] == ["x", "plan=a", "plan=b", "plan=(other)"] and "text" in summary["left_out"]
    before = run(describe=None, data=data, out=Path("before"))
    added = run(data=data, out=Path("before"), resume=True)
    assert "text=late delivery" in before["columns"] and added["columns"] == before["columns"]
    assert words_by_topic(added, truth)[0] == {"late", "delivery"}


def test_an_array_takes_its_texts_from_data_ids():
    texts, truth, topics = planted(["Chinese"])
    Path("texts.txt").write_text("\n".join(texts), encoding="utf-8")
    data = {"path": 10.0 * np.eye(3)[truth]}
    with pytest.raises(UserError, match=r"data\.ids=lines\.txt results\.describe=id"):
        run(data=data)
    summary = run(describe="id", data=data | {"ids": "texts.txt"})
    assert words_by_topic(summary, truth, 3) == dict(enumerate(topics)) and "Representative row" in run_text(
        OUT, summary
    )


@pytest.mark.parametrize(
    ("column", "model", "message"),
    [
        ("body", {}, "no column 'body'.*text"),
        ("embedding", {}, "'embedding' holds"),
        ("text", {"levels": 2}, "codebooks"),
    ],
)
def test_what_cannot_be_described_is_refused_before_training(column, model, message):
    save(*planted(["English"])[:2])
    with pytest.raises(UserError, match=message):
        run(describe=column, model=model)
    assert not OUT.exists()

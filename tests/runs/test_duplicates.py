"""results.duplicates and results.keep_by, through whole jobs and against brute force."""

import csv
import json
import re
import shlex
import shutil
import signal
import tracemalloc
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.sparse import csr_array, save_npz
from scipy.spatial.distance import cdist

from kmeans_lit.cli import main
from kmeans_lit.config import DataConfig, PredictConfig, ResultsConfig
from kmeans_lit.core.model import Model
from kmeans_lit.errors import UserError
from kmeans_lit.runs import finishing
from kmeans_lit.runs.jobs import predict
from kmeans_lit.runs.results import copy_search, duplicates, external_sort, profiling, record_file, result_table
from tests.processes import TRAIN, finish
from tests.support import ROOT, train

OUT = Path("out")


def planted(rows=400, width=24, least=0.9, seed=0):
    """A third of the rows are copies, at similarities from `least` to 1. The rows' lengths differ."""
    rng = np.random.default_rng(seed)
    first, noise = rng.standard_normal((rows - rows // 3, width)), rng.standard_normal((rows // 3, width))
    copied, angles = first[rng.integers(len(first), size=len(noise))], np.arccos(rng.uniform(least, 1, (len(noise), 1)))
    vectors = np.vstack([first, np.cos(angles) * copied + np.sin(angles) * noise])
    return (rng.permutation(vectors) * rng.uniform(0.1, 10, (rows, 1))).astype("f4")


ROWS = planted()
IDS = np.array([f"doc/{row}" for row in range(len(ROWS))])


@pytest.fixture(autouse=True)
def _small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(profiling, "write_clusters", lambda *_: {})  # most of a small job's time
    monkeypatch.setattr(copy_search, "FEW_ROWS", 40)
    monkeypatch.setattr(record_file, "BLOCK_CELLS", 5000)
    monkeypatch.setattr(duplicates, "BLOCK_ROWS", 90)
    monkeypatch.setattr(result_table, "BLOCK_ROWS", 70)
    monkeypatch.setattr(external_sort, "RUN_BYTES", 3000)
    monkeypatch.setattr(external_sort, "PIECE_BYTES", 1000)


@pytest.fixture
def large_pieces(monkeypatch):
    monkeypatch.setattr(copy_search, "FEW_ROWS", 256)
    monkeypatch.setattr(record_file, "BLOCK_CELLS", 2**17)
    monkeypatch.setattr(duplicates, "BLOCK_ROWS", 2**12)
    monkeypatch.setattr(result_table, "BLOCK_ROWS", 2**12)
    monkeypatch.setattr(external_sort, "RUN_BYTES", 2**19)
    monkeypatch.setattr(external_sort, "PIECE_BYTES", 2**14)


def save(rows=ROWS, **columns):
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    pq.write_table(pa.table({"id": IDS, "embedding": vectors} | columns), "corpus.parquet", row_group_size=70)
    return "corpus.parquet"


def run(path, threshold=0.95, keep_by=None, data=None, model=None, k=4, resume=False, **asked):
    results, model = ResultsConfig(duplicates=threshold, keep_by=keep_by, **asked), {"init": "random"} | (model or {})
    data = {"path": path} | (data or {})
    if OUT.exists() and not resume:
        shutil.rmtree(OUT)
    return train(OUT, data, model, {"max_epochs": 1}, k=k, logger="none", resume=resume, results=results)


def marks(out=OUT):
    return np.load(out / "duplicate_of.npy")


def similarities(rows):
    return np.nan_to_num(1 - cdist(rows, rows, "cosine"), nan=-1)


def assert_sound(rows, threshold, order=None):
    """Each dropped row is near a kept row that comes before it. Return the pairs of kept rows that are near."""
    found, places = marks(), np.argsort(np.arange(len(rows)) if order is None else order)
    near, dropped = similarities(rows) >= threshold - 1e-11, np.flatnonzero(found >= 0)
    assert len(dropped) and (found[found[dropped]] == -1).all() and near[dropped, found[dropped]].all()
    assert (places[found[dropped]] < places[dropped]).all()
    return np.triu(near[np.ix_(found < 0, found < 0)], 1).sum()


def best_first(quality):
    return sorted(range(len(quality)), key=lambda row: (quality[row] is None, -(quality[row] or 0)))


@pytest.mark.parametrize(
    "options",
    [
        {"k": 1},
        {"k": 100, "model": {"distance": "cosine"}},
        {"data": {"scale": "standard", "holdout": 0.3}},
        {"data": {"scale": "auto"}},
        {"model": {"levels": 2}},
    ],
    ids=str,
)
def test_the_marks_are_those_of_brute_force_whatever_the_model(options):
    summary = run(save(), **options)
    assert assert_sound(ROWS, 0.95) == 0 and summary["duplicates"] == (marks() >= 0).sum()
    expected = [None if row < 0 else IDS[row] for row in marks()]
    assert pq.read_table(OUT / "labels.parquet")["duplicate_of"].to_pylist() == expected
    assert f"duplicate_of.npy marks {summary['duplicates']} of 400 rows as near copies." in summary["notes"]


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f2", 1), (">f4", 1e30), ("f8", 1e-100), ("i1", 3), ("i8", 1e6), ("g", 1)], ids=str
)
def test_an_array_of_any_type_gets_a_table_with_row_numbers(dtype, scale):
    run(rows := (ROWS.astype("f8") * scale).astype(dtype), 0.9)
    assert assert_sound(rows.astype("f8"), 0.9) == 0
    assert pq.read_table(OUT / "labels.parquet")["duplicate_of"].fill_null(-1).to_pylist() == marks().tolist()


@pytest.mark.parametrize("threshold", [0.8, 0.9, 0.99])
def test_copies_are_found_across_clusters(threshold, large_pieces, monkeypatch):
    monkeypatch.setattr(copy_search, "MANY_KEPT", 600)
    run(rows := planted(4500, 48, least=threshold), threshold)
    assert assert_sound(rows, threshold) <= 0.005 * (marks() >= 0).sum()


@pytest.mark.parametrize("many_kept", [2**16, 20])
def test_a_chain_of_small_steps_keeps_a_row_every_so_often(many_kept, monkeypatch):
    monkeypatch.setattr(copy_search, "MANY_KEPT", many_kept)
    angles = np.arange(1000) * 0.006
    run(rows := np.column_stack([np.cos(angles), np.sin(angles)]), threshold := float(np.cos(9.5 * 0.006)))
    assert assert_sound(rows, threshold) == 0
    assert np.flatnonzero(marks() < 0).tolist() == list(range(0, 1000, 10))


def test_the_threshold_holds_beyond_float32():
    cosines = np.array([1, 0.95 - 1e-9, 0.95 + 1e-9])
    rows = np.column_stack([cosines, np.sqrt(1 - cosines**2) * [0, 1, -1], np.zeros(3)])
    for filling in (0, 100):  # within one block, and across two
        run(np.insert(rows, [1] * filling, [0, 0, 1], axis=0), k=1)
        assert marks()[-2:].tolist() == [-1, 0]


def test_a_threshold_of_one_finds_equal_directions():
    run(np.vstack([ROWS, 3 * ROWS[:50], ROWS[:50] * (1 + 1e-3 * np.eye(50, 24, dtype="f4")[[0] * 50])]), 1.0)
    assert marks()[:450].tolist() == [-1] * 400 + list(range(50)) and (marks()[450:] < 0).sum() > 45


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_rows_without_a_direction_are_never_copies(missing):
    rows = ROWS.copy()
    rows[:100], rows[200:210], rows[200:210, 3] = 0, rows[300], np.nan
    run(save(rows), data={"missing": missing})
    assert assert_sound(rows, 0.95) == 0
    run(np.zeros((100, 3)), k=1)
    assert (marks() == -1).all()


QUALITY = [None if value < 5 else value - 12 for value in np.random.default_rng(1).integers(20, size=400).tolist()]
NOON = datetime(2024, 1, 20, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cell", "gap"),
    [
        (int, None),
        (lambda value: value / 7, np.nan),
        (lambda value: value / 7, -999),
        (lambda value: Decimal(value) / 4, None),
        (str, "unknown"),
        (lambda value: date(2024, 1, 20 + value), None),
        (lambda value: NOON + timedelta(seconds=value), None),
    ],
)
def test_the_best_copy_is_kept_and_ties_go_to_the_first(cell, gap):
    path = save(quality=[gap if value is None else cell(value) for value in QUALITY])
    run(path, keep_by="quality", data={"missing_values": ["Unknown", "-999"]})
    assert assert_sound(ROWS, 0.95, best_first(QUALITY)) == 0


def test_true_is_kept_before_false():
    checked = [None if value is None else value > 0 for value in QUALITY]
    run(save(checked=checked), keep_by="checked")
    assert assert_sound(ROWS, 0.95, best_first(checked)) == 0


def test_a_csv_file_with_decimal_commas_whose_quality_is_a_feature_too():
    lines = [["id", *(f"x{column}" for column in range(24)), "quality"]]
    for name, row, value in zip(IDS, ROWS.tolist(), QUALITY, strict=True):
        lines.append([name, *(str(cell).replace(".", ",") for cell in [*row, 1000.5 + (value or 0)])])
    Path("rows.csv").write_text("\n".join(map(";".join, lines)))
    assert run("rows.csv", keep_by="quality", data={"columns": lines[0][1:]}, members=True)["width"] == 25
    assert assert_sound(ROWS, 0.95, best_first([value or 0 for value in QUALITY])) == 0
    expected = ["" if row < 0 else IDS[row] for row in marks()]
    with (OUT / "labels.csv").open(encoding="utf-8-sig") as file:
        assert [line["duplicate_of"] for line in csv.DictReader(file)] == expected
    members = pq.read_table(OUT / "members").sort_by("row")
    assert members["duplicate_of"].fill_null("").to_pylist() == expected


@pytest.mark.parametrize("quality", [QUALITY, [bool(value) for value in QUALITY]], ids=["numbers with gaps", "flags"])
def test_the_quality_in_a_csv_file_is_no_feature(quality):
    run(save(quality=quality), keep_by="quality")
    expected = marks().tolist(), np.load(OUT / "labels.npy").tolist()
    pd.DataFrame(ROWS).add_prefix("x").assign(id=IDS, quality=quality).to_csv("rows.csv", index=False)
    assert "quality" in run("rows.csv", keep_by="quality")["left_out"]
    assert (marks().tolist(), np.load(OUT / "labels.npy").tolist()) == expected


def test_a_run_that_began_with_categories_is_not_searched_by_their_codes():
    pd.DataFrame(ROWS).add_prefix("x").assign(good=np.arange(400) % 3 == 0).to_csv("rows.csv", index=False)
    run("rows.csv", None)
    with pytest.raises(UserError, match="columns are prepared"):
        run("rows.csv", keep_by="good", resume=True)


def test_numbers_that_rows_share_are_not_mistaken_for_their_ids():
    summary = run(save(id=np.arange(400) // 4))
    assert pq.read_table(OUT / "labels.parquet")["duplicate_of"].fill_null(-1).to_pylist() == marks().tolist()
    assert "holds row numbers" in summary["notes"][-1]


def test_another_result_needs_no_new_search_unless_the_marks_were_changed(monkeypatch):
    whole, table = run(save(), sample=50), (OUT / "labels.parquet").read_bytes()
    run("corpus.parquet")
    with monkeypatch.context() as patch:
        patch.delattr(duplicates, "CopySearch")
        added = run("corpus.parquet", None, sample=50, resume=True)
    assert (OUT / "labels.parquet").read_bytes() == table
    assert (added["notes"], added["duplicates"]) == (whole["notes"], whole["duplicates"])
    np.save(OUT / "duplicate_of.npy", np.full(3, -1))
    assert run("corpus.parquet", None, sample=400, resume=True)["rows_sampled"] == 400 - whole["duplicates"]


def test_a_kept_row_without_an_id_does_not_hide_its_copies():
    run(save())
    summary = run(save(id=pa.array(IDS, mask=np.arange(400) == marks().max())))
    assert pq.read_table(OUT / "labels.parquet")["duplicate_of"].fill_null(-1).to_pylist() == marks().tolist()
    assert "holds row numbers" in summary["notes"][-1]


def test_it_is_added_to_a_finished_run_and_to_new_rows():
    run(path := save(quality=QUALITY), None)
    centers = (OUT / "centers.npy").read_bytes()
    for threshold, keep_by in ((0.95, None), (0.9, None), (0.9, "quality")):
        run(path, threshold, keep_by, resume=True)
        assert assert_sound(ROWS, threshold, keep_by and best_first(QUALITY)) == 0
        summary = json.loads((OUT / "summary.json").read_text())
        assert 400 - pq.read_table(OUT / "labels.parquet")["duplicate_of"].null_count == summary["duplicates"]
        assert summary["duplicates"] == (marks() >= 0).sum() and len(summary["notes"]) == 1
    assert (OUT / "centers.npy").read_bytes() == centers
    asked = ResultsConfig(duplicates=0.9, keep_by="quality")
    predict(PredictConfig(ckpt="out/model.ckpt", out="new", data=DataConfig(path=path), results=asked))
    assert marks(Path("new")).tolist() == marks().tolist()


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("corpus.parquet", {"threshold": 95}, "above 0 and up to 1, not 95"),
        ("corpus.parquet", {"threshold": 0}, "above 0 and up to 1"),
        ("corpus.parquet", {"threshold": None, "keep_by": "quality"}, "needs results.duplicates"),
        ("corpus.parquet", {"keep_by": "qualty"}, "no column 'qualty'. The columns are: id, embedding, quality"),
        ("corpus.parquet", {"keep_by": "id"}, "numbers, or dates .* 'doc/0'"),
        ("corpus.parquet", {"keep_by": "embedding"}, "numbers, or dates"),
        (ROWS, {"keep_by": "quality"}, "This input has none"),
        (ROWS[:, :1], {}, "a single column"),
        ("sparse.npz", {}, "sparse rows"),
        ("people.csv", {"data": {"scale": "auto"}}, "columns are prepared"),
    ],
    ids=range(10),
)
def test_what_makes_no_sense_is_refused_before_the_fit(path, options, message):
    save(quality=QUALITY)
    save_npz("sparse.npz", csr_array(ROWS))
    Path("people.csv").write_text("age,plan\n" + "".join(f"{row * 7 % 50},{'ab'[row % 2]}\n" for row in range(60)))
    with pytest.raises(UserError, match=message):
        run(path, **options)
    assert not list(OUT.rglob("*.ckpt"))


@pytest.fixture
def work(monkeypatch):
    """The pairs of a row and a center that the kernels have scored."""
    pairs, assigner_for = [], Model.assigner_for

    def counting(model, points):
        pairs.append(len(points) * model.k)
        return assigner_for(model, points)

    monkeypatch.setattr(Model, "assigner_for", counting)
    return pairs


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_flood_of_copies_is_compared_with_one_row(noise, work, large_pieces):
    run(1 + noise * np.random.default_rng(0).standard_normal((30_000, 8)), k=1)
    assert marks()[0] == -1 and (marks()[1:] == 0).all() and sum(work) < 10 * 30_000


def test_one_huge_cluster_takes_neither_quadratic_work_nor_more_memory(work, large_pieces, monkeypatch):
    monkeypatch.setattr(copy_search, "MANY_KEPT", 2000)
    monkeypatch.setattr(external_sort, "MOST_RUNS", 4)
    monkeypatch.setattr(duplicates, "in_blocks", partial(duplicates.in_blocks, cells=2**15))
    pairs, peaks, write = [], [], finishing._write

    def measured(*arguments):
        work.clear()
        tracemalloc.start()
        write(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        pairs.append(sum(work))

    monkeypatch.setattr(finishing, "_write", measured)
    for rows in (8000, 12_000, 120_000):  # the first loads the kernels
        run(planted(rows, 16, least=0.999), 0.99, k=1, table="none")
    assert pairs[2] < 10**1.5 * pairs[1] and peaks[2] < 1.5 * peaks[1], (pairs, peaks)


IN_CLUSTERS = "from kmeans_lit.runs.results import copy_search as search; search.MANY_KEPT, search.FEW_ROWS = 50, 40"
KILLS = "import os; search.CopySearch._by_cluster = lambda *_: os.kill(os.getpid(), 9)"


def test_two_processes_and_a_killed_run_give_the_same_marks(start):
    Path("train.py").write_text(f"{IN_CLUSTERS}\n{Path(TRAIN).read_text()}")
    Path("killed.py").write_text(f"{IN_CLUSTERS}\n{KILLS}\n{Path(TRAIN).read_text()}")
    options = [f"data.path={save(quality=QUALITY)}", "results.duplicates=0.9", "results.keep_by=quality"]
    finish(killed := start("killed.py", *options, "out=resumed"), succeeds=False)
    assert killed.returncode == -signal.SIGKILL and not Path("resumed/duplicate_of.npy").exists()
    for more in (["out=out"], ["out=two", "trainer.devices=2"], ["out=resumed", "resume=true"]):
        finish(start("train.py", *options, *more))
    assert assert_sound(ROWS, 0.9, best_first(QUALITY)) <= 1
    assert marks(Path("two")).tolist() == marks().tolist() == marks(Path("resumed")).tolist()
    assert Path("resumed/labels.parquet").read_bytes() == (OUT / "labels.parquet").read_bytes()
    assert [path.name for path in Path("resumed/.kmeans-lit").iterdir()] == ["written"]


def test_the_page_of_the_manual_keeps_the_best_copy_of_each_document():
    rng, page = np.random.default_rng(0), (ROOT / "docs/near-duplicates.md").read_text()
    documents, quality = rng.permutation(np.r_[0:1000, 0:200, 0:50]), rng.random(1250)
    vectors = rng.standard_normal((1000, 32))[documents] + rng.normal(0, 0.01, (1250, 32))
    corpus = pa.table({"id": [f"doc-{row}" for row in range(1250)], "quality": quality, "embedding": list(vectors)})
    Path("corpus").mkdir()
    for shard in range(2):
        pq.write_table(corpus[700 * shard : 700 * (shard + 1)], f"corpus/{shard}.parquet")
    assert main(shlex.split(re.search(r"```bash\nkmeans-lit (.*?)```", page, re.DOTALL)[1].replace("\\\n", ""))) == 0
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    best = sorted(np.where(documents == document, quality, -1).argmax() for document in range(1000))
    assert sorted(pq.read_table("deduplicated")["id"].to_pylist()) == sorted(corpus["id"].take(best).to_pylist())

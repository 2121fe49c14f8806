"""The results.* options and model.npz, through whole jobs."""

import csv
import json
import shutil
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

from kmeans_lit import KMeansModule
from kmeans_lit.config import DataConfig, PredictConfig, ResultsConfig
from kmeans_lit.data import batch_plan
from kmeans_lit.errors import UserError
from kmeans_lit.runs import finishing
from kmeans_lit.runs.jobs import predict
from kmeans_lit.runs.results import external_sort, label_files, profiling, result_table
from tests.processes import TRAIN, finish
from tests.support import ROOT, blobs, train

ROWS = blobs(300, 3, 4, spread=3)[0][np.random.default_rng(0).permutation(300)].astype("f4")
IDS = ["-Xk3", "@user/1", "=abc", *(f"doc{row}" for row in range(3, 300))]
OUT = Path("out")


@pytest.fixture(autouse=True)
def _small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(profiling, "write_clusters", lambda *_: {})  # most of a small job's time
    monkeypatch.setattr(batch_plan, "BATCH_BYTES", 4000)
    monkeypatch.setattr(label_files, "PIECE_CELLS", 100)
    monkeypatch.setattr(external_sort, "RUN_BYTES", 1000)
    monkeypatch.setattr(external_sort, "PIECE_BYTES", 500)
    monkeypatch.setattr(result_table, "BLOCK_ROWS", 70)
    monkeypatch.setattr(result_table, "PART_ROWS", 128)
    save_corpus()


def save_corpus(rows=ROWS, **more):
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), 3)
    table = pa.table({"id": IDS, "text": [f"some words {row % 9}" for row in range(300)], "embedding": vectors} | more)
    pq.write_table(table, "corpus.parquet", row_group_size=70)
    return pq.read_table("corpus.parquet")


def run(data=None, model=None, epochs=3, resume=False, k=4, **asked):
    data, model = {"path": "corpus.parquet"} | (data or {}), {"init": "random"} | (model or {})
    options = {"k": k, "resume": resume, "logger": "none", "results": ResultsConfig(**asked)}
    return train(OUT, data, model, {"max_epochs": epochs}, **options)


def members(folder=OUT):
    return pa.concat_tables(map(pq.read_table, sorted(folder.glob("members/*"))))


def lines(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def files(folder=OUT):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_parquet_gives_parquet_with_exact_ids_and_the_label():
    big = pa.array(2**64 - 1 - np.arange(300, dtype="u8"))
    given = save_corpus(user_id=big, doc_id=np.arange(300) + -(2**63), kind=["=a", "b"] * 150)
    summary, table = run({"label": "kind"}), pq.read_table(OUT / "labels.parquet")
    carried = ["id", "user_id", "doc_id", "kind"]
    assert table.column_names == [*carried, "cluster", "cluster_name", "distance"]
    assert table.select(carried).equals(given.select(carried)) and table["id"].to_pylist() == IDS
    np.testing.assert_array_equal(table["cluster"], labels := np.load(OUT / "labels.npy"), strict=True)
    np.testing.assert_array_equal(table["distance"], np.load(OUT / "distances.npy"), strict=True)
    assert table["cluster_name"].to_pylist() == [summary["cluster_names"][label] for label in labels]
    assert not (OUT / "labels.csv").exists() and not (OUT / "members").exists()


def test_all_columns_keep_their_types_and_names():
    given = save_corpus(
        cluster=pa.array(["u", "v", None] * 100).dictionary_encode(),
        Distance=pa.array([Decimal("-3.50")] * 300),
        row=pa.array([datetime(2020, 1, 1)] * 300, pa.timestamp("ns", "UTC")),
        tags=pa.array([["a", "b"], []] * 150, pa.large_list(pa.string())),
        meta=[{"size": row, "hash": b"\xff"} for row in range(300)],
    )
    run(columns="all", members=True)
    table, ordered = pq.read_table(OUT / "labels.parquet"), members()
    assert table.column_names == [*given.column_names, "kmeans_cluster", "kmeans_distance"]
    assert table.select(given.column_names).equals(given)
    rows = np.lexsort((np.load(OUT / "distances.npy"), np.load(OUT / "labels.npy")))
    assert ordered["kmeans_row"].to_pylist() == rows.tolist()
    assert ordered.drop_columns("kmeans_row").to_pylist() == table.take(rows).to_pylist()


def test_categories_of_polars_are_carried_as_the_label():
    kinds = pa.DictionaryArray.from_arrays(np.arange(300, dtype="u4") % 2, pa.array(["a", "b"], pa.string_view()))
    corpus = pq.read_table("corpus.parquet").append_column("kind", kinds)
    with pa.ipc.new_file("corpus.arrow", corpus.schema) as writer:
        writer.write_table(corpus)
    run({"path": "corpus.arrow", "label": "kind"})
    carried = pq.read_table(OUT / "labels.parquet")["kind"]
    assert pa.types.is_dictionary(carried.type) and carried.to_pylist() == ["a", "b"] * 150


@pytest.mark.parametrize("asked", [{"columns": "all"}, {"columns": ["meta"], "table": "csv", "members": True}])
def test_a_column_that_parquet_cannot_take_is_refused_before_training(asked):
    Path("rows.jsonl").write_text("".join(json.dumps({"meta": {}, "vector": row}) + "\n" for row in ROWS.tolist()))
    with pytest.raises(UserError, match="Parquet cannot take 'meta'"):
        run({"path": "rows.jsonl"}, **asked)
    assert not OUT.exists()


def test_string_views_can_be_sorted():
    view = pa.string_view()
    table = pa.table({"a": pa.array(["x"], view), "b": pa.array([[{"c": "y"}]], pa.list_(pa.struct({"c": view})))})
    assert result_table._sortable(table).take([0]).to_pylist() == table.to_pylist()


def test_a_csv_has_all_columns_and_says_when_it_guards_one(capsys):
    Path("rows.csv").write_text("name,cluster,x,y\n=abc,猫,-3.5,1\nb,u,,2\n-Xk3,v,007,+3\n", encoding="utf-8")
    summary = run({"path": "rows.csv", "missing": "drop"}, k=1)
    head, *rows = lines(OUT / "labels.csv")
    assert head == ["name", "cluster", "x", "y", "kmeans_cluster", "distance"]
    assert [row[:5] for row in rows] == [
        ["'=abc", "猫", "-3.5", "1", "0"],
        ["b", "u", "", "2", "-1"],
        ["'-Xk3", "v", "007", "+3", "0"],
    ]
    assert rows[1][5] == "" and float(rows[0][5]) == pytest.approx(np.hypot(5.25, 1))
    assert "apostrophe before 2 cells" in summary["notes"][-1] and summary["notes"][-1] in capsys.readouterr().out
    summary = run({"path": "rows.csv", "missing": "drop"}, k=1, resume=True, columns=["y", "x"])
    assert lines(OUT / "labels.csv")[1][:2] == ["1", "-3.5"] and "apostrophe" not in str(summary["notes"])


@pytest.mark.parametrize(
    ("ids", "table", "made"),
    [
        (None, "auto", []),
        (None, "csv", ["labels.csv"]),
        ("ids.txt", "auto", ["labels.parquet"]),
        ("ids.txt", "none", []),
    ],
)
def test_the_table_of_an_array(ids, table, made):
    Path("ids.txt").write_text("\n".join(IDS))
    run({"path": ROWS, "ids": ids}, table=table)
    assert [file.name for file in OUT.glob("labels.[!n]*")] == made
    if made == ["labels.csv"]:
        assert [line[0] for line in lines(OUT / "labels.csv")] == ["cluster", *map(str, np.load(OUT / "labels.npy"))]
    elif made:
        assert pq.read_table(OUT / "labels.parquet")["id"].to_pylist() == IDS


def test_members_with_ties_dropped_rows_and_one_cluster_of_most_rows():
    rows = np.where(np.arange(300)[:, None] % 10, ROWS[0], ROWS)
    rows[[5, 150, 299], 1] = np.nan
    save_corpus(rows)
    run({"missing": "drop"}, members=True, nearest=3)
    labels, distances, found = np.load(OUT / "labels.npy"), np.load(OUT / "distances.npy"), members()
    order = np.lexsort((np.nan_to_num(distances), labels))
    assert found["row"].to_pylist() == order.tolist() and found["id"].to_pylist() == [IDS[row] for row in order]
    assert found[:3].to_pylist() == [{"id": IDS[r], "cluster": -1, "distance": None, "row": r} for r in (5, 150, 299)]
    assert sorted(file.name for file in OUT.glob("members/*")) == [f"part-0000{part}.parquet" for part in range(3)]
    nearest, lengths = np.load(OUT / "nearest.npy"), np.load(OUT / "nearest_distances.npy")
    assert (nearest[labels < 0] == -1).all() and np.isnan(lengths[labels < 0]).all()
    np.testing.assert_array_equal(nearest[:, 0], labels)
    np.testing.assert_array_equal(lengths[:, 0], distances)


WIDE = blobs(900, 4, 6, spread=4)[0]
SPACES = {
    "plain": (WIDE, "none", "euclidean"),
    "offset": (WIDE + 1.7e12, "none", "euclidean"),
    "tight and far": (WIDE / 1000 + np.array([[1e6], [-1e6]] * 450), "none", "euclidean"),
    "huge": (WIDE * 1e30, "none", "euclidean"),
    "scaled": (WIDE * [1, 1000, 0, 1e-3] + [1e9, 0, 7, 0], "standard", "euclidean"),
    "cosine": (WIDE, "none", "cosine"),
    "scaled cosine": (WIDE * [1, 1000, 0, 1] + 7, "standard", "cosine"),
}


@pytest.mark.parametrize("space", SPACES)
def test_nearest_and_the_portable_model_agree_with_brute_force(space):
    rows, scale, distance = SPACES[space]
    run({"path": rows, "scale": scale}, {"distance": distance}, k=12, nearest=5)
    model, deviation = np.load(OUT / "model.npz"), rows.std(0)
    # Without model.npz. A center near 1.7e12 is rounded to 1e-4 in centers.npy.
    points, centers = rows, np.load(OUT / "centers.npy")
    if scale == "standard":
        points, centers = ((values - rows.mean(0)) / np.where(deviation, deviation, 1) for values in (rows, centers))
    found, lengths = np.load(OUT / "nearest.npy"), np.load(OUT / "nearest_distances.npy")
    rounding = {"offset": 1e-3, "huge": 0}.get(space, 1e-6)
    np.testing.assert_allclose(lengths, np.sort(cdist(points, centers, distance))[:, :5], rtol=1e-4, atol=rounding)

    points = (rows + np.where(deviation, 0, 1e12) - model["mean"]) / model["scale"]  # a constant column has no effect
    if model["cosine"]:
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    np.testing.assert_array_equal(found, cdist(points, model["centers"]).argsort(1)[:, :5])
    np.testing.assert_array_equal(found[:, 0], np.load(OUT / "labels.npy"))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"table": "xlsx"}, "results.table must be one of"),
        ({"nearest": 0}, "at least 1"),
        ({"nearest": 5}, "more than the k=4"),
        ({"members": "yes"}, "true or false"),
        ({"columns": ["id", "txt"]}, "no column 'txt'. The columns are: id, text"),
        ({"columns": ["id", "id"]}, "only once"),
        ({"columns": {"id": 1}}, "a list of names"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(asked, message):
    with pytest.raises(UserError, match=message):
        run(**asked)
    assert not OUT.exists()


def test_a_users_file_among_the_members_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(KMeansModule, "training_step")
    (OUT / "members").mkdir(parents=True)
    (OUT / "members/part-00002.parquet").write_text("mine")
    with pytest.raises(UserError, match=r"part-00002\.parquet would be replaced"):
        run(members=True)


def test_predict_takes_the_same_options():
    asked = {"members": True, "nearest": 2, "columns": ["text", "id"]}
    run(**asked)
    data = DataConfig(path="corpus.parquet")
    predict(PredictConfig("out/model.ckpt", "new", data=data, results=ResultsConfig(**asked)))
    new = files(Path("new"))
    assert len(new) == 9 and all(files()[name] == new[name] for name in new.keys() - {"summary.json"})
    with pytest.raises(UserError, match="more than the k=4"):
        predict(PredictConfig("out/model.ckpt", "newer", data=data, results=ResultsConfig(nearest=9)))


def test_a_finished_run_gains_results_without_training(monkeypatch):
    first, before = run(nearest=2), files()
    monkeypatch.setattr(KMeansModule, "training_step", lambda *_: pytest.fail("it trained"))
    asked = {"members": True, "nearest": 3, "columns": ["text"]}
    second = run(resume=True, **asked)
    assert second | {"results": 0} == first | {"results": 0}
    assert json.loads((OUT / "summary.json").read_bytes()) == second
    changed = {name for name, content in before.items() if files()[name] != content}
    assert changed == {"nearest.npy", "nearest_distances.npy", "labels.parquet", "summary.json"}
    assert np.load(OUT / "nearest.npy").shape == (300, 3) and members().column_names[0] == "text"

    before = files()
    (OUT / "members/part-00001.parquet").unlink()
    assert run(resume=True, **asked) == second and files() == before
    monkeypatch.delattr(finishing, "label_and_score")
    assert run(resume=True, **asked) == run(resume=True) == second and files() == before


def test_more_training_leaves_no_result_of_the_earlier_centers():
    run(model={"algorithm": "lloyd"}, epochs=1, members=True, nearest=2, table="csv")
    (OUT / "labels.csv").write_text("mine")
    summary = run(model={"algorithm": "lloyd"}, epochs=2, resume=True)
    assert not [*OUT.glob("members/*"), *OUT.glob("nearest*")] and (OUT / "labels.csv").read_text() == "mine"
    assert list(summary["results"]) == ["labels.parquet"] and "Removed members, nearest.npy" in str(summary["notes"])


def test_a_run_of_format_1_gains_results():
    stored = ROOT / "tests/fixtures/v1"
    shutil.copytree(stored / "checkpoints", OUT / "checkpoints")
    data = {"path": stored / "rows.npy", "label": stored / "classes.npy", "scale": "standard", "batch_size": 50}
    summary = train(OUT, data, {"sample_size": 10}, k=3, resume=True)
    # As format 1 left it.
    shutil.rmtree(OUT / ".kmeans-lit")
    (OUT / "model.npz").unlink()
    shutil.copy(stored / "model.ckpt", OUT)
    then = {key: summary[key] for key in summary.keys() - {"results", "outliers"}}
    (OUT / "summary.json").write_text(json.dumps(then))
    for results in (ResultsConfig(members=True, nearest=2), ResultsConfig()):
        assert train(OUT, data, {"sample_size": 10}, k=3, resume=True, results=results)["outliers"] == []
    np.testing.assert_array_equal(np.load(OUT / "nearest.npy")[:, 0], np.load(stored / "labels.npy"))
    assert (OUT / "model.ckpt").read_bytes() == (stored / "model.ckpt").read_bytes() and (OUT / "model.npz").exists()
    assert members()["cluster"].to_pylist() == sorted(np.load(stored / "labels.npy"))


def test_two_processes_write_the_same_files_as_one(start):
    rows = ROWS.copy()
    rows[140:160] = np.nan
    save_corpus(rows)
    small = "from kmeans_lit.runs.results import label_files; label_files.PIECE_CELLS = 100"
    Path("train.py").write_text(f"{small}\n{Path(TRAIN).read_text()}")
    options = ["train.py", "k=4", "data.path=corpus.parquet", "data.missing=drop", "resume=true"]
    finish(start(*options, "out=one", "results.table=none"))
    shutil.copytree("one", "two")
    for out, devices in (("one", 1), ("two", 2)):
        for name in ("labels.npy", "distances.npy", "model.npz"):
            Path(out, name).unlink()
        finish(start(*options, f"out={out}", f"trainer.devices={devices}", "results.members=true", "results.nearest=3"))
    assert files(Path("one")) == files(Path("two")) and len(members(Path("two"))) == 300

"""Files as data pipelines write them."""

import gzip
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kmeans_lit.errors import UserError

X = np.array([[0.5, 0, -2], [0, 0.25, 0], [np.nan] * 3, [1e-5, 4, 5]])
LISTS = [None if np.isnan(row[0]) else row.tolist() for row in X]


def own(source):
    return pa.Table.from_batches(source.own.read(source.own.names))


@pytest.fixture
def load_as(tmp_path, load):
    def write_and_load(name, text, **options):
        (tmp_path / name).write_text(text)
        return load(tmp_path / name, **options)

    return write_and_load


STYLES = {
    "json": lambda row: json.dumps(row.tolist()),
    "pgvector": lambda row: json.dumps(row.tolist(), separators=",:"),
    "numpy": str,
    "repr": lambda row: repr(row.astype("f2").astype("f4") if row[0] == 0.5 else row),
    "scalars": lambda row: str(list(row)),
    "nested": lambda row: f"tensor([{row.tolist()}], device='cuda:0')",
}


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("columns", [["stars", "length", "vector"], ["vector"]], ids=len)
@pytest.mark.parametrize("style", STYLES)
def test_vectors_that_a_csv_holds_as_strings(style, columns, delimiter, load_text, rows):
    vectors = ["NA" if np.isnan(row[0]) else STYLES[style](row) for row in X]
    frame = pd.DataFrame({"stars": [5, 3, 4, 1], "length": [10.5, 20, 3, 7], "vector": vectors})
    source = load_text(frame[columns].to_csv(index=False, sep=delimiter))
    np.testing.assert_array_equal(rows(source.features), X)
    assert source.left_out == dict.fromkeys(columns[:-1], "beside the embedding")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[0.1 0.2 ... 0.9]", "cut short with '...'"),
        ("[0.1, 0.2, 0.", "not a whole vector"),
        ("[0.1, 0.2]", "holds 2 numbers"),
        ("[0.1, 0.2, x]", "'x' is not a number"),
    ],
)
def test_a_bad_printed_vector_is_named(cell, message, load_text):
    with pytest.raises(UserError, match=f"table.csv, line 4, column 'v'.*{message}"):
        load_text(f'a,v\n1,"[1.5, 2, 3]"\n7,"[4.5, 5, 6]"\n3,"{cell}"\n')


@pytest.mark.parametrize("line", ['"{vector}",n{row}\n', "n{row}\t{listed}\n", "{listed}\n"])
def test_long_printed_vectors_without_a_header(line, load_text, rows):
    x = np.random.default_rng(0).normal(size=(5, 768)).round(6)
    text = "".join(line.format(row=row, vector=vector, listed=vector.tolist()) for row, vector in enumerate(x))
    np.testing.assert_allclose(rows(load_text(text).features), x)


def test_a_total_below_vectors_is_asked_about(load_text, rows):
    text = 'word,n,v\ntotal,2,"[1.5, 2]"\nall,3,"[0.5, 7]"\nTotal,5,\n'
    with pytest.raises(UserError, match=r"line 4 .*data.summary_rows"):
        load_text(text)
    assert rows(load_text(text, summary_rows="drop").features).tolist() == [[1.5, 2], [0.5, 7]]


def test_vectors_that_lack_their_quotes_are_refused(load_text):
    with pytest.raises(UserError, match="in quotes"):
        load_text("id,v\na,[0.1, 0.2, 0.3, 0.4]\nb,[0.5, 0.6, 0.7, 0.9]\n")


def test_other_brackets_are_text_and_columns_overrule_vectors(load_text):
    assert load_text('a,tags\n1.5,"[1, 2]"\n7,"[3, 4, 5]"\n3,"[6, 7, 8, 9]"\n').columns == ["a"]
    text = f"a,v\n1.5,{np.arange(2000) / 2}\n".replace("\n ", " ")
    assert load_text(text, columns=["a"]).columns == load_text(text, expected=["a"]).columns == ["a"]
    with pytest.raises(UserError, match="cut short"):
        load_text(text)


SPARK = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
SPARSE = {"type": 0, "size": 3, "indices": [1], "values": [0.25]}
VECTORS = {
    "spark": pa.array([{"type": 1, "values": LISTS[0]}, SPARSE, None, {"type": 1, "values": LISTS[3]}], SPARK),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(X),
    "view": pa.ListViewArray.from_arrays([9, 6, 3, 0], [3] * 4, X[::-1].ravel()),
    "quoted": pa.array([row and list(map(str, row)) for row in LISTS]),
    "strings": pa.array([row and json.dumps(row) for row in LISTS]),
}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("kind", VECTORS)
def test_other_types_of_vector_beside_a_number(kind, suffix, tmp_path, load, rows, any_size):
    table, path = pa.table({"n": [1.5, 2, 3, 4], "v": VECTORS[kind]}), tmp_path / f"x.{suffix}"
    with (pq.ParquetWriter if suffix == "parquet" else pa.ipc.new_file)(str(path), table.schema) as writer:
        writer.write_table(table)
    source = load(path, **any_size)
    np.testing.assert_array_equal(rows(source.features), X)
    assert own(source)["v"].type == VECTORS[kind].type


@pytest.mark.parametrize("empty", [0, 1])
def test_an_empty_shard_without_types_is_skipped(empty, tmp_path, load, rows, any_size):
    pd.DataFrame({"id": [], "v": []}, dtype=object).to_parquet(tmp_path / f"{empty}.parquet")
    pq.write_table(pa.table({"id": list("abcd"), "v": LISTS}), tmp_path / f"{1 - empty}.parquet")
    np.testing.assert_array_equal(rows(load(tmp_path, **any_size).features), X)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_hive_folders_are_columns(suffix, tmp_path, load, rows, any_size):
    root = tmp_path / "run=7"
    for number, folder in enumerate(["lang=__HIVE_DEFAULT_PARTITION__/y=9", "lang=en%2FUS/y=2024", "lang=total/y=1"]):
        (root / folder).mkdir(parents=True)
        frame = pd.DataFrame({"x": [number + 0.5, 9], "kind": ["a", "b"]})
        getattr(frame, f"to_{suffix}")(root / folder / f"part-0.{suffix}", index=False)
    source = load(root, label="lang", **any_size)
    assert (source.columns, source.classes) == (["x"], ["en/US", "total"])
    assert rows(source.labels)[:, 0].tolist() == [-1, -1, 0, 0, 1, 1]
    assert source.own.names == ["x", "kind", "lang", "y"] and "lang" in source.own.identifying
    years = pa.Table.from_batches(source.own.read(["y"]))["y"].to_pylist()[::2]
    assert years == ([9, 2024, 1] if suffix == "parquet" else ["9", "2024", "1"])
    assert load(root, label=-1, **any_size).classes == ["a", "b"]


@pytest.mark.parametrize("count_line", ["", "7 2\n"])
def test_words_are_ids_whatever_they_are(count_line, load_as, rows):
    words = ['"', ",", "nan", "12", ". . .", "total", "a\u00a0b"]
    text = count_line + "".join(f"{word} {row}.5 -1e-2\n" for row, word in enumerate(words))
    source = load_as("vectors.txt", text)
    assert rows(source.features).tolist() == [[row + 0.5, -0.01] for row in range(7)]
    assert source.own.identifying == ["word"] and own(source)["word"].to_pylist() == words


@pytest.mark.parametrize(
    ("last", "message"),
    [("", "has 2 words, but"), ("c 1.5", "line 4 does not"), ("c 1.5 2.5 3.5", "line 4 does not"), ("c 1 x", "line 4")],
)
def test_damaged_word_vectors(last, message, load_as):
    with pytest.raises(UserError, match=message):
        load_as("x.vec", f"3 2\na 1.5 2\nb 3 4\n{last}")


def test_a_table_between_spaces_is_not_taken_for_words(load_as):
    numbers = np.random.default_rng(0).random((4, 8)).round(3)
    lines = [f"n{row} {row}.5 kind " + " ".join(map(str, values)) for row, values in enumerate(numbers)]
    assert load_as("x.txt", "\n".join(lines)).features.shape == (4, 9)
    lines = [f"{name} " + " ".join(map(str, row)) for name, row in zip("abcd", numbers, strict=True)]
    total = "\nTotal " + " ".join(map(str, numbers.sum(0).round(3)))
    assert load_as("x.txt", "\n".join(lines) + total).features.shape == (4, 8)


ARFF = """% A comment, with 1, 2, 3
@RELATION 'some things'

@ATTRIBUTE 'sepal length' REAL
@attribute note string
@attribute grade{1, 2, 3}
@attribute count\tinteger
@data
5.1, 'a, \\'b\\' %', 1, 7
% between
?,"c",3,8 % after

4.9,?,1,2
"""


def test_arff_keeps_its_names_and_nominal_attributes_are_no_numbers(load_as, rows):
    source = load_as("x.arff", ARFF)
    assert (source.columns, source.left_out) == (["sepal length", "count"], {"note": "text", "grade": "nominal"})
    np.testing.assert_array_equal(rows(source.features), [[5.1, 7], [np.nan, 8], [4.9, 2]])
    assert own(source)["note"].to_pylist() == ["a, 'b' %", "c", ""] and "line 11" in source.locate(1, 0)
    assert load_as("x.txt", ARFF, label="grade").classes == ["1", "3"]
    for text, message in [
        (ARFF + "1,2", "line 14 has 2"),
        (ARFF + "{0 1}", "sparse"),
        (ARFF.split("@data")[0], "no @data"),
    ]:
        with pytest.raises(UserError, match=message):
            load_as("x.arff", text)


@pytest.mark.parametrize("block", [1, 1 << 20])
def test_json_keys_may_come_late_and_change_type(block, tmp_path, load, rows, any_size, monkeypatch):
    monkeypatch.setattr("kmeans_lit.io.formats.text.BLOCK_CHARACTERS", block)
    records = [
        {"id": 2**64 - 1, "v": [1, 2], "day": "2024-01-02", "tag": 1},
        {"v": [0.5, 3], "id": 2**53 + 1, "tag": "b"},
        {"late": {"at": "2024-01-02T03:04:05Z"}, "v": [4, None], "id": 3},
    ]
    (tmp_path / "0.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, records[:2])))
    (tmp_path / "1.jsonl").write_text(json.dumps(records[2]))
    (tmp_path / "2.jsonl").touch()
    source = load(tmp_path, **any_size)
    np.testing.assert_array_equal(rows(source.features), [[1, 2], [0.5, 3], [4, np.nan]])
    records[0]["tag"] = "1"
    assert own(source).to_pylist() == [dict.fromkeys(source.own.names) | record for record in records]
    assert "0.jsonl, line 3" in source.locate(1, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": 1}\n{"x": 2} {"x": 3}', "line 2 is not one whole"),
        ('[{"x": 1}, {"x": 2}]', "lines=True"),
        ('{\n"x": 1\n}', "line 1 is not one whole"),
        ('{"x": 1}\n{"x": 2}\n{"x": "two"}', "line 3, column 'x': 'two'"),
    ],
)
def test_bad_json_is_named(text, message, load_as):
    with pytest.raises(UserError, match=message):
        load_as("x.json", text)


def test_an_arrow_stream_needs_no_end_mark_but_whole_batches(tmp_path, load, rows):
    with pa.ipc.new_stream(str(path := tmp_path / "x.arrow"), pa.schema({"x": pa.float64()})) as writer:
        writer.write_table(pa.table({"x": [1.5, 0]}))
    path.write_bytes(path.read_bytes()[:-8])
    assert rows(load(path).features).tolist() == [[1.5], [0]]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"x.arrow is truncated"):
        load(path)


def test_a_strict_open_xml_workbook_is_named(tmp_path, load):
    book = openpyxl.Workbook()
    book.active.append([1, 2])
    book.save(tmp_path / "usual.xlsx")
    spaces = {
        b"schemas.openxmlformats.org/spreadsheetml/2006": b"purl.oclc.org/ooxml/spreadsheetml",
        b"schemas.openxmlformats.org/officeDocument/2006": b"purl.oclc.org/ooxml/officeDocument",
    }
    with zipfile.ZipFile(tmp_path / "usual.xlsx") as usual, zipfile.ZipFile(tmp_path / "x.xlsx", "w") as strict:
        for name in usual.namelist():
            content = usual.read(name)
            for old, new in spaces.items():
                content = content.replace(old, new)
            strict.writestr(name, content)
    with pytest.raises(UserError, match=r"x.xlsx .*Strict Open XML"):
        load(tmp_path / "x.xlsx")


def test_quotes_in_a_header_and_zeros_after_gzip(load_text, rows):
    assert load_text('"c,""d""",b\n1.5,2\n3,7\n').columns == ['c,"d"', "b"]
    assert load_text('"c,""d"""\n1.5\n3\n').columns == ['c,"d"']
    assert rows(load_text(gzip.compress(b"a,b\n1.5,2\n3,7\n") + bytes(512)).features).tolist() == [[1.5, 2], [3, 7]]


def test_float16_columns(tmp_path, load, rows):
    halves = np.array([0.5, np.nan, 3], "f2")
    pq.write_table(pa.table({"a": halves, "b": halves, "kind": halves}), tmp_path / "x.parquet")
    source = load(tmp_path / "x.parquet", label="kind")
    np.testing.assert_array_equal(rows(source.features), np.stack([halves] * 2, 1).astype("f4"), strict=True)
    assert source.classes == ["0.5", "3"]


@pytest.mark.parametrize("cell", [[[0.5, 1.5]], {"embedding": [0.5, 1.5]}])
def test_vectors_inside_other_values_are_not_passed_over(cell, load_as):
    lines = "".join(json.dumps({"tokens": count, "response": cell}) + "\n" for count in (5, 3, 8))
    with pytest.raises(UserError, match=r"'response' .* holds vectors inside other values"):
        load_as("rows.jsonl", lines)
    assert load_as("rows.jsonl", lines, columns=["tokens"]).features.shape == (3, 1)

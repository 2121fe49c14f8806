from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kmeans_lit.errors import UserError


@pytest.fixture
def parquet(tmp_path):
    def write(columns, name="x.parquet"):
        pq.write_table(pa.table(columns), tmp_path / name, row_group_size=2)
        return tmp_path / name

    return write


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        for title, lines in sheets.items():
            sheet = book.create_sheet(title)
            for line in lines:
                sheet.append(line)
        book.save(tmp_path / "x.xlsx")
        return tmp_path / "x.xlsx"

    return write


def test_float32_columns_stay_float32(parquet, load, rows, carried):
    columns = {"id": [7, 8, 9], "x": pa.array([1, None, 3], pa.float32()), "day": [datetime(2024, 1, 2).date()] * 3}
    source = load(parquet(columns | {"kind": pa.array(["a", None, "a"]).dictionary_encode()}), label="kind")
    np.testing.assert_array_equal(rows(source.features), np.array([[1], [np.nan], [3]], "f4"), strict=True)
    assert rows(source.labels).tolist() == [[0], [-1], [0]]
    assert carried(source) == {"id": ["7", "8", "9"], "day": ["2024-01-02"] * 3, "kind": ["a", "", "a"]}


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.float16()), pa.list_(pa.uint8(), 2)])
def test_a_list_column_is_the_embedding(kind, parquet, load, rows):
    vectors = pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.float32())).cast(kind)
    source = load(parquet({"score": [0.1, 0.2, 0.3], "vector": vectors}), expected=["a", "b"])
    np.testing.assert_array_equal(rows(source.features), np.array([[1, 2], [3, np.nan], [5, 6]], "f4"), strict=True)
    assert (source.columns, source.left_out) == (None, {"score": "beside the embedding"})
    assert source.locate(2, 1).endswith("row 2, column 'vector', element 1")


def test_embeddings_are_missing_or_of_one_length(parquet, load, rows):
    assert np.isnan(rows(load(parquet({"v": [[1.0, 2.0], None]})).features)).tolist() == [[False] * 2, [True] * 2]
    with pytest.raises(UserError, match="row 2, column 'v' holds 1 numbers"):
        load(parquet({"v": [[1, 2], [3, 4], [5]]}))
    with pytest.raises(UserError, match=r"data.columns"):
        load(parquet({"v": [[1, 2]], "w": [[3, 4]]}))


def test_a_saved_pandas_index_is_no_feature(tmp_path, load):
    pd.DataFrame({"x": [1.5, 2.5, 9]}, index=pd.Index([5, 3, 4], name="patient")).to_parquet(tmp_path / "x.parquet")
    assert load(tmp_path / "x.parquet").left_out == {"patient": "a saved index"}


def test_parquet_shards_are_stacked_and_checked(tmp_path, parquet, load, rows):
    parquet({"x": pa.array([], pa.float32())}, "0.parquet")
    parquet({"x": pa.array([1], pa.float32())}, "1.parquet")
    last = parquet({"x": [0.1]}, "2.parquet")
    assert rows(load(tmp_path).features).tolist() == [[1], [0.1]]
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"2.parquet is truncated"):
        load(tmp_path)
    parquet({"y": [0.1]}, "2.parquet")
    with pytest.raises(UserError, match=r"2.parquet has 1 columns \(y\)"):
        load(tmp_path)


def test_a_sheet_follows_the_rules_of_text(workbook, load, rows, carried):
    lines = [["Report"], [], [None, "Id", "身高", "day"], [None, "007", 1.234, datetime(2024, 1, 2)], [None, 8, "n/a"]]
    source = load(workbook(data=[*lines, [None, 9, 3], [None, "Total", 4.234]]))
    assert source.columns == ["身高"]
    np.testing.assert_array_equal(rows(source.features), [[1.234], [np.nan], [3]])
    assert carried(source) == {"Id": ["007", "8", "9"], "day": ["2024-01-02", "", ""]}
    assert source.locate(1, 0).endswith("row 5, column '身高'")


def test_sheets_are_chosen_by_name_or_position(workbook, load, rows):
    path = workbook(one=[["a"], [1]], two=[["b"], [1.234]], bad=[["c"], [1], ["#DIV/0!"], [2]])
    assert "data.sheet" in load(path).notes[0]
    assert load(path, sheet="two").columns == load(path, sheet=2).columns == ["b"]
    assert rows(load(path, sheet="two", decimal="comma").features).tolist() == [[1.234]]
    for sheet, message in [("three", "one, two"), ("bad", "row 3, column 'c'"), (0, "is empty")]:
        with pytest.raises(UserError, match=message):
            load(path, sheet=sheet)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match="truncated"):
        load(path)

"""The order of the rows never changes how they are read."""

import os
import re
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.columns import Kind

ROWS = 120
# What the n-th cell of a column may be. A column has one of these in its first rows, and maybe another in the rest.
CELLS = {
    "empty": lambda n: "",
    "whole": lambda n: str(n * 37 % 90),
    "counter": lambda n: str(n + 1),
    "padded": lambda n: f"{950 + n:04}",
    "points": lambda n: f"{n % 9}.25",
    "commas": lambda n: f"{n % 9},25",
    "point or thousands": lambda n: f"{n % 9 + 1}.500",
    "comma or thousands": lambda n: f"{n % 9 + 1},500",
    "dollars": lambda n: f"${n * 3}",
    "euros": lambda n: f"1.{n:03},50 €",
    "percent": lambda n: f"{n % 50}%",
    "truth": lambda n: ["TRUE", "false"][n % 2],
    "plan": lambda n: ["Pro", "Free", "Free", "PRO", "Pro", "NA"][n % 6],
    "region": lambda n: ["EMEA", "APAC"][n % 2],
    "names": lambda n: f"name {n}",
    "iso date": lambda n: f"2024-{n % 12 + 1:02}-{n % 28 + 1:02}",
    "either order": lambda n: f"{n % 12 + 1:02}/{n % 5 + 1:02}/2024",
    "month first": lambda n: f"{n % 12 + 1:02}/{n % 9 + 20}/2024",
    "short years": lambda n: f"25/03/{(n + 35) % 100:02}",
    "vector": lambda n: f"[{n}.5 2.5]",
}


def mixed_table(rng):
    """Only one column may be at fault, since of several faults the first is reported."""
    odd, sound = map(str, rng.choice(["spend", "No.", "customer_id", "year", "signup date", "plan"], 2, replace=False))
    first, second = (CELLS[kind] for kind in rng.choice(list(CELLS), 2))
    if rng.random() < 0.5:
        first = CELLS[rng.choice(["empty", "whole"])]
    cut, cell = rng.choice([1, 40, 80, ROWS - 1, ROWS]), CELLS[rng.choice(["counter", "truth", "plan", "iso date"])]
    columns = {
        "size": [str(n * 7 % 11) for n in range(ROWS)],
        odd: [(first if n < cut else second)(n) for n in range(ROWS)],
        sound: [cell(n) for n in range(ROWS)],
    }
    return pd.DataFrame(columns)


def outcome(opened, frame, delimiter, **options):
    """Return the columns and the rows in the frame's own order, or else the column that the stop names."""
    try:
        dataset, _ = opened(frame.to_csv(index=False, sep=delimiter), **options)
    except UserError as error:
        return {"stop": re.search(r"column '(.*?)'", str(error))[1]}
    rows = dataset.source.features.read(np.array([0]), np.array([len(frame)]))[np.argsort(frame.index)]
    return {"columns": dataset.source.columns, "left out": dataset.source.left_out, "rows": rows.round(9).tolist()}


@pytest.fixture
def few_first_rows(monkeypatch):
    monkeypatch.setattr("kmeans_lit.io.formats.delimited.BLOCK_BYTES", 512)
    monkeypatch.setattr("kmeans_lit.io.formats.delimited.HEAD_ROWS", 20)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_CASES", 120))))
def test_shuffled_and_reversed_rows_give_the_same_values_or_stop_alike(seed, opened, few_first_rows, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("kmeans_lit.tabular.census.SAMPLE_CELLS", [50, 10_000][seed % 2])
    frame, options = (
        mixed_table(rng),
        {"delimiter": rng.choice(list(",;\t")), "scale": ["none", "auto", "auto"][seed % 3]},
    )
    expected = outcome(opened, frame, **options)
    for order in (np.arange(ROWS)[::-1], rng.permutation(ROWS)):
        np.testing.assert_equal(outcome(opened, frame.iloc[order], **options), expected)


@pytest.mark.parametrize("scale", ["none", "auto"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_decimal_mark_is_told_from_all_rows(scale, step, opened, any_size):
    lines, options = ["500;1\n"] * 1000 + ["1.500;1\n"] * 1000, any_size | {"scale": scale}
    with pytest.raises(UserError, match=r"'1.500' may have decimals or be in the thousands.*data.decimal"):
        opened("umsatz;n\n" + "".join(lines[::step]), **options)
    for shown, value in (("7;0.5\n", 1.5), ("7;0,5\n", 1500)):
        text = "umsatz;n\n" + "".join([*lines, shown][::step])
        if value == 1500 and scale == "none":  # thousands are read only if the mark is named
            with pytest.raises(UserError, match=r"data\.decimal"):
                opened(text, **options)
        else:
            assert opened(text, **options)[1][::step][1000, 0] == value


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
def test_a_category_and_a_date_that_begin_empty_are_used(kind, opened, tmp_path):
    count, late = 25_000, np.arange(25_000) >= 10_000
    plans = np.where(late, np.array(["Pro", "Free"])[np.arange(count) % 2], None)
    days = np.where(late, (np.datetime64("2024-01-01") + np.arange(count) % 300).astype(str), None)
    frame = pd.DataFrame({"No.": np.arange(count)[::-1], "x": np.arange(count) % 7, "plan": plans, "since": days})
    pq.write_table(pa.table(frame), path := tmp_path / "table.parquet", row_group_size=5000)
    data = {"csv": frame.to_csv(index=False), "parquet": None, "frame": frame}[kind]
    dataset, rows = opened(data, path=str(path), missing="mean")
    assert [column.kind for column in dataset.preparation.columns] == [Kind.NUMBER, Kind.CATEGORY, Kind.DATE]
    assert dataset.source.left_out == {"No.": "an identifier"} and (~late == np.isnan(rows[:, 1:]).T).all()


def test_vectors_that_begin_late(opened, few_first_rows):
    assert opened("n,v\n" + "1,\n" * 400 + '2,"[0.5, 2.5]"\n', scale="none")[1][-1].tolist() == [0.5, 2.5]


def test_two_digits_of_a_year_never_leap_a_century_unasked(opened):
    def born(years, **options):
        text = "birth_date,x\n" + "".join(f"25/03/{year % 100:02},{year % 7}\n" for year in years)
        return [
            date.fromordinal(datetime(1970, 1, 1).toordinal() + int(day)).year
            for day in opened(text, **options)[1][:, 0]
        ]

    with pytest.raises(UserError, match=r"'25/03/40' may be in this century.*data.last_year=\d{4}"):
        born(range(1940, 2006))
    assert born(range(1930, 2006), last_year=2026) == list(range(1930, 2006))
    for years in (range(1950, 2006), range(2020, 2041)):
        assert born(years) == list(years)


@pytest.mark.parametrize("step", [1, -1])
def test_the_decimal_mark_of_weights_is_told_from_all_rows(step, opened, few_first_rows):
    with pytest.raises(UserError, match=r"column 'w': '1.500' may have decimals"):
        opened("a;w\n" + "".join((["3;7\n"] * 400 + ["2;1.500\n"])[::step]), scale="none", weight="w")


def test_a_stray_number_among_words_shows_no_decimal_mark(opened):
    with pytest.raises(UserError, match=r"'1.500' may have decimals"):
        opened("a;note\n" + "1.500;new\n700;old\n" * 3 + "20;2.1\n", scale="none")
    assert opened('a,note\n5,new\n9,old\n7,"1,500"\n', scale="none")[1].tolist() == [[5], [9], [7]]


def test_a_first_row_is_no_header_because_the_numbers_begin_late(opened, few_first_rows):
    text = "Ann,\n" * 30 + "Bo,2.5\n" * 30
    with pytest.raises(UserError, match=r"line 1 .*data.header=false"):
        opened(text, scale="none")
    assert len(opened(text, scale="none", header=False)[1]) == len(opened("name,x\n" + text, scale="none")[1]) == 60


@pytest.mark.parametrize("first", ["", "0001"])
def test_padded_numbers_are_identifiers_however_they_begin(first, opened, few_first_rows):
    text = "ref,x\n" + f"{first},7\n" * 90 + "".join(f"{n * 3:04},{n % 5}\n" for n in range(1000))
    assert opened(text, scale="none")[0].source.left_out == {"ref": "an identifier"}

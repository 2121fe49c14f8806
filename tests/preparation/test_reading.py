"""Cells as people write them, against the values that they stand for."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import read_amounts
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.dates import read_dates
from kmeans_lit.tabular.identifiers import SHARED_CODE
from kmeans_lit.tabular.preparation import OTHER

DAYS = [datetime(2021, 1, 1) + timedelta(days=37 * n) for n in range(30)]


def table(cells, name="x", delimiter=","):
    frame = pd.DataFrame({name: cells, "size": [n * 7 % 11 for n in range(len(cells))]})
    return frame.to_csv(index=False, sep=delimiter)


def days(moments):
    return [(moment - datetime(1970, 1, 1)) / timedelta(days=1) for moment in moments]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%-m/%-d/%y", "%d.%m.%Y", "%d-%m-%Y", "%d-%b-%y", "%B %-d, %Y",
        "%a, %d %b %Y", "%Y%m%d", "%Y年%-m月%-d日", "%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", " %Y-%m-%d ",
    ],
)  # fmt: skip
def test_dates_in_any_form(form, opened):
    dataset, rows = opened(table([day.strftime(form) for day in DAYS], "date"))
    assert dataset.preparation.columns[0].kind == Kind.DATE
    assert rows[:, 0].tolist() == days(DAYS)


@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), st.integers(-11, 11))
def test_times_and_zones(moment, zone):
    moment = moment.replace(microsecond=0)
    cells = [f"{moment:%d/%m/%Y %I:%M:%S %p}", f"{moment + timedelta(hours=zone):%Y-%m-%dT%H:%M:%S}{zone:+03}:00"]
    np.testing.assert_allclose(read_dates(pa.array(cells), "dmy")[0], days([moment] * 2), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("s"), pa.timestamp("ns", "UTC")], ids=str)
def test_typed_dates(kind, opened):
    cells = pa.array([*DAYS, None], pa.timestamp("s")).cast(kind)
    np.testing.assert_array_equal(opened(pa.table({"signup": cells}))[1][:, 0], [*days(DAYS), np.nan])


def test_a_date_that_reads_two_ways_is_refused_unless_some_row_tells(opened, any_size):
    doubtful = [f"{n % 12 + 1:02}/{n % 5 + 1:02}/2024" for n in range(600)]
    with pytest.raises(UserError, match=r"line 2, column 'x': '01/01/2024' may have the day or the month.*2024-01-31"):
        opened(table(doubtful), **any_size)
    for order, sixth in {"dmy": datetime(2024, 1, 6), "mdy": datetime(2024, 6, 1)}.items():
        assert [opened(table(doubtful), date_order=order, **any_size)[1][5, 0]] == days([sixth])
    assert [opened(table([*doubtful, "01/31/2024"]), **any_size)[1][5, 0]] == days([datetime(2024, 6, 1)])


@pytest.mark.parametrize(
    ("form", "placeholder"),
    [
        ("%Y-%m-%d", "9999-12-31"), ("%Y-%m-%d", "0000-00-00"), ("%Y-%m-%d %H:%M:%S", "0001-01-01 00:00:00"),
        ("%d.%m.%Y", "31.12.9999"), ("%d.%m.%Y", "00.00.0000"), ("%m/%d/%Y", "1/1/0001"), (None, datetime.max),
    ],
    ids=str,
)  # fmt: skip
def test_a_placeholder_for_no_date_is_missing(form, placeholder, opened):
    data = (
        table([*(day.strftime(form) for day in DAYS), placeholder]) if form else pa.table({"x": [*DAYS, placeholder]})
    )
    np.testing.assert_array_equal(opened(data)[1][:, 0], [*days(DAYS), np.nan])


def test_a_code_is_no_month(opened):
    codes = [f"{3000 + 37 * n}-{n % 12 + 1:02}" for n in range(40)]
    assert opened(table(codes, "contract"))[0].source.left_out == {"contract": "text"}
    for form in ("%Y-%m", "%m/%Y", "%b %Y"):
        months = [day.replace(day=1) for day in DAYS]
        assert opened(table([month.strftime(form) for month in months]))[1][:, 0].tolist() == days(months)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["31/01/2024"] * 9 + ["01/31/2024"], "line 11, column 'x': '01/31/2024' is not a date in the order day/month"),
        (["2024-01-31"] * 9 + ["2023-02-29"], "'2023-02-29' is not a date"),
        ([f"{day:%y-%m-%d}" for day in DAYS], "may start or end with the year"),
        (["$5"] * 9 + ["€5"], r"'€5' is not in \$ like the others"),
        (["5%"] * 9 + ["0.5"], "'0.5' is not in % like the others"),
        (["$5.25"] * 9 + ["$1,23.00"], "is not a number with a decimal point"),
        (["1.234 €", "12 €"] * 5, "may have decimals or be in the thousands.*data.decimal"),
        (["1", "2"] * 5 + ["3+"], r"'3\+' is not a number.*data.categories"),
    ],
)
def test_doubtful_cells_are_refused(cells, message, opened):
    with pytest.raises(UserError, match=message):
        opened(table(cells))


@pytest.mark.parametrize(
    ("cells", "sign", "values"),
    [
        (["$1,200.50", "-$5", "$-5", "($300)", "$ (300)", " $ - ", "7"], "$", [1200.5, -5, -5, -300, -300, 0, 7]),
        (["$1,200", "$950"], "$", [1200, 950]),
        (["1.200,50 €", "\u22123,5 €", "1\u202f000 €", "4,00- €"], "€", [1200.5, -3.5, 1000, -4]),
        (["12%", "-0.5 %", "0", "n/a"], "%", [12, -0.5, 0, np.nan]),
        (["USD 20", "USD 1,000.00"], "USD", [20, 1000]),
        (["₹12,34,567", "₹5"], "₹", [1234567, 5]),
        (["1,234,567", "(12)", "1,000"], "", [1234567, -12, 1000]),
    ],
)
def test_amounts(cells, sign, values, opened):
    dataset, rows = opened(table(cells * 2))
    assert dataset.preparation.columns[0].sign == sign
    np.testing.assert_array_equal(rows[:, 0], values * 2)


@given(st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_sum_of_money(cents, marks):
    cells = [f"{abs(n) / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    cells = [f"({cell} €)" if n < 0 else f"€{cell}" for n, cell in zip(cents, cells, strict=True)]
    assert read_amounts(pa.array(cells), "€", marks[1])[0].tolist() == [n / 100 for n in cents]


def test_categories_ignore_spaces_and_case_and_pool_the_rare(opened, any_size):
    cells = ["Pro", " pro ", "PRO.", "None", "None", "Team  X", "team x", ""] * 50 + ["Gold"]
    dataset, rows = opened(table(cells), **any_size)
    assert dataset.preparation.columns[0].categories == ("Pro", "None", "Team X", OTHER)
    np.testing.assert_array_equal(rows[:, 0], [0, 0, 0, 1, 1, 2, 2, np.nan] * 50 + [3])


@pytest.mark.parametrize(("others", "kept"), [(["EMEA", "APAC"], True), (["DE", "US"], True), (["M", "F"], False)])
def test_na_is_a_category_among_codes_of_regions(others, kept, opened):
    dataset, rows = opened(table(["NA", *others] * 4))
    assert ("NA" in dataset.preparation.columns[0].categories) == kept == (not np.isnan(rows[0, 0]))


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([f"name {n}" for n in range(40)], "text"),
        (["a"] * 40, "one value"),
        (["moved", "price", "", "", ""] * 8, "mostly empty"),
        ([f"shop {n // 4}" for n in range(2000)], "too many categories"),
        (["a", "b"] * 300 + [f"shop {n}" for n in range(1100)], "too many categories"),
    ],
    ids=["distinct", "constant", "empty", "all rare", "late"],
)
def test_text_that_is_no_category_is_left_out_by_name(cells, reason, opened, any_size):
    dataset, rows = opened(table(cells), **any_size)
    assert dataset.source.left_out == {"x": reason} and rows.tolist() == [[n * 7 % 11] for n in range(len(cells))]


def test_text_that_is_named_as_an_identifier_is_no_category(opened):
    assert opened(table(["C1", "C2"] * 9, "customer_id"))[0].source.left_out == {"customer_id": SHARED_CODE}
    phones = [f"555 {100 + n} 456" for n in range(20)]
    assert opened(table(phones, "phone"))[0].source.left_out == {"phone": "an identifier"}


@pytest.mark.parametrize("count", [500, 1500])
def test_too_many_categories_that_were_asked_for_are_refused(count, opened):
    with pytest.raises(UserError, match=r"Column 'x' .*too many"):
        opened(table([f"shop {n}" for n in range(count)]), categories=["x"])


def test_true_and_false_that_turn_out_to_be_words(opened, any_size):
    text = table(["TRUE", "false"] * 300 + ["maybe"] * 9)
    assert opened(text, **any_size)[0].preparation.columns[0].categories == ("false", "TRUE", "maybe", OTHER)
    assert opened(text, scale="none", **any_size)[0].source.left_out == {"x": "text"}


def test_a_total_below_a_mixed_table_is_left_out(opened):
    lines = [f'{"Pro" if n % 3 else "Free"},{day:%d/%m/%Y},"${n * n * 11:,}.00",{n % 7}' for n, day in enumerate(DAYS)]
    text = "\n".join(["plan,since,spend,visits", *lines, ""])
    total = f'"${sum(n * n * 11 for n in range(30)):,}.00",{sum(n % 7 for n in range(30))}'
    plain, rows = opened(text)
    for label in ("Total,", ",Total"):
        dataset, found = opened(f"{text}{label},{total}\n")
        assert dataset.preparation == plain.preparation and (found == rows).all()


def test_many_measurements_that_become_categories_get_a_note(opened):
    weights = table([f"{50 + row % 20} kg" for row in range(60)])
    (note,) = opened(weights)[0].source.notes
    assert note.startswith("'x' is taken for categories, but holds values such as '50 kg'.")
    assert opened(weights, categories=["x"])[0].source.notes == []
    assert opened(table(["1st", "2nd", "3rd"] * 20))[0].source.notes == []


def test_between_points_the_day_comes_first_where_no_date_tells(opened):
    moments = [datetime(2024, month, 3) for month in range(1, 13)]
    assert opened(table([f"{moment:%d.%m.%Y}" for moment in moments]))[1][:, 0].tolist() == days(moments)


@pytest.mark.parametrize(("decimal", "values"), [("comma", [1200, 3450]), ("point", [1.2, 3.45])])
def test_a_named_decimal_mark_settles_an_amount(decimal, values, opened):
    assert opened(table(["1.200 €", "3.450 €"] * 5, delimiter=";"), decimal=decimal)[1][:2, 0].tolist() == values


def test_a_frames_categories_of_numbers_mixed_cells_and_prose(opened):
    frame = pd.DataFrame({
        "store": pd.Categorical([7, 7, 30] * 4),
        "mixed": [1, "2.5", "n/a", None] * 3,
        "prose": ["word " * 50, "other " * 50] * 6,
    })  # fmt: skip
    dataset, rows = opened(frame)
    assert dataset.preparation.columns[0].categories == ("7", "30", OTHER)
    assert dataset.source.left_out == {"prose": "text"}
    np.testing.assert_equal(rows[:4], [[0, 1], [0, 2.5], [1, np.nan], [0, np.nan]])


@pytest.mark.parametrize(("values", "knee"), [([0, 4, 40, 400], 4), ([-4, 40, 400, 4000], 4), ([0] * 4, 1)])
def test_a_named_logarithm_has_room_for_zeros_and_negatives(values, knee, opened):
    column = opened(table(values * 3), log=["x"])[0].preparation.columns[0]
    assert (column.kind, column.knee) == (Kind.COMPRESSED, knee)


def test_a_table_of_which_nothing_is_left_says_why(opened):
    with pytest.raises(UserError, match=r"No column is left.*'id' \(an identifier\), 'country' \(one value\)"):
        opened("id,country\n" + "".join(f"{row},UK\n" for row in range(12)))

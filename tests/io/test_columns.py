import numpy as np
import pytest

from kmeans_lit.errors import UserError

TABLE = "name,a,b,w,class\nx,1,2,0.5,01\ny,3,5,2,猫\nz,9,4,1,\nv,7,7,1, 01\n"
COUNT = list(range(1, 21))
SHUFFLED = [7 * value % 23 for value in COUNT]


def with_column(name, values):
    return f"{name},size\n" + "".join(f"{value},{index % 7}.5\n" for index, value in enumerate(values))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, SHUFFLED) for name in ("Id", "CustomerID", "customer_id", "", "Unnamed: 0", "index", "客户编号")),
        *((name, COUNT) for name in ("customerid", "CUSTOMERID", "No.", "RowNumber", "X", "#")),
        *((name, SHUFFLED) for name in ("userid", "CUSTOMERID", "Customer Number", "InvoiceNo", "Zip code")),
        *((name, SHUFFLED) for name in ("Order #", "Kundennummer", "Kunden-Nr.", "PLZ")),
        ("OrderDate", [20240100 + value for value in SHUFFLED]),
        ("customer", [f"{value:04}" for value in COUNT]),
    ],
)
def test_an_identifier_is_left_out_and_carried_as_typed(name, values, load_text, carried):
    source = load_text(with_column(name, values))
    assert source.columns == ["size"]
    assert list(source.left_out) == [name or "column 0"]
    assert carried(source) == {name or "column 0": [str(value) for value in values]}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("year", range(2000, 2020)),
        ("age", COUNT),
        ("humid", SHUFFLED),
        ("NO", SHUFFLED),
        ("price index", SHUFFLED),
        ("ID", [value / 8 for value in COUNT]),
        ("customer number", [value % 5 for value in COUNT]),
        ("Order #", [value % 5 for value in COUNT]),
        ("sales to date", [20_000_000 + 977 * value for value in SHUFFLED]),
        ("income", sorted(SHUFFLED)),
    ],
)
def test_a_sorted_or_distinct_measurement_stays_in(name, values, load_text):
    assert load_text(with_column(name, values)).columns == [name, "size"]


@pytest.mark.parametrize(
    ("name", "form", "values", "reason"),
    [
        *((name, "C-{}", SHUFFLED, "an identifier") for name in ("Customer ID", "uuid", "Employee", "Invoice No")),
        *((name, "{}a", SHUFFLED, "an identifier") for name in ("id", "customerid", "SKU")),
        ("store_id", "S{}", [1, 2] * 10, "a code that rows share"),
        ("Zip code", "1011{}", [1, 2] * 10, "a code that rows share"),
        ("product", "P{}", [1, 2] * 10, "text"),
        ("email", "{}@example.com", SHUFFLED, "text"),
    ],
)
def test_an_identifier_is_called_one_whatever_its_type(name, form, values, reason, load_text):
    source = load_text(with_column(name, map(form.format, values)))
    assert (source.left_out, source.notes) == ({name: reason}, [])


@pytest.mark.parametrize("form", ["{} kg", "{}K", "{}°C", "USD {}", "R$ {}", "<{}", '"1,{:02},000"'])
def test_quantities_that_are_left_out_get_a_note(form, load_text):
    source = load_text(with_column("load", map(form.format, SHUFFLED)))
    assert source.left_out == {"load": "text"}
    assert repr(form.format(7).strip('"')) in source.notes[0]


def test_a_few_numbers_among_dashes_get_a_note(load_text):
    assert "'load' is left out" in load_text(with_column("load", ["-", "-", 5] * 5)).notes[0]


@pytest.mark.parametrize("form", ["C{}", "2024-01-{:02}", "{} High Street", "10:{:02}", "{:02}.01.2024"])
def test_plain_text_gets_no_note(form, load_text):
    assert load_text(with_column("load", map(form.format, SHUFFLED))).notes == []


def test_a_row_number_without_header_is_left_out(load_text):
    assert load_text(with_column("", COUNT).split("\n", 1)[1]).left_out == {"column 0": "the row number"}


def test_numbers_that_start_far_down_are_a_feature(load_text, rows, small_blocks):
    source = load_text("a,b\n" + "1,\n" * 400 + "2,7\n" * 3)
    assert source.columns == ["a", "b"]
    assert np.nansum(rows(source.features), axis=0).tolist() == [406, 21]


def test_text_that_starts_far_down_is_carried(load_text, carried, small_blocks):
    source = load_text("a,b\n" + "1,\n" * 400 + "2,late\n")
    assert source.left_out == {"b": "text"} and carried(source) == {"b": [""] * 400 + ["late"]}


def test_words_at_the_top_do_not_hide_a_numeric_column(load_text, small_blocks):
    with pytest.raises(UserError, match="line 2, column 'b'"):
        load_text("a,b\n" + "1,pending\n" * 250 + "2,7\n" * 900)


@pytest.mark.parametrize(("label", "weight"), [("class", "w"), (4, 3), (-1, "W")])
def test_label_and_weight_are_never_features(label, weight, load_text, rows):
    source = load_text(TABLE, label=label, weight=weight)
    assert source.columns == ["a", "b"]
    assert source.left_out == {"name": "text", "w": "the weight", "class": "the label"}
    assert source.classes == ["01", "猫"]
    assert rows(source.labels).tolist() == [[0], [1], [-1], [0]]
    assert rows(source.weights).tolist() == [[0.5], [2], [1], [1]]


def test_columns_are_chosen_by_name_or_position(load_text, rows):
    source = load_text(TABLE, columns=["b", 1])
    assert source.columns == ["b", "a"]
    assert rows(source.features)[0].tolist() == [2, 1]
    assert source.left_out["w"] == "not in data.columns"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["c"]}, "data.columns: no column 'c'.*name, a, b"),
        ({"label": 5}, "data.label.*0 to 4"),
        ({"columns": ["a", 1]}, "only once"),
        ({"columns": ["a", "b"], "label": "b"}, "'b' is the label"),
        ({"columns": ["name"]}, "line 2, column 'name'"),
        ({"expected": ["a", "depth"]}, "lacks the model's column 'depth'"),
    ],
)
def test_a_wrong_choice_is_explained(options, message, load_text):
    with pytest.raises(UserError, match=message):
        load_text(TABLE, **options)


def test_a_model_finds_its_columns_in_any_order(load_text, rows, carried):
    source = load_text("extra,b,Id,a\n0.5,2,1,3\n", expected=["a", "b"])
    assert rows(source.features).tolist() == [[3, 2]]
    assert carried(source) == {"Id": ["1"]}
    assert rows(load_text("7,2\n", expected=["a", "b"]).features).tolist() == [[7, 2]]


@pytest.mark.parametrize("cell", ["old", "12%"])
def test_only_a_fit_is_told_to_leave_out_the_column_of_a_bad_cell(cell, load_text):
    for expected in (None, ["a", "b"]):
        with pytest.raises(UserError, match="line 4, column 'b'") as error:
            load_text(f"a,b\n1,2\n3,4\n5,{cell}\n", expected=expected)
        assert ("data.columns" in str(error.value)) == (expected is None)


def test_repeated_names_are_told_apart(load_text):
    assert load_text("a,a,身高\n1,5,3\n").columns == ["a", "a (2)", "身高"]


def test_too_many_classes_are_refused(load_text, monkeypatch):
    monkeypatch.setattr("kmeans_lit.tabular.columns.MAX_CLASSES", 3)
    with pytest.raises(UserError, match="over 3 different values"):
        load_text(TABLE, label="name", columns=["a"])

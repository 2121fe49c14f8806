import csv
import gzip
import io
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kmeans_lit.errors import UserError

HEADER = "Id,height,weight,kind\n"
BODY = "1,1.5,60,a\n2,1.75,82.5,b\n3,1.6,55,a\n4,1.9,91,b\n"
CLEAN = HEADER + BODY
VALUES = [[1.5, 60], [1.75, 82.5], [1.6, 55], [1.9, 91]]
QUICK = settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

FORMS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("a\n", "a\r\n"),
    "no last line end": CLEAN.strip(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "gzip in members": gzip.compress(HEADER.encode(), mtime=0) + gzip.compress(BODY.encode(), mtime=0),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": CLEAN.replace(",", " ").replace(".", ","),
    "runs of spaces": "  " + CLEAN.replace(",", "  \t ").replace("\n", " \n   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "delimiters in text": CLEAN.replace(",a", ',"a, b; c 7 8 9"').replace(",b\n", ",x;y 1 2 3\n"),
    "line break in text": CLEAN.replace(",a", ',"a\nb"'),
    "blank lines": "\n" + CLEAN.replace("a\n", "a\n\n  \n") + "\n\n",
    "bare delimiters": CLEAN.replace("a\n", "a\n,,,\n") + ",,,\n,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter below the header": HEADER + BODY.replace("\n", ",\n"),
    "trailing delimiter in the header": HEADER.replace("\n", ",\n") + BODY,
    "title": "DatasetStats of 2024\n\n" + CLEAN,
    "padded title": "DatasetStats,,,\n,,,\n" + CLEAN,
    "export details": "Exported:,2024-01-02\nRows:,4\nBy:,me,,\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "group names": ",Body,Body,\n" + CLEAN,
    "units": HEADER + ",m,kg,\n" + BODY,
    "dashes for units": HEADER + ",-,-,\n" + BODY,
    "labelled total": CLEAN + "Total,6.75,288.5,\n",
    "total and mean": CLEAN + ",6.75,288.5,合计\nMean,1.7,72,\n",
    "exponents": CLEAN.replace("82.5", "8.25E+01"),
    "pandas index": CLEAN.replace("Id", ""),
    "R row names": 'height "weight" kind\n' + BODY.replace(",a", ',"a b"').replace(",", " "),
    "numpy header": "# " + CLEAN.replace(",", " "),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(form, load_text, rows, carried):
    source = load_text(FORMS[form])
    assert source.columns == ["height", "weight"]
    assert rows(source.features).tolist() == VALUES
    assert [cell.strip() for cell in next(iter(carried(source).values()))] == ["1", "2", "3", "4"]


@pytest.mark.parametrize("form", ["title", "group names", "units", "labelled total", "bare delimiters"])
def test_a_skipped_row_is_told(form, load_text):
    (note,) = load_text(FORMS[form]).notes
    assert "Skipped" in note and "line" in note


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1,2,3\n4,5,6\n7,8,9\n", [[1, 2, 3], [4, 5, 6], [7, 8, 9]]),
        ("\ufeff1.5 2\n3 4\n", [[1.5, 2], [3, 4]]),
        ("1,5;2,5\n3,5;4\n", [[1.5, 2.5], [3.5, 4]]),
        ("1.5\n2\n", [[1.5], [2]]),
        ("Title\n5.1,2\n4.2,5\n", [[5.1, 2], [4.2, 5]]),
        ('1,5" disk\n2,x\n3,y\n7,z\n', [[1], [2], [3], [7]]),
        ("My points\n1 2 7 4\n5 3 2 8\n", [[1, 2, 7, 4], [5, 3, 2, 8]]),
        ("NA,NA,a\n1,2,b\n4,3,c\n", [[np.nan, np.nan], [1, 2], [4, 3]]),
        ("15,Route 12 exit 5\n16,Route 13 exit 6\n", [[15], [16]]),
        ("1\t\t5\n2\t7\t6\n4\t8\t\n3\t1\t1\n", [[1, np.nan, 5], [2, 7, 6], [4, 8, np.nan], [3, 1, 1]]),
    ],
)
def test_a_file_without_header_keeps_its_first_row(text, values, load_text, rows):
    source = load_text(text)
    assert source.columns is None
    np.testing.assert_array_equal(rows(source.features), values)


@pytest.mark.parametrize(
    ("text", "option", "setting", "values"),
    [
        ("0,1,2\n5,3,8\n9,2,4\n", "header", True, [[5, 3, 8], [9, 2, 4]]),
        ("0,1,2\n5,3,8\n9,2,4\n", "header", False, [[0, 1, 2], [5, 3, 8], [9, 2, 4]]),
        ("0\n1.5\n2.5\n", "header", True, [[1.5], [2.5]]),
        ("land,2019,2020\nA,5,3\nB,9,2\n", "header", True, [[5, 3], [9, 2]]),
        ("area,2019\n5,3\n9,2\n", "header", True, [[5, 3], [9, 2]]),
        ("a;b\n1.234;5\n2.500;6\n", "decimal", "point", [[1.234, 5], [2.5, 6]]),
        ("a;b\n1.234;5\n2.500;6\n", "decimal", "comma", [[1234, 5], [2500, 6]]),
        ('a,b\n"1,234",5\n700,6\n', "decimal", "point", [[1234, 5], [700, 6]]),
        ('a,b\n"1,234",5.5\n"2,000",6\n', "decimal", "point", [[1234, 5.5], [2000, 6]]),
        ("a;b\n1.234;5,5\n2;6,5\n", "decimal", "comma", [[1234, 5.5], [2, 6.5]]),
        ("a\n1,5\n2,5\n", "decimal", "comma", [[1.5], [2.5]]),
        ("2 3\n5 1 7\n9 2 4\n", "skip_rows", 1, [[5, 1, 7], [9, 2, 4]]),
        ("a,größe\n1,2\n".encode("cp1252"), "encoding", "cp1252", [[1, 2]]),
        ("a\t身高\n1\t2\n".encode("utf-16"), "encoding", "utf-16", [[1, 2]]),
        ("a:b\n1:2\n", "delimiter", ":", [[1, 2]]),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(text, option, setting, values, load_text, rows):
    with pytest.raises(UserError, match=f"data.{option}"):
        load_text(text)
    assert rows(load_text(text, **{option: setting}).features).tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("a,b\nx,y\n", "no numeric column"),
        (CLEAN.replace("1.6", "abc"), "line 4, column 'height': 'abc' is not a number"),
        (CLEAN.replace("1.5", "#DIV/0!"), "line 2, column 'height'"),
        ("a\nabc\n1\n2\n3\n", "line 2, column 'a'"),
        ("?,?,a\n1,2,b\n4,5,c\n", "line 1, column 0"),
        ("Sales,Sales,Sales\n2019,2020,2021\n5,1,7\n3,9,2\n", "data.skip_rows=1"),
        ("a,b\n$5,1\n$6,2\n", "line 2, column 'a'.*plain numbers"),
        (CLEAN.replace("3,1.6,", "3,"), "line 4 has 3 fields"),
        (CLEAN.replace("1,1.5,", "1,"), "line 2 has 3 fields"),
        (CLEAN + "5,1.7", "line 6 has 2 fields"),
        ("1 2\n3 4\n\n5 6 7\n8 9\n", "line 4 has 3 fields"),
        ("1,a\n3,4,b\n5,6,c\n7,9,d\n", "line 1"),
        (CLEAN.replace("82.5,b", '82.5,"b'), "line 3.*quote"),
        ('x,y,note\n1,2,a\n3,4,"b\n5,6,c\n\n7,8,d"\n', "line 3.*takes in the rows"),
        ("x,y,note\n" + "1,2,a\n" * 300 + '3,4,"b\nc\n' + "5,6,d\n" * 300, "line 302 .*never closed"),
        ("x,y,note\n" + "1,2,a\n" * 300 + '3,4,"b\nc\n' + "5,6,d\n" * 10**6 + 'e"\n', "line 302 .*never closed"),
        (gzip.compress((HEADER + BODY * 5000).encode(), mtime=0)[:-12], "table.csv.gz is truncated"),
        ((HEADER + BODY * 5000).encode() + b"5,1,2,\xe9\n", "data.encoding"),
        ("b,a,note\n1.5,7\n2.5,3\n8.5,4\n", "line 1.*3 names for 2 columns"),
        ("b,a\n1.5,7,1\n2.5,3,9\n8.5,4,4\n", "line 1.*2 names for 3 columns"),
        (bytes(100), "no rows"),
        (CLEAN.encode("utf-16-le"), "data.encoding"),
        ("1," * 70_000 + "1\n", "limit is 65,536"),
        ("1" * (3 << 20), "limit of 2 MB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_broken_file_is_refused_with_the_cause(text, message, load_text):
    with pytest.raises(UserError, match=message):
        load_text(text)


@pytest.mark.parametrize("options", [{"encoding": "nope"}, {"delimiter": "ab"}, {"decimal": "x"}, {"skip_rows": -1}])
def test_a_bad_option_is_named(options, load_text):
    with pytest.raises(UserError, match=f"data.{next(iter(options))}"):
        load_text(CLEAN, **options)


@pytest.mark.parametrize("cell", ["", " ", "NA", "n/a", "NaN", "#N/A", "null"])
def test_a_missing_cell_is_nan(cell, load_text, rows):
    source = load_text(CLEAN.replace("1.5", cell))
    assert np.argwhere(np.isnan(rows(source.features))).tolist() == [[0, 0]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_stay_true_past_blank_lines_and_quoted_breaks(end, load_text, small_blocks):
    top = "Title\n\nx,y,note\n" + '1,2,"a\nb"\n\n  \n3,4,c\n' * 200
    assert load_text((top + "5,NA,d\n").replace("\n", end)).locate(400, 1).endswith("table.csv, line 1004, column 'y'")
    for last in ("5,oops,d\n", "5,6\n", "5,6\n7,8,e\n"):
        with pytest.raises(UserError, match="line 1004"):
            load_text((top + last).replace("\n", end))


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030"])
def test_another_encoding_across_blocks(encoding, load_text, carried, small_blocks):
    text = ("x,名\n" + "1,猫狗\n" * 2000).encode(encoding)
    assert carried(load_text(text, encoding=encoding)) == {"名": ["猫狗"] * 2000}
    with pytest.raises(UserError, match=f"not {encoding} text"):
        load_text(text + b"\x81", encoding=encoding)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ('a,b,c\n,,\n1,2,"x\ny"\n,,\n,\n3,4,z\n,,\n', "3 blank rows among the data, from .*line 2 on"),
        ('"a\nb",c\n1,2\n,\n5,3\n', "1 blank row .*line 4"),
        ("a\n1\n\n5\n", "1 blank row .*line 3"),
        ("1 2\n\n" * 300, "299 blank rows"),
    ],
    ids=range(4),
)
def test_blank_rows_among_the_data_are_counted(text, note, load_text, small_blocks):
    (told,) = load_text(text).notes
    assert re.search(note, told)


@QUICK
@given(
    st.lists(
        st.tuples(st.floats(-1e9, 1e9), st.floats(0, 1), st.text('ab 好,;"\n\t|', max_size=6)), min_size=1, max_size=3
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_comes_back(load_text, rows, carried, table, delimiter, quoting):
    table = [(x, y, f"t{text}") for x, y, text in [(0.5, 0.25, ""), *table]]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("x", "y", "text"), *table])
    source = load_text(file.getvalue())
    assert rows(source.features).tolist() == [[x, y] for x, y, _ in table]
    assert carried(source) == {"text": [text for *_, text in table]}


@settings(QUICK, max_examples=300)
@given(st.text('012.,; \t\n\r"a#-', max_size=30), st.sampled_from([None, True, False]), st.sampled_from([None, 0, 1]))
def test_any_text_gives_rows_or_a_message(load_text, rows, text, header, skip_rows):
    try:
        source = load_text(text, header=header, skip_rows=skip_rows)
    except UserError as error:
        assert "table.csv" in str(error)
    else:
        assert rows(source.features).size and "line" in source.locate(source.features.shape[0] - 1, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("brand,price,stars\nShell,1.72,2\nBP,1.69,2\nTotal,1.75,4\nEsso,1.80,5\n", "line 4.*summary_rows"),
        ("name,a,b\nAnn,absent,sick\nBo,1,2\nCy,3,5\nDi,4,4\n", "line 2.*'absent' is not a number"),
    ],
)
def test_no_row_is_dropped_on_a_guess(text, message, load_text):
    with pytest.raises(UserError, match=message):
        load_text(text)

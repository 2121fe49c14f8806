import numpy as np
import openpyxl
import pytest

from kmeans_lit.errors import UserError

X = np.random.default_rng(0).integers(100, 9000, (4, 15, 2)) / 4
REGIONS = ["North", "South", "East", "West"]
HEADER = ["region", "store", "sales", "cost", "rating"]
GROUPS = [
    [
        [region, f"0{group}{row:03}", *values, ("Good", "Average")[row % 2]]
        for row, values in enumerate(X[group].tolist())
    ]
    for group, region in enumerate(REGIONS)
]
DATA = [line for group in GROUPS for line in group]
BODY = "name,a,b\n" + "".join(f"x,{7 * value % 23},{value % 4 + 3}\n" for value in range(1, 21))  # sums: 228, 90


def summary(label, groups, of=np.sum):
    return [label, None, *of(X[groups].reshape(-1, 2), axis=0).round(2).tolist(), None]


def with_each_group(*labels, of=(np.sum, np.mean)):
    ends = [
        [summary(label.format(name), at, how) for label, how in zip(labels, of, strict=False)]
        for at, name in enumerate(REGIONS)
    ]
    return [line for group, end in zip(GROUPS, ends, strict=True) for line in group + end]


SUBTOTALS, ALL = with_each_group("{} Total"), slice(None)
LAYOUTS = {
    "subtotals": SUBTOTALS,
    "grand total and mean": [*SUBTOTALS, summary("Grand Total", ALL), summary("Average", ALL, np.mean)],
    "nested": [*SUBTOTALS[:32], summary("Upper Total", [0, 1]), *SUBTOTALS[32:], summary("Lower Total", [2, 3])],
    "bare": with_each_group("Total"),
    "in front": with_each_group("Total for {}:"),
    "chinese": with_each_group("{}小计"),
    "with means": with_each_group("Subtotal", "Mean"),
    "means of groups": with_each_group("{} Average", of=[np.mean]),
    "closing means": [*DATA, summary("Average", ALL, np.mean)],
    "margins": [*DATA, summary("All", ALL)],
    "above their rows": [
        summary("Total", ALL),
        *(line for at, name in enumerate(REGIONS) for line in [summary(f"{name} Total", at), *GROUPS[at]]),
    ],
}


def as_text(lines):
    return "".join(",".join("" if cell is None else str(cell) for cell in line) + "\n" for line in [HEADER, *lines])


@pytest.fixture
def assert_clean(rows, carried):
    def check(source, skipped):
        assert rows(source.features).tolist() == X.reshape(-1, 2).tolist()
        assert carried(source) == {HEADER[column]: [line[column] for line in DATA] for column in (0, 1, 4)}
        (note,) = (note for note in source.notes if not note.startswith("Not cached"))
        assert note.startswith(f"Skipped as totals or means ({skipped})")

    return check


@pytest.mark.parametrize("layout", LAYOUTS)
def test_summaries_leave_the_table_without_them(layout, load_text, assert_clean, any_size, request):
    if any_size:
        request.getfixturevalue("small_blocks")
    lines = LAYOUTS[layout]
    source = load_text(as_text(lines), **any_size)
    assert_clean(source, len(lines) - len(DATA))
    assert source.locate(59, None).endswith(f"line {lines.index(DATA[59]) + 2}")


def test_subtotals_in_a_sheet(tmp_path, load, assert_clean):
    book = openpyxl.Workbook()
    for line in [HEADER, *SUBTOTALS]:
        book.active.append(line)
    book.save(tmp_path / "x.xlsx")
    source = load(tmp_path / "x.xlsx", label="region")
    assert_clean(source, 4)
    assert source.classes == REGIONS and "row 17 ('North Total')" in source.notes[0]


def test_totals_that_span_shards(tmp_path, load, assert_clean):
    (tmp_path / "1.csv").write_text(as_text(SUBTOTALS[:20]))
    (tmp_path / "2.csv").write_text(as_text(LAYOUTS["grand total and mean"][20:]))
    assert_clean(load(tmp_path), 6)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (
            "year,a,b\n2020,5,1\n2020,7,3\n2020 Total,12,4\n2021,2,2\n2021 Total,2,2\n",
            [[2020, 5, 1], [2020, 7, 3], [2021, 2, 2]],
        ),
        ("name,a,share\nx,150.5,0.4\ny,201,0.7\nTotal,351.5,57%\n", [[150.5, 0.4], [201, 0.7]]),
        ("name,a\nx,1\ny,1\nTotal,2\n", [[1], [1]]),
    ],
    ids=["label among numbers", "text in the total", "tiny"],
)
def test_a_total_of_another_shape(text, values, load_text, rows):
    assert rows(load_text(text).features).tolist() == values


@pytest.mark.parametrize(
    "text",
    [
        "x,rating\n1,average\n5,good\n2,average\n",
        "x,y,rating\n1,7,Poor\n5,3,Good\n4,9,Good\n2,4,Average\n",
        "x,rating\n1,Poor\n5,Good\n3,Average\n",
        "x\n1\n1\n2\n",
        "x\n" + "0\n" * 9 + "1\n1\n2\n",
        "x,y\n" + "0,0\n" * 9 + "1,1\n1,1\n2,2\n",
        "a,b,c,d,e,f,rating\n" + "0,0,0,0,0,0,Poor\n" * 400 + "90,80,70,90,80,70,Good\n0,0,0,0,0,0,Average\n",
        BODY + "Total Recall,9,4\nMean Girls,11,5\nColgate Total,3,3\nMax,22,6\n",
        BODY + "Total,9,4\nPartial,8,3\nTotal,2,5\n",
    ],
    ids=range(9),
)
def test_data_that_looks_like_a_summary_is_kept(text, load_text):
    assert load_text(text).features.shape[0] == text.count("\n") - 1


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (BODY.replace("\n", "\nTotal,1,1\n", 1), 2),
        (BODY + "Subtotal,1,1\nz,3,4\n", 22),
        (BODY + "Total,1,1\nSource: a survey,,\n", 22),
        (BODY + "Total,,\n", 22),
        (BODY + "x Total,10.7,4.1\n", 22),
        (BODY + "North Total,300,120\n", 22),
        (BODY + ",228,90\n", 22),
        (BODY + ",228,90\n" + "y,3,4\n" * 10, 22),
        (BODY + "Yhteensä,228,90\n", 22),
        ("a,b\n1.5,60\n1.75,82.5\n1.6,55\n1.9,91\n6.75,288.5\n", 6),
    ],
    ids=range(10),
)
def test_an_unclear_row_is_asked_about(text, line, load_text):
    with pytest.raises(UserError, match=f"line {line} .*data.summary_rows=drop"):
        load_text(text)
    for answer, count in [("keep", 0), ("drop", 1)]:
        source = load_text(text, summary_rows=answer)
        assert source.features.shape[0] == text.count("\n") - 1 - count and f"line {line}" in source.notes[0]


def test_a_statistic_below_a_total_is_asked_about(load_text):
    with pytest.raises(UserError, match=r"line 23 \('Median'\)"):
        load_text(BODY + "Total,228,90\nMedian,11,4\n")


def test_the_search_can_be_turned_off(load_text):
    assert load_text(BODY + "Total,228,90\n", summary_rows="none").features.shape == (21, 2)
    with pytest.raises(UserError, match=r"data.summary_rows must be one of"):
        load_text(BODY, summary_rows="yes")


def test_a_total_is_found_wherever_the_blocks_end(load_text, small_blocks):
    for count in range(120, 128):
        text = "x,y\n" + "1,2\n" * count + f"{count},{2 * count}\n"
        assert load_text(text, summary_rows="drop").features.shape == (count, 2)

"""Numbers, descriptions and outliers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit.report.notes import small_clusters
from kmeans_lit.report.profiles import ColumnProfile, amount_trait, describe, table_traits, value_format
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.wording import column_format, percent


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([2007, 2008, 2009], ["2007", "2008", "2009"]),
        ([2007.4, 2008, 2008.93], ["2007.4", "2008.0", "2008.9"]),
        ([5.006, 12, 0.2461], ["5.01", "12.00", "0.25"]),
        ([950.4, 123456.7, 2008], ["950", "123,457", "2,008"]),
        ([40.7128, 40.7306], ["40.713", "40.731"]),
        ([-1e-9, 0.5, 3], ["0.0", "0.5", "3.0"]),
        ([1.234e30, 5e29], ["1.234e+30", "5.000e+29"]),
    ],
    ids=str,
)
def test_a_column_has_one_count_of_decimals(values, texts):
    assert list(map(column_format(values), values)) == texts


@given(st.lists(st.floats(-1e150, 1e150), min_size=1, max_size=6))
def test_any_column_lines_up_and_is_true(values):
    texts = list(map(column_format(values), values))
    assert len({len(text.partition("e")[0].partition(".")[2]) for text in texts}) == 1
    assert max(map(len, texts)) < 25
    found = [float(text.replace(",", "")) for text in texts]
    assert found == pytest.approx(values, abs=0.006 * max(map(abs, values)))


def test_dates_have_their_time_only_when_it_tells_them_apart():
    assert value_format(Kind.DATE, [], [19753.4], spread=30)(19753.4) == "2024-01-31"
    assert value_format(Kind.DATE, [], [19753.5], spread=0.3)(19753.5) == "2024-01-31 12:00:00"


def test_only_none_and_all_are_0_and_100_percent():
    assert list(map(percent, [0, 0.001, 0.5, 0.999, 1])) == ["0%", "<1%", "50%", ">99%", "100%"]


def column(name, kind, values, categories=()):
    values, blank = np.array(values, float), np.zeros(len(values))
    offsets = blank if kind == Kind.CATEGORY else values
    return ColumnProfile(
        name, values, values.mean(0), 1, blank, blank, blank > 0, offsets, 0, kind, "", False, [*categories]
    )


def test_a_line_has_amounts_then_dates_then_categories():
    columns = [
        column("plan", Kind.CATEGORY, [[0.8, 0.1, 0.1], [0, 1, 0], [0.3, 0.35, 0.35]], ["Pro", "Basic", "Team"]),
        column("sign-up", Kind.DATE, [1, -2, 0]),
        column("spend", Kind.NUMBER, [1.2, -0.7, 0.1]),
        column("churned", Kind.CATEGORY, [[0.7, 0.3], [0.1, 0.9], [0.7, 0.3]], ["false", "true"]),
    ]
    assert describe(table_traits(columns, 3)) == [
        "high spend, recent sign-up, mostly Pro",
        "low spend, very early sign-up, all Basic, mostly churned",
        "often Team",
    ]


def test_clusters_that_would_read_alike_get_their_weaker_traits():
    traits = [[amount_trait("a", 1), amount_trait("b", offset)] for offset in (0.3, -0.3)] + [[amount_trait("a", 0.1)]]
    assert describe(traits) == ["high a, slightly high b", "high a, slightly low b", "near the average"]


@pytest.mark.parametrize(
    ("sizes", "weights", "small"),
    [
        ([600, 399, 1, 0], None, [2]),
        ([30, 19, 1], None, [2]),
        ([600, 380, 20], None, []),
        ([1, 1, 2], None, []),
        ([5] * 1000, None, []),
        ([600, 399, 1], [600, 399, 500], []),
    ],
    ids=range(6),
)
def test_outliers_are_few_rows_beside_the_other_clusters(sizes, weights, small):
    assert small_clusters(sizes, weights) == small


def test_a_cluster_is_told_by_what_it_lacks():
    shares = [[0, 0.5, 0.5], [0.02, 0.49, 0.49], [0.9, 0.05, 0.05], [0.9, 0.05, 0.05]]
    plan = column("plan", Kind.CATEGORY, shares, ["Free", "Pro", "Team"])
    paid = column("paid", Kind.CATEGORY, [[1, 0], [0.1, 0.9]], ["false", "true"])
    assert describe(table_traits([plan], 4))[:2] == ["never Free", "rarely Free"]
    assert describe(table_traits([paid], 2)) == ["never paid", "mostly paid"]

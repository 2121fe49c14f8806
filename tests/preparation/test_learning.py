"""What is learnt, from which rows, and what it does to distances."""

import numpy as np
import pandas as pd
import pytest

from kmeans_lit import KMeansDataModule
from kmeans_lit.errors import UserError
from kmeans_lit.report.notes import dominance_notes
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.tabular.preparation import OTHER, Preparation, PreparedColumn
from scripts.benchmarks.segments import customers
from tests.support import train

DRAWS = {
    "lognormal": (lambda rng: rng.lognormal(3, 1.2, 999), True),
    "mostly zeros": (lambda rng: rng.lognormal(3, 1.2, 999) * (rng.random(999) < 0.3), True),
    "both tails": (lambda rng: np.sinh(rng.normal(0, 2, 999)), True),
    "debts": (lambda rng: -rng.lognormal(3, 1.2, 999), True),
    "one giant": (lambda rng: np.append(rng.normal(50, 10, 998), 1e6), True),
    "normal": (lambda rng: rng.normal(0, 5, 999), False),
    "uniform": (lambda rng: rng.uniform(0, 1e6, 999), False),
    "rare flag": (lambda rng: 1.0 * (rng.random(999) < 0.05), False),
    "high scores": (lambda rng: 100 - rng.exponential(5, 999), False),
    "constant": (lambda rng: np.full(999, 7.0), False),
}


@pytest.mark.parametrize("name", DRAWS)
def test_only_heavy_tails_are_compressed_whatever_the_unit(name, opened):
    draw, compressed = DRAWS[name]
    values = draw(np.random.default_rng(0))
    preparation = opened(pd.DataFrame({"a": values, "b": values * 1e-3}))[0].preparation
    assert [column.kind == Kind.COMPRESSED for column in preparation.columns] == [compressed] * 2
    prepared = preparation.prepare(np.column_stack([values, values * 1e-3]))
    np.testing.assert_allclose(prepared[:, 0] * (1 if compressed else 1e-3), prepared[:, 1])
    np.testing.assert_allclose(preparation.restore(prepared)[0], values)


def test_each_input_column_has_a_variance_of_one():
    table = customers(500, 0)[0].assign(member=lambda table: table["age"] > 50)
    dataset = KMeansDataModule(table, scale="auto").dataset(checked=True)
    rows = dataset.read_span(range(500)).rows.numpy() / dataset.survey.deviation.numpy()
    assert dataset.preparation.names == list(table.columns[1:])
    np.testing.assert_allclose([rows[:, span].var(0).sum() for span in dataset.preparation.spans], 1)


def test_a_weight_is_as_many_rows_and_rows_that_are_not_fitted_teach_nothing(opened):
    table, counts = customers(300, 1)[0].iloc[:, 1:], np.random.default_rng(0).integers(4, size=300)
    table.loc[counts == 0, ["plan", "age"]] = "Ghost", 1e9
    assert opened(table, weight=counts)[0].preparation == opened(table.loc[table.index.repeat(counts)])[0].preparation
    table = customers(300, 1)[0]
    held = opened(table, holdout=0.3)[0].held_out(np.arange(300))
    table.loc[held, ["plan", "age"]] = "Ghost", 1e9
    assert opened(table, holdout=0.3)[0].preparation == opened(table[~held])[0].preparation


def test_the_options_override_auto_and_work_without_it(opened):
    table = customers(300, 0)[0].assign(store=np.arange(300) % 3)

    def kinds(**options):
        return {column.name: column.kind.name for column in opened(table, **options)[0].preparation.columns}

    named = {"categories": ["store", "plan"], "log": "age"}
    assert kinds(**named) == kinds() | {"store": "CATEGORY", "age": "COMPRESSED"}
    assert "COMPRESSED" in kinds().values() and "COMPRESSED" not in kinds(log=[]).values()
    plain = dict.fromkeys(["spend", "visits", "balance"], "NUMBER")
    assert kinds(scale="none", **named) == plain | {"plan": "CATEGORY", "store": "CATEGORY", "age": "COMPRESSED"}
    logs = opened(table, scale="none", log=["spend"], columns=["spend"])[0].read_span(range(300)).rows.numpy()[:, 0]
    assert np.ptp(logs - np.log(table["spend"])) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": ["tier"]}, "data.categories: no column 'tier'"),
        ({"categories": ["age"], "log": ["age"]}, "Choose one"),
        ({"categories": ["plan"], "label": "plan"}, "'plan' is the label"),
        ({"log": ["age"], "columns": ["spend"]}, "'age' is not among the features"),
        ({"log": ["plan"]}, "column 'plan': .* is not a number"),
    ],
)
def test_options_that_cannot_hold(options, message, opened):
    with pytest.raises(UserError, match=message):
        opened(customers(50, 0)[0], **options)


def test_an_array_takes_positions(opened):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.random(200), rng.choice([10, 20], 200, p=[0.3, 0.7]), rng.lognormal(0, 2, 200)])
    dataset, readable = opened(rows, categories=[1], columns=[2, 1])
    assert dataset.source.columns == ["log(column 2)", "column 1=20", "column 1=10", f"column 1={OTHER}"]
    assert (readable[:, 1] == (rows[:, 1] == 10)).all()
    assert opened(rows[:, :1])[0].preparation is None


def test_true_and_false_are_restored_as_shares():
    truth = Preparation((PreparedColumn("a", Kind.TRUTH, ("false", "true")),))
    assert truth.restore([[0.25]])[0].tolist() == [[0.75, 0.25]]


def test_a_key_that_sometimes_repeats_is_an_identifier(opened):
    rng = np.random.default_rng(0)
    keys = rng.permutation(90_000)[:1000] + 10_000
    keys[::100] = keys[1::100]
    table = pd.DataFrame(dict.fromkeys(["Client Key", "Store Key", "Invoice No"], keys) | {"key": keys % 12})
    assert opened(table, scale="none")[0].source.columns == ["key"]


def test_columns_that_decide_everything_together_are_named(tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 9)) * [1, 1, 300, 1, 1, 1, 250, 1, 1]
    pd.DataFrame(rows, columns=list("abcdefghi")).assign(plan=["x", "y"] * 100).to_csv(tmp_path / "t.csv", index=False)
    unused, dominant = train(tmp_path / "run", {"path": tmp_path / "t.csv"})["notes"]
    assert dominant.startswith("c and g hold 100.0%") and "data.scale=auto" in dominant
    assert "data.scale=auto" in unused and unused.endswith("plan.")
    assert not dominance_notes(np.array([3.0, 2.5, 2, 1, 1, 0]), None)


def test_auto_leaves_out_the_year_of_the_record(opened):
    years = 2007 + np.arange(30) % 3
    table = pd.DataFrame({"length": np.linspace(0, 10, 30), "year": years, "birth_year": years, "yr": years - 2000})
    assert opened(table)[0].source.left_out == {"year": "a calendar year, which says when a row was recorded"}
    assert opened(table, columns=["year"])[0].preparation.names == ["year"]
    assert not opened(table, scale="none")[0].source.left_out


@pytest.mark.parametrize("scale", ["none", "auto"])
def test_true_and_false_are_the_same_in_text_and_typed(scale, opened):
    table = pd.DataFrame({"member": [True, False, False] * 4, "age": np.arange(12.0) % 5})
    (typed, rows), (text, found) = opened(table, scale=scale), opened(table.to_csv(index=False).upper(), scale=scale)
    assert (rows == found).all() and rows[:3, 0].tolist() == [1, 0, 0] and typed.shape == text.shape == (12, 2)


def test_labels_that_count_as_none_get_a_note(opened):
    dataset, _ = opened("region,x\n" + "NA,1\nEU,2\n,3\nNA,5\n" * 3, label="region", scale="none")
    assert dataset.source.notes[0].startswith("6 rows have the label 'NA', which counts as no label.")

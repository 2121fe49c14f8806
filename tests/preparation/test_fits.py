"""A preparation from the fit to predictions, and to next month's fit."""

import json

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.config import DataConfig, PredictConfig
from kmeans_lit.errors import UserError
from kmeans_lit.runs import jobs
from scripts.benchmarks.segments import by_hand, customers
from tests.processes import finish
from tests.support import ROOT, stock_trainer, train

AUTO = {"scale": "auto", "missing": "mean"}


def as_exported(table):
    return table.assign(signup=table["signup"].dt.strftime("%d/%m/%Y"), spend=table["spend"].map("${:,.2f}".format))


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def predicted(run, path, **options):
    out, data = path.with_suffix(".out"), DataConfig(path=str(path), **options)
    jobs.predict(PredictConfig(str(run / "model.ckpt"), str(out), data=data, trainer={"enable_progress_bar": False}))
    return np.load(out / "labels.npy")


def loaded(run):
    return KMeansModule.load_from_checkpoint(run / "model.ckpt", weights_only=True)


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    """A table with gaps, the folder of its run, and its labels."""
    folder, table = tmp_path_factory.mktemp("january"), customers(600, 0, k=3)[0]
    table.loc[::50, "plan"] = table.loc[7::60, "age"] = None
    train(folder / "run", {"path": saved(as_exported(table), folder / "t.csv"), **AUTO}, k=3)
    return table, folder / "run", np.load(folder / "run" / "labels.npy")


def test_planted_segments_are_found_as_well_as_by_hand():
    ours, theirs = [], []
    for seed in range(10):
        table, truth = customers(500, seed)
        stock_trainer().fit(module := KMeansModule(4), KMeansDataModule(table, scale="auto"))
        ours.append(adjusted_rand_score(truth, module(table)))
        peer = KMeans(4, n_init=5, random_state=0).fit_predict(by_hand(table, "log", False))
        theirs.append(adjusted_rand_score(truth, peer))
    assert np.mean(ours) >= np.mean(theirs) > 0.9


def test_the_run_says_what_it_did(tmp_path, capsys):
    summary = train(tmp_path / "run", {"path": saved(as_exported(customers(200, 0)[0]), tmp_path / "t.csv"), **AUTO})
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("signup: date (day first)", "spend: amount in $, compr", "plan: categ"))
    assert [column["kind"] for column in summary["preparation"][2:5]] == ["category", "date", "number"]


def test_every_way_to_predict_gives_the_runs_labels(january, tmp_path):
    table, run, labels = january
    module, reordered = loaded(run), as_exported(table).iloc[::-1, ::-1]
    assert (predicted(run, saved(reordered, tmp_path / "t.csv"))[::-1] == labels).all()
    assert (module(reordered).flip(0).numpy() == labels).all() and module(reordered[:1]) == labels[-1]
    assert (module(pa.Table.from_pandas(table.astype({"plan": "category"}))).numpy() == labels).all()
    assert (torch.cat(stock_trainer().predict(module, KMeansDataModule(table))).numpy() == labels).all()


def test_predict_reads_as_the_fit_did(january, tmp_path, opened):
    table, run, labels = january
    early, model = (table["signup"].dt.day <= 12).to_numpy(), loaded(run).model
    text = as_exported(table[early]).assign(region=lambda table: table["region"].str.upper())
    assert (predicted(run, saved(text, tmp_path / "t.csv")) == labels[early]).all()
    assert (opened(text, model)[1][:, 3] == table["signup"][early].to_numpy("datetime64[D]").astype(float)).all()
    with pytest.raises(UserError, match=r"has the sign €, but the model was fitted on amounts in \$"):
        opened(text.assign(spend="5 €"), model)
    with pytest.raises(UserError, match="'12%' has the sign %"):
        opened(text.assign(age=["40"] * (len(text) - 1) + ["12%"]), model)
    with pytest.raises(UserError, match="lacks the model's column 'plan'"):
        opened(text.drop(columns="plan"), model)


@pytest.mark.parametrize(("column", "cell"), [("signup", "soon"), ("spend", "lots"), ("age", "old")])
def test_predict_offers_no_option_for_a_bad_cell_that_the_model_rules_out(column, cell, january, tmp_path):
    table = as_exported(january[0]).astype({column: object})
    table.loc[5, column] = cell
    with pytest.raises(UserError, match=rf"line 7, column '{column}': '{cell}' is not .* or empty it\.$"):
        predicted(january[1], saved(table, tmp_path / "t.csv"))


def test_predict_offers_no_way_to_leave_out_dates_that_may_start_with_the_year(january, tmp_path):
    table = january[0]
    train(tmp_path / "run", {"path": str(saved(table, tmp_path / "iso.csv")), **AUTO}, k=3)
    short = saved(table.assign(signup=table["signup"].dt.strftime("%y-%m-%d")), tmp_path / "short.csv")
    with pytest.raises(UserError, match=r"may start or end with the year\. Write the dates as 2024-01-31\.$"):
        predicted(tmp_path / "run", short)


def test_a_new_category_is_other_and_a_missing_one_the_usual_mix(january, tmp_path, opened):
    table, run, labels = january
    new, model = table.assign(channel=[f"kiosk {n}" for n in range(600)]), loaded(run).model
    assert (predicted(run, saved(new, tmp_path / "t.csv")) == labels).mean() > 0.97
    row, spans = opened(new, model)[0].as_fitted(model).read_span(range(1)).rows[0], model.preparation.spans
    assert row[spans[2]].tolist() == [0, 0, 0, 1]
    np.testing.assert_allclose(row[spans[0]], [*table["plan"].value_counts(normalize=True), 0])


def test_centers_come_back_in_the_inputs_terms(january):
    table, run, labels = january
    model, members = loaded(run).model, table[labels == 0]
    restored = {
        name: part[0] for name, part in zip(table.columns[1:], model.preparation.restore(model.centers), strict=True)
    }
    shares = members["region"].value_counts(normalize=True).reindex(model.preparation.columns[1].categories).fillna(0)
    np.testing.assert_allclose(restored["region"], shares, atol=1e-5)
    assert restored["signup"] == pytest.approx(members["signup"].to_numpy("datetime64[D]").astype(float).mean())
    assert restored["spend"] == pytest.approx(np.exp(np.log(members["spend"]).mean()), rel=0.25)


def test_a_gap_is_located_in_its_input_column(january, tmp_path):
    table = january[0].assign(age=1.5).iloc[:, ::-1]
    with pytest.raises(UserError, match=r"missing value .* line 2, column 'plan'"):
        train(tmp_path / "run", {"path": saved(table, tmp_path / "t.csv"), "scale": "auto"})


def test_a_table_without_a_header(january, tmp_path):
    january[0].iloc[:, 1:].to_csv(path := tmp_path / "t.csv", index=False, header=False)
    train(tmp_path / "run", {"path": path, **AUTO}, k=3)
    assert (predicted(tmp_path / "run", path) == january[2]).all()


def test_an_array_is_compressed_wherever_it_comes_from(tmp_path):
    table, truth = customers(400, 2, apart=3)
    rows = table[["age", "spend", "balance"]].to_numpy()
    train(tmp_path / "run", {"path": rows, "scale": "auto"})
    module, labels = loaded(tmp_path / "run"), np.load(tmp_path / "run" / "labels.npy")
    assert adjusted_rand_score(truth, labels) > 0.9 and (module(torch.tensor(rows)).numpy() == labels).all()
    assert (torch.cat(stock_trainer().predict(module, DataLoader(rows, 99))).numpy() == labels).all()
    stock_trainer().fit(later := KMeansModule(init=module), DataLoader(rows, 99))
    assert (later(rows).numpy() == labels).all() and later.model.origin is not None
    with pytest.raises(UserError, match="no plain form"):
        module.export()


def test_any_size_and_parquet_give_the_same_labels(january, tmp_path, any_size):
    table, _, labels = january
    table.to_parquet(tmp_path / "t.parquet", row_group_size=70)
    for name, path in {"a": tmp_path / "t.parquet", "b": saved(as_exported(table), tmp_path / "t.csv")}.items():
        train(tmp_path / name, {"path": path, **AUTO, **any_size}, k=3)
        assert adjusted_rand_score(np.load(tmp_path / name / "labels.npy"), labels) == 1
        assert (
            adjusted_rand_score(predicted(tmp_path / name, path.rename(path.with_stem(name)), **any_size), labels) == 1
        )


def test_two_processes_learn_the_same(january, tmp_path, start):
    _, run, labels = january
    options = f"data.path={run.parent}/t.csv", "data.scale=auto", "data.missing=mean", "trainer.devices=2", "k=3"
    finish(start(ROOT / "scripts/train.py", *options, f"out={tmp_path}/run"))
    assert loaded(tmp_path / "run").model.preparation == loaded(run).model.preparation
    assert (np.load(tmp_path / "run" / "labels.npy") == labels).all()


def test_next_month_keeps_the_preparation_the_scaling_and_the_numbers(january, tmp_path):
    table, run, labels = january
    february = table.assign(spend=table["spend"] * 1.2, extra=np.arange(600) % 7).iloc[:, ::-1]
    february.loc[:20, "region"] = "Moon"
    fsspec.filesystem("memory").pipe("/january/model.ckpt", (run / "model.ckpt").read_bytes())
    data, init = {"path": saved(february, tmp_path / "t.csv")}, {"init": "memory://january/model.ckpt"}
    assert train(tmp_path / "run", data, init)["k"] == 3
    before, after = loaded(run).model, loaded(tmp_path / "run").model
    assert (np.load(tmp_path / "run" / "labels.npy") == labels).mean() > 0.97
    assert (after.preparation, after.missing, after.origin.sizes) == (before.preparation, "mean", before.sizes)
    assert torch.equal(after.scaler.mean, before.scaler.mean) and torch.equal(after.scaler.scale, before.scaler.scale)
    assert torch.equal(after.origin.centers, before.centers) and not torch.equal(after.centers, before.centers)
    stock_trainer().fit(module := KMeansModule(init=run / "model.ckpt"), KMeansDataModule(february))
    torch.testing.assert_close(module.centers, after.centers)
    train(tmp_path / "march", data | AUTO, {"init": str(tmp_path / "run/model.ckpt"), "algorithm": "lloyd"}, k=3)
    assert torch.equal((origin := loaded(tmp_path / "march").model.origin).centers, after.centers) and not origin.origin


@pytest.mark.parametrize("from_january", [False, True])
@pytest.mark.usefixtures("max_steps_interrupts")
def test_a_prepared_fit_resumes(from_january, january, tmp_path):
    path = saved(customers(900, 5, 0.5, 0.3)[0], tmp_path / "t.csv")
    data, model = (
        {"path": path, "batch_size": 100, **AUTO},
        {"init": str(january[1] / "model.ckpt")} if from_january else {},
    )
    train(tmp_path / "whole", data, model, k=3)
    assert train(tmp_path / "cut", data, model, {"max_steps": 4}, k=3)["stopped"] == "max_steps"
    for _ in range(2):
        train(tmp_path / "cut", data, model, k=3, resume=True)
    assert torch.equal(loaded(tmp_path / "cut").centers, loaded(tmp_path / "whole").centers)
    assert (loaded(tmp_path / "cut").model.origin is not None) == from_january
    saved(pd.read_csv(path).replace("web", "shop"), path)
    with pytest.raises(UserError, match="other data"):
        train(tmp_path / "cut", data, model, k=3, resume=True)


@pytest.mark.parametrize(
    "model", [{"distance": "cosine"}, {"levels": 2}, {"min_size": 20}, {"algorithm": "lloyd"}], ids=str
)
def test_any_kind_of_model_can_be_the_origin(model, tmp_path):
    rows = customers(200, 0)[0][["age", "spend"]].to_numpy()
    train(tmp_path / "a", {"path": rows, "scale": "standard"}, model, k=3)
    train(tmp_path / "b", {"path": rows * 1.01}, {"init": str(tmp_path / "a/model.ckpt")})
    before, after = loaded(tmp_path / "a"), loaded(tmp_path / "b")
    assert (
        torch.equal(after.model.origin.centers, before.centers) and (after(rows) == before(rows)).double().mean() > 0.8
    )
    assert torch.equal(after.model.scaler.deviation, before.model.scaler.deviation)


def test_a_model_of_format_1_can_be_the_origin(tmp_path):
    old = ROOT / "tests/fixtures/v1"
    train(tmp_path / "run", {"path": old / "rows.npy"}, {"init": str(old / "model.ckpt")})
    assert (np.load(tmp_path / "run/labels.npy") == np.load(old / "labels.npy")).all()
    assert json.loads((tmp_path / "run/summary.json").read_text())["options"]["k"] == len(np.load(old / "centers.npy"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 5}, "has k=3, not 5"),
        ({"model": {"distance": "cosine"}}, "has model.distance=euclidean, not cosine"),
        ({"data": {"categories": ["age"]}}, "fitted without 'age' in data.categories"),
        ({"model": {"init": "gone.ckpt"}}, "no checkpoint at"),
    ],
)
def test_what_next_month_cannot_change(options, message, january, tmp_path):
    data = {"path": january[1].parent / "t.csv"} | options.get("data", {})
    model = {"init": str(january[1] / "model.ckpt")} | options.get("model", {})
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", data, model, k=options.get("k", 3))

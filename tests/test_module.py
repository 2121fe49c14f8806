"""The module under a stock Trainer, with users' own loaders."""

import re
import warnings

import lightning
import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import adjusted_rand_score, calinski_harabasz_score
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule
from kmeans_lit.errors import UserError
from tests.support import ROOT, blobs, brute_force, inertia, stock_trainer

ROWS, TRUTH = (torch.from_numpy(part) for part in blobs(600, 3, 5, spread=0.5))


class Stream(IterableDataset):
    def __iter__(self):
        yield from ROWS.split(64)


LOADERS = {
    "tensors": lambda: DataLoader(ROWS, 50, shuffle=True, generator=torch.Generator().manual_seed(0)),
    "pairs, sorted": lambda: DataLoader(TensorDataset(ROWS, TRUTH), 50),
    "unsized": lambda: DataLoader(Stream(), None),
    "data module": lambda: KMeansDataModule(ROWS, batch_size=50),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("sample_size", [None, 100])
def test_finds_the_clusters_and_stops_by_itself(loader, sample_size):
    module, trainer = KMeansModule(5, sample_size=sample_size), stock_trainer()
    trainer.fit(module, LOADERS[loader]())
    assert adjusted_rand_score(TRUTH, module(ROWS)) == 1 and trainer.current_epoch < 20
    means = torch.stack([ROWS[module(ROWS) == cluster].mean(0) for cluster in range(5)])
    torch.testing.assert_close(module.centers, means, atol=0.01, rtol=0)


@pytest.mark.parametrize("loader", LOADERS)
def test_lloyd_is_the_same_from_any_loader(loader):
    module, start = KMeansModule(7, "lloyd", init=ROWS[::90], tol=0), ROWS[::90].numpy()
    stock_trainer().fit(module, LOADERS[loader]())
    theirs = sklearn.cluster.KMeans(7, init=start, tol=0).fit(ROWS.numpy())
    assert inertia(ROWS, module.centers) == pytest.approx(theirs.inertia_, rel=1e-5)


def test_validate_test_and_predict():
    module, trainer, loader = KMeansModule(5), stock_trainer(), DataLoader(TensorDataset(ROWS, TRUTH), 64)
    trainer.fit(module, loader, loader)
    labels, squares = brute_force(ROWS, module.centers)
    np.testing.assert_array_equal(torch.cat(trainer.predict(module, loader)), labels)
    for stage, run in (("val", trainer.validate), ("test", trainer.test)):
        expected = {
            f"{stage}_inertia": squares.sum(),
            f"{stage}_calinski_harabasz": calinski_harabasz_score(ROWS, labels),
            f"{stage}_accuracy": 1,
            f"{stage}_adjusted_rand": 1,
        }
        assert run(module, loader, verbose=False) == [pytest.approx(expected, rel=1e-5)]


def test_a_data_module_validates_on_its_held_out_rows():
    module, trainer, data = KMeansModule(5), stock_trainer(), KMeansDataModule(ROWS, holdout=0.25)
    trainer.fit(module, data)
    held_out = ROWS[data.dataset().held_out(np.arange(600))]
    assert len(held_out) == 150
    assert float(trainer.callback_metrics["val_inertia"]) == pytest.approx(inertia(held_out, module.centers), rel=1e-5)


def test_weights_come_in_a_dict():
    module = KMeansModule(1)
    batches = [{"rows": torch.tensor([[0.0], [4.0]]), "weights": torch.tensor([3, 1])}]
    stock_trainer().fit(module, DataLoader(batches, None))
    assert module.centers.item() == 1


def test_a_step_limit_before_the_sample_is_full_still_leaves_centers():
    module = KMeansModule(3)
    stock_trainer(max_steps=2).fit(module, DataLoader(ROWS, 50))
    assert module.centers.shape == (3, 3) and module.centers.isfinite().all()


def test_lightnings_own_checkpoints_load_weights_only_and_resume(tmp_path):
    rows, options = (
        torch.rand(4000, 4, generator=torch.Generator().manual_seed(0)),
        {"k": np.int64(9), "sample_size": 50},
    )
    whole, resumed = KMeansModule(**options), KMeansModule(**options)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    stock_trainer(max_epochs=4, callbacks=[saver], enable_checkpointing=True).fit(whole, KMeansDataModule(rows))
    for step in (3, 4, 5):  # mid-epoch, an epoch's last and its first
        stock_trainer(max_epochs=4).fit(resumed, KMeansDataModule(rows), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert torch.equal(resumed.centers, whole.centers)
    assert torch.load(saver.best_model_path, weights_only=True)["format_version"] == 3
    assert torch.equal(KMeansModule.load_from_checkpoint(saver.best_model_path)(rows), whole(rows))
    with pytest.raises(UserError, match="other data"):
        stock_trainer().fit(KMeansModule(**options), KMeansDataModule(rows.flip(0)), ckpt_path=saver.best_model_path)
    with pytest.raises(UserError, match="has k=9"):
        stock_trainer().fit(KMeansModule(8), KMeansDataModule(rows), ckpt_path=saver.best_model_path)


def test_a_pass_that_a_plain_loader_cannot_resume_moves_no_center(tmp_path):
    options, saver = (
        {"k": 7, "algorithm": "lloyd", "init": ROWS[::90]},
        ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=17),
    )
    whole, resumed = KMeansModule(**options), KMeansModule(**options)
    stock_trainer(max_epochs=2, callbacks=[saver], enable_checkpointing=True).fit(whole, DataLoader(ROWS, 50))
    stock_trainer(max_epochs=3).fit(resumed, DataLoader(ROWS, 50), ckpt_path=saver.best_model_path)
    assert torch.equal(resumed.centers, whole.centers)


def test_a_second_fit_starts_from_the_centers_and_takes_the_new_scaling():
    module = KMeansModule(5)
    stock_trainer().fit(module, KMeansDataModule(ROWS))
    labels = module(ROWS)
    stock_trainer().fit(module, KMeansDataModule(ROWS + 0.1, scale="standard"))
    assert module.model.scaler.standardized and torch.equal(module(ROWS), labels)


def test_a_used_up_generator_ends_the_fit():
    module, trainer = KMeansModule(5, "lloyd", tol=0), stock_trainer(max_epochs=-1)
    trainer.fit(module, (batch for batch in ROWS.split(64)))
    assert trainer.current_epoch == 2 and module.centers.isfinite().all()


def test_limit_train_batches_shortens_the_pass():
    module = KMeansModule(1, "lloyd")
    stock_trainer(max_epochs=1, limit_train_batches=2).fit(module, KMeansDataModule(ROWS, batch_size=50))
    torch.testing.assert_close(module.centers[0], ROWS[:100].mean(0), atol=1e-5, rtol=0)


def test_rows_collated_into_columns_are_refused():
    with pytest.raises(UserError, match="columns of rows that are lists"):
        stock_trainer().fit(KMeansModule(), DataLoader(ROWS.tolist(), 100))


def test_a_frames_columns_are_matched_by_name():
    frame, module = pd.DataFrame(ROWS.numpy(), columns=list("abc")), KMeansModule(5)
    stock_trainer().fit(module, KMeansDataModule(frame, scale="standard"))
    reordered = frame[list("cab")]
    assert torch.equal(module(reordered), module(ROWS)) and torch.equal(module(ROWS.tolist()), module(ROWS))
    assert torch.equal(torch.cat(stock_trainer().predict(module, KMeansDataModule(reordered))), module(ROWS))


def test_a_version_1_checkpoint_opens_whole():
    module = KMeansModule.load_from_checkpoint(ROOT / "tests/fixtures/v1/model.ckpt")
    rows = np.load(ROOT / "tests/fixtures/v1/rows.npy")
    np.testing.assert_array_equal(module(rows), np.load(ROOT / "tests/fixtures/v1/labels.npy"))
    np.testing.assert_array_equal(module.centers, np.load(ROOT / "tests/fixtures/v1/centers.npy"))
    assert sorted(module.model.cluster_names) == ["0", "1", "2"]


@pytest.mark.parametrize("row", [0, 599])
def test_nan_from_a_users_loader_is_refused(row):
    rows = ROWS.clone()
    rows[row, 1] = torch.nan
    with pytest.raises(UserError, match="NaN"):
        stock_trainer().fit(KMeansModule(5, sample_size=100), DataLoader(rows, 50))


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_precisions_that_round_the_data_are_refused(precision):
    with pytest.raises(UserError, match="rounds the data"):
        stock_trainer(precision=precision).fit(KMeansModule(), DataLoader(ROWS, 50))


def test_a_model_too_large_for_memory_is_refused_before_it_is_made():
    with pytest.raises(UserError, match="over the limit"):
        KMeansModule(2**20).fitter.params.require_room(4096)


@pytest.mark.parametrize("loader", ["data module", "a loader of workers"])
def test_ordinary_use_raises_no_warning_and_leaves_the_filters_alone(loader, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.data_connector.suggested_max_num_workers", lambda _: 8)
    data = KMeansDataModule(ROWS) if loader == "data module" else DataLoader(ROWS, 300, num_workers=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module, filters = KMeansModule(5), list(warnings.filters)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, logger=CSVLogger(tmp_path)
        )
        for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
            run(module, data)
        assert warnings.filters == filters
    # The others are Lightning's use of torch, and advice on the user's own machine and loader.
    theirs = "LeafSpec|GPU available" + ("" if loader == "data module" else "|worker processes")
    assert not [warning.message for warning in caught if not re.search(theirs, str(warning.message))]


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
def test_the_estimator_makes_the_modules_steps(algorithm):
    rows, options = np.random.default_rng(0).random((5000, 4)), {"algorithm": algorithm, "sample_size": 100}
    module = KMeansModule(9, seed=3, **options)
    stock_trainer(max_epochs=6).fit(module, KMeansDataModule(rows))
    assert torch.equal(KMeans(9, max_iter=6, random_state=3, **options).fit(rows).module_.centers, module.centers)


def test_a_data_module_is_the_same_after_another_model_has_used_it():
    frame, narrow, wide = pd.DataFrame(ROWS.numpy(), columns=list("abc")), KMeansModule(5), KMeansModule(5)
    stock_trainer().fit(narrow, KMeansDataModule(frame[["c", "a"]]))
    stock_trainer().predict(narrow, data := KMeansDataModule(frame))
    stock_trainer().fit(wide, data)
    assert wide.model.columns == list("abc") and wide.centers.shape == (5, 3)


def test_predict_fills_with_the_models_mean_whatever_the_data_module_has_seen():
    module, new = KMeansModule(2), KMeansDataModule([[100.0], [101.0], [np.nan]], missing="mean")
    stock_trainer().fit(module, KMeansDataModule([[0.0], [1], [2], [np.nan], [100]], missing="mean"))
    stock_trainer().fit(KMeansModule(2), new)
    assert torch.equal(stock_trainer().predict(module, new)[0], module([[100.0], [101], [25.75]]))


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_other_frames_are_matched_by_name_too(library):
    make = getattr(pytest.importorskip(library), "table" if library == "pyarrow" else "DataFrame")
    columns, module = dict(zip("abc", ROWS.T.numpy(), strict=True)), KMeansModule(5)
    stock_trainer().fit(module, KMeansDataModule(make(columns)))
    reordered = make({name: columns[name] for name in "cab"})
    assert torch.equal(module(reordered), module(ROWS))
    assert torch.equal(torch.cat(stock_trainer().predict(module, KMeansDataModule(reordered))), module(ROWS))
    with pytest.raises(ValueError, match="same order"):  # as scikit-learn's estimators do
        KMeans(5, random_state=0).fit(make(columns)).predict(reordered)


def test_rows_edited_between_two_fits_are_surveyed_again():
    data = KMeansDataModule(rows := ROWS.clone(), scale="standard")
    stock_trainer().fit(KMeansModule(5), data)
    rows *= 100
    stock_trainer().fit(module := KMeansModule(5), data)
    torch.testing.assert_close(module.model.scaler.deviation, rows.std(0, correction=0))


def test_the_estimators_module_knows_a_frames_names():
    model = KMeans(5, random_state=0).fit(frame := pd.DataFrame(ROWS.numpy(), columns=list("abc")))
    np.testing.assert_array_equal(model.module_(frame[list("cab")]), model.labels_)

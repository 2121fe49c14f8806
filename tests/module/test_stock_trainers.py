"""The module with Lightning's own loggers, callbacks, flags and command line."""

import copy
import warnings
from datetime import timedelta

import lightning
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, SubsetRandomSampler, TensorDataset

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.errors import UserError
from kmeans_lit.lightning.gathering import Gathering, gathering
from tests.support import blobs, brute_force, inertia, stock_trainer

ROWS, TRUTH = (torch.from_numpy(part) for part in blobs(2000, 3, 5, spread=3))
ROWS = ROWS.float()
LOADER = DataLoader(ROWS, 100)


class Theirs(lightning.LightningDataModule):
    def __init__(self, seed=7):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(TensorDataset(ROWS, TRUTH), 100)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return x + 1000, y


def logged_options(module, data, folder):
    stock_trainer(max_epochs=1, logger=(logger := CSVLogger(folder))).fit(module, data)
    return yaml.safe_load((folder / logger.log_dir / "hparams.yaml").read_text())


def test_a_logger_gets_the_hyperparameters(tmp_path):
    logged = logged_options(KMeansModule(np.int64(3), init=ROWS[:3], seed=4), LOADER, tmp_path)
    assert logged.items() >= {"k": 3, "seed": 4, "init": "given", "distance": "euclidean"}.items()
    assert logged_options(KMeansModule(3), Theirs(), tmp_path).items() >= {"k": 3, "seed": 7, "model.seed": 0}.items()


def test_lightnings_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["cli"])
    np.save("rows.npy", ROWS)
    options = ["--model.k=5", "--model.routing=off", "--data.path=rows.npy", "--data.holdout=0.1"]
    cli = LightningCLI(KMeansModule, KMeansDataModule, args=["fit", *options, "--trainer.accelerator=cpu"])
    held_out = ROWS[cli.datamodule.dataset().held_out(np.arange(2000))]
    expected = pytest.approx(inertia(held_out, cli.model.centers), rel=1e-5)
    assert len(held_out) == 200 and float(cli.trainer.callback_metrics["val_inertia"]) == expected
    config, saved = next(tmp_path.rglob("config.yaml")), next(tmp_path.rglob("*.ckpt"))
    again = LightningCLI(KMeansModule, KMeansDataModule, args=["test", f"--config={config}", f"--ckpt_path={saved}"])
    assert float(again.trainer.callback_metrics["test_inertia"]) == expected
    assert torch.equal(KMeansModule.load_from_checkpoint(saved).centers, cli.model.centers)


@pytest.mark.parametrize(("interval", "options"), [(0.5, {"k": 5}), (1, {"k": 120}), (0.5, {"k": 4, "levels": 2})])
def test_validation_before_the_sample_is_full_has_scores_and_changes_nothing(interval, options):
    loader, (watched, alone) = DataLoader(ROWS[::5], 100), (KMeansModule(**options) for _ in range(2))
    stopper = EarlyStopping("val_inertia", patience=99)
    stock_trainer(max_epochs=2, val_check_interval=interval, callbacks=[stopper]).fit(watched, loader, loader)
    stock_trainer(max_epochs=2).fit(alone, loader)
    assert stopper.best_score.isfinite() and torch.equal(watched.centers, alone.centers)


def test_a_checkpoint_before_the_sample_is_full_has_centers(tmp_path):
    saver, cut = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=15, save_top_k=-1), KMeansModule(5)
    stock_trainer(callbacks=[saver], enable_checkpointing=True).fit(KMeansModule(5), LOADER)
    stock_trainer(max_steps=15).fit(cut, LOADER)
    assert torch.equal(KMeansModule.load_from_checkpoint(tmp_path / "step=15.ckpt").centers, cut.centers)


@pytest.mark.parametrize("limit", [{}, {"max_epochs": 1}, {"max_steps": 7}], ids=str)
@pytest.mark.parametrize("period", [2, 50])
def test_the_last_model_is_validated(period, limit, tmp_path):
    saver, module = ModelCheckpoint(tmp_path, monitor="val_inertia"), KMeansModule(5)
    trainer = stock_trainer(check_val_every_n_epoch=period, callbacks=[saver], enable_checkpointing=True, **limit)
    trainer.fit(module, LOADER, LOADER)
    best = KMeansModule.load_from_checkpoint(saver.best_model_path)
    assert float(saver.best_model_score) == pytest.approx(inertia(ROWS, module.centers), rel=1e-5)
    assert inertia(ROWS, best.centers) == pytest.approx(inertia(ROWS, module.centers), rel=1e-5)
    assert trainer.check_val_every_n_epoch == period


def test_a_plain_loader_goes_on_in_the_middle_of_its_only_epoch(tmp_path):
    saver, (whole, resumed) = ModelCheckpoint(tmp_path, every_n_train_steps=15), (KMeansModule(5) for _ in range(2))
    stock_trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(whole, LOADER)
    stock_trainer(max_epochs=1).fit(resumed, LOADER, ckpt_path=saver.best_model_path)
    assert inertia(ROWS, resumed.centers) == pytest.approx(inertia(ROWS, whole.centers), rel=1e-3)


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
def test_a_stream_that_is_shorter_than_it_says_still_ends_its_passes(algorithm):
    class Overstated(IterableDataset):
        def __len__(self):
            return 3000

        def __iter__(self):
            return iter(ROWS)

    module, trainer = KMeansModule(5, algorithm, sample_size=200, tol=0), stock_trainer(max_epochs=200)
    trainer.fit(module, DataLoader(Overstated(), 200))
    means = torch.stack([ROWS[module(ROWS) == cluster].mean(0) for cluster in range(5)])
    assert trainer.current_epoch < 200 and torch.allclose(module.centers.float(), means, atol=1e-4)


def test_a_limit_leaves_no_cluster_of_a_repeatable_stream_empty():
    rng = np.random.default_rng(2)
    rows, module = rng.lognormal(0, 2, (300, 2)), KMeansModule(40, "lloyd", init=30 * rng.normal(size=(40, 2)))

    class Unsized:
        def __iter__(self):
            return iter(np.split(rows, 3))

    stock_trainer(max_epochs=2).fit(module, Unsized())
    assert len(module(rows).unique()) == 40


@pytest.mark.parametrize(
    ("limit", "saving"),
    [
        ({"max_epochs": 1}, {}),
        ({"max_epochs": 1}, {"monitor": "val_inertia"}),
        ({"max_steps": 2}, {"every_n_train_steps": 2}),
        ({"max_time": timedelta(microseconds=1)}, {}),
    ],
    ids=str,
)
def test_the_checkpoint_and_the_score_at_a_limit_are_those_of_the_final_centers(limit, saving, tmp_path):
    rng, saver = np.random.default_rng(2), ModelCheckpoint(tmp_path, **saving)
    rows, module = rng.lognormal(0, 2, (300, 2)), KMeansModule(40, "lloyd", init=30 * rng.normal(size=(40, 2)))
    trainer = stock_trainer(callbacks=[saver], enable_checkpointing=True, **limit)
    trainer.fit(module, DataLoader(rows, 100), DataLoader(rows, 100))
    saved = KMeansModule.load_from_checkpoint(saver.best_model_path)
    assert len(saved(rows).unique()) == 40 and torch.equal(saved.centers, module.centers)
    assert float(trainer.callback_metrics["val_inertia"]) == pytest.approx(inertia(rows, module.centers), rel=1e-5)


class KeepsItsPlace:
    done = 0

    def __len__(self):
        return 20

    def __iter__(self):
        for batch in ROWS.split(100)[self.done :]:
            self.done = (self.done + 1) % 20
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("steps", [20, 37])
def test_a_loader_that_keeps_its_place_is_left_there_and_its_rest_is_not_taken_for_all(steps):
    start = ROWS[200::400]
    module, loader = KMeansModule(5, "lloyd", init=start, tol=0, relocate=False), KeepsItsPlace()
    stock_trainer(max_steps=steps).fit(module, loader)
    labels = brute_force(ROWS, start)[0]
    means = torch.stack([ROWS[labels == cluster].mean(0) for cluster in range(5)])
    assert loader.done == steps % 20 and torch.allclose(module.centers.float(), means, atol=1e-4)


def test_the_rows_and_their_weights_may_come_from_two_loaders():
    weights, module = 1.0 + TRUTH, KMeansModule(1)
    stock_trainer(max_epochs=2).fit(module, {"rows": LOADER, "weights": DataLoader(weights, 100)})
    np.testing.assert_allclose(module.centers[0], np.average(ROWS, 0, weights), atol=1e-4)


def test_a_batch_cannot_be_none():
    with pytest.raises(UserError, match="cannot be None"):
        stock_trainer().fit(KMeansModule(), iter([ROWS, None]))


def test_early_stopping_on_the_inertia_needs_no_whole_pass(tmp_path):
    trainer = stock_trainer(max_steps=7, callbacks=[EarlyStopping("inertia")])
    trainer.fit(KMeansModule(5, sample_size=200), LOADER)
    assert 0 < trainer.callback_metrics["inertia"] < torch.inf


STOCK = {
    "monitors": lambda: {"callbacks": [callbacks.LearningRateMonitor("step"), callbacks.ModelSummary()]},
    "timed checkpoints": lambda: {"callbacks": [ModelCheckpoint(train_time_interval=timedelta(0), save_last=True)]},
    "weights only": lambda: {"callbacks": [ModelCheckpoint(monitor="inertia", save_weights_only=True)]},
    "by steps": lambda: {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "by time": lambda: {"val_check_interval": timedelta(0)},
    "least epochs": lambda: {"min_epochs": 3, "max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
    "trial": lambda: {"fast_dev_run": True},
    "overfitting": lambda: {"overfit_batches": 2},
    "clipping": lambda: {"gradient_clip_val": 1, "precision": "64-true", "profiler": "simple"},
}


@pytest.mark.parametrize("own", [True, False], ids=["a loader", "the data module"])
@pytest.mark.parametrize("case", STOCK)
def test_stock_options_fit_without_a_warning(case, own, tmp_path):
    rows, module = ROWS[::4], KMeansModule(5)
    data = [DataLoader(rows, 100)] * 2 if own else [KMeansDataModule(rows, holdout=0.1, batch_size=100)]
    options = {"accelerator": "cpu", "max_epochs": 2, "default_root_dir": tmp_path, "logger": CSVLogger(tmp_path)}
    lightning.pytorch.trainer.connectors.data_connector.warning_cache.clear()  # which lets each through once
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*(LeafSpec|GPU available|many workers)")
        (trainer := lightning.Trainer(**options | STOCK[case]())).fit(module, *data)
    assert len(module(rows).unique()) == 5 and trainer.callback_metrics["val_inertia"] > 0
    for saved in tmp_path.rglob("*.ckpt"):
        assert KMeansModule.load_from_checkpoint(saved).centers.shape == (5, 3)


def test_a_data_modules_hooks_get_its_batches_in_every_read():
    stock_trainer(max_epochs=1).fit(module := KMeansModule(5), Theirs())
    assert module.centers.min() > 900 and len(module(ROWS + 1000).unique()) == 5


def test_a_network_gets_the_x_of_a_pair_and_a_function_the_pair(tmp_path):
    net, pairs = nn.Linear(3, 3), DataLoader(TensorDataset(ROWS, TRUTH), 100)
    features = net(ROWS).detach()
    for encoder in (net, net.forward, lambda batch: net(batch[0])):
        (trainer := stock_trainer()).fit(module := KMeansModule(1, encoder=encoder), pairs)
        torch.testing.assert_close(module.centers[0].float(), features.mean(0))
    trainer.save_checkpoint(saved := tmp_path / "model.ckpt")
    with pytest.raises(UserError, match="through an encoder"):
        stock_trainer().predict(KMeansModule.load_from_checkpoint(saved), pairs)


def test_a_checkpoint_cannot_name_what_builds_the_module(tmp_path):
    (trainer := stock_trainer(max_epochs=1)).fit(module := KMeansModule(2), LOADER)
    trainer.save_checkpoint(saved := tmp_path / "model.ckpt")
    (stored := torch.load(saved))["hyper_parameters"]["_instantiator"] = "builtins.isinstance"
    torch.save(stored, saved)
    assert torch.equal(KMeansModule.load_from_checkpoint(saved).centers, module.centers)


def test_a_refit_keeps_the_bounds():
    stock_trainer().fit(earlier := KMeansModule(3, distance="cosine", max_size=70), KMeansDataModule(ROWS[:200]))
    assert KMeansModule(init=earlier, min_size=9).hparams.items() >= {"min_size": 9, "max_size": 70}.items()


def agreement(classes, labels):
    accuracy = contingency_matrix(classes, labels).max(0).sum() / len(labels)
    return {"test_accuracy": accuracy, "test_adjusted_rand": adjusted_rand_score(classes, labels)}


@pytest.mark.parametrize("y", [TRUTH, TRUTH - 2, 10**9 * TRUTH[:, None], TRUTH.float(), TRUTH > 1])
def test_labels_give_an_accuracy_and_a_rand_index(y):
    (trainer := stock_trainer()).fit(module := KMeansModule(7), LOADER)
    (found,) = trainer.test(module, DataLoader(TensorDataset(ROWS, y), 300), verbose=False)
    expected = agreement(y.flatten(), brute_force(ROWS, module.centers)[0])
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert len(trainer.test(module, DataLoader(TensorDataset(ROWS, ROWS[:, 0]), 300), verbose=False)[0]) == 2


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_data_modules_labels_and_weights_do_too(holdout):
    table = np.column_stack([ROWS, TRUTH, weights := 1 + np.arange(2000) % 3])
    data, trainer = KMeansDataModule(table, label=3, weight=4, holdout=holdout), stock_trainer()
    trainer.fit(module := KMeansModule(7), data)
    (found,) = trainer.test(module, data, verbose=False)
    scored = np.arange(2000).repeat(weights * (data.dataset().held_out(np.arange(2000)) if holdout else 1))
    expected = agreement(TRUTH[scored], brute_force(ROWS[scored], module.centers)[0])
    assert {name: found[name] for name in expected} == pytest.approx(expected)


PAIRS = TensorDataset(ROWS.view(-1, 3, 1), TRUTH)
STACKS = StackDataset(rows=ROWS.numpy(), weights=TRUTH), StackDataset(PAIRS, TRUTH)


@pytest.mark.parametrize(
    "dataset",
    [ROWS, ROWS.numpy(), TRUTH, PAIRS, *STACKS, Subset(Subset(PAIRS, range(-1, -900, -1)), torch.arange(700))],
)
@pytest.mark.parametrize("order", [{}, {"shuffle": True, "drop_last": True}, {"sampler": torch.arange(5, 25)}])
def test_rows_in_memory_are_gathered_into_the_loaders_own_batches(dataset, order):
    order = {name: SubsetRandomSampler(value) if name == "sampler" else value for name, value in order.items()}
    loader, passes = DataLoader(dataset, 300, **order), []
    assert type(gathering(loader)) is Gathering and type(loader) is DataLoader
    for read in (loader, gathering(loader)):
        torch.manual_seed(0)
        passes.append([list(read), list(read), torch.rand(1)])
    torch.testing.assert_close(*passes, rtol=0, atol=0)


def test_so_are_those_of_a_mapped_file(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    loader = gathering(DataLoader(np.load(tmp_path / "rows.npy", mmap_mode="r"), 300))
    assert type(loader) is Gathering and torch.equal(torch.cat(list(loader)), ROWS)


def test_a_dataset_or_a_collation_of_the_users_own_is_left_alone():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    for loader in (DataLoader(Doubled(ROWS), 9), DataLoader(ROWS, 9, collate_fn=copy.copy), DataLoader(ROWS, None)):
        assert gathering(loader) is loader


@pytest.mark.parametrize("limit", [15, 0.75])
def test_a_limit_on_the_batches_leaves_out_no_end_of_sorted_rows(limit):
    rows = (np.repeat(10.0 * np.arange(8), 2500)[:, None] + np.random.default_rng(0).normal(size=(20_000, 2))).astype(
        "f4"
    )
    module = KMeansModule(8, sample_size=500)
    stock_trainer(limit_train_batches=limit).fit(module, KMeansDataModule(rows, batch_size=1000))
    assert inertia(rows, module.centers.numpy()) < 1.02 * 2 * len(rows)

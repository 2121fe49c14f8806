"""A user's own loaders on several real processes and workers."""

import json
import warnings
from pathlib import Path

import lightning
import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import adjusted_rand_score
from torch import distributed
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    get_worker_info,
)

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.errors import UserError
from kmeans_lit.lightning import shares
from kmeans_lit.parallel.distributed import World
from tests.processes import finish
from tests.support import blobs, brute_force, inertia, stock_trainer

FIVE = torch.tensor([[500.0], [0], [1], [100], [101]])
ROWS, TRUTH = (torch.from_numpy(part) for part in blobs(203, 3, 4, spread=4))
ALIKE_AT_FIRST = torch.cat([torch.zeros(36, 3), ROWS])


class Stream(IterableDataset):
    """Reads every so many of its shards, as WebDataset does, or all of them."""

    def __init__(self, rows, shards=None):
        self.rows, self.shards = rows, shards

    def __iter__(self):
        if self.shards is None:
            return iter(self.rows)
        shards = self.rows.tensor_split(self.shards)[distributed.get_rank() :: distributed.get_world_size()]
        rows = [row for shard in shards for row in shard]
        return iter(rows[worker.id :: worker.num_workers] if (worker := get_worker_info()) else rows)


class Sized(Stream):
    def __len__(self):
        return len(self.rows)


class SizedShare(Stream):
    def __len__(self):
        return len(list(iter(self)))


class Resumable:
    def __init__(self):
        self.batches, self.done = list(DataLoader(Stream(ROWS, 5), 10)), 0

    def __iter__(self):
        while self.done < len(self.batches):
            self.done += 1
            yield self.batches[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done, "rank": distributed.get_rank()}

    def load_state_dict(self, state):
        assert state["rank"] == distributed.get_rank()
        self.done = state["done"]


def by_rank(rows):
    return rows[distributed.get_rank() :: distributed.get_world_size()]


def own_batches():
    return DataLoader(ROWS, batch_sampler=BatchSampler(DistributedSampler(ROWS), 101, False))


# The rows, a loader of them, and whether Lightning may add its sampler.
CASES = {
    "five rows": (FIVE, lambda: DataLoader(FIVE, 2), True),
    "one row": (FIVE[:1], lambda: DataLoader(FIVE[:1], 2), True),
    "shuffled": (ROWS, lambda: DataLoader(ROWS, 50, shuffle=True), True),
    "own sampler": (ROWS[:99], lambda: DataLoader(ROWS, 7, sampler=SubsetRandomSampler(range(99))), True),
    "own batch sampler": (ROWS, own_batches, False),
    "no sampler": (ROWS, lambda: DataLoader(ROWS, 50), False),
    "short stream read whole": (FIVE, lambda: DataLoader(Stream(FIVE), 2), True),
    "long stream read whole": (ROWS, lambda: DataLoader(Sized(ROWS), 10), True),
    "sparse read whole": (ROWS, lambda: DataLoader(Stream([ROWS.to_sparse()]), None), True),
    "ours, made alone": (ROWS, lambda: KMeansDataModule(ROWS, batch_size=50).predict_dataloader(), True),
    "five shards": (ROWS, lambda: DataLoader(Stream(ROWS, 5), 16), True),
    "one shard": (ROWS, lambda: DataLoader(Stream(ROWS, 1), 64), True),
    "the length of all shards": (ROWS, lambda: DataLoader(Sized(ROWS, 5), 32), True),
    "workers": (ROWS, lambda: DataLoader(SizedShare(ROWS, 5), 56, num_workers=2), True),
    "workers that read it whole": (ROWS, lambda: DataLoader(Sized(ROWS), 56, num_workers=2), True),
    "alike at first": (ALIKE_AT_FIRST, lambda: DataLoader(Stream(by_rank(ALIKE_AT_FIRST)), 4), True),
    "sparse shards": (ROWS, lambda: DataLoader(Stream([scipy.sparse.csr_array(by_rank(ROWS))]), None), True),
}


class Pairs(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(ROWS - 7, TRUTH), 101)

    val_dataloader = test_dataloader = train_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        x, y = batch
        return x + 7, y


def in_each_process(devices):
    def trainer(**options):
        return stock_trainer(devices=devices, strategy="ddp", **options)

    found = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for data in (KMeansDataModule(ROWS, holdout=0.1), Pairs()):
            module = KMeansModule(4, "lloyd", init=ROWS[::51], tol=0, encoder=None)
            (logging := trainer(logger=CSVLogger("logs"))).fit(module, data)
            found["pairs"] = [module.centers.tolist(), *logging.test(module, data, verbose=False)]
    found["warnings"] = [str(warning.message) for warning in caught]
    torch.manual_seed(rank := distributed.get_rank())

    for name, (_, loader, adds) in CASES.items():
        module, fitting = KMeansModule(1), trainer(use_distributed_sampler=adds, max_epochs=2)
        fitting.fit(module, loader(), loader())
        scores = dict(fitting.callback_metrics) | fitting.test(module, loader(), verbose=False)[0]
        found[name] = [module.centers.tolist(), {key: float(score) for key, score in scores.items()}]

    module = KMeansModule(8, sample_size=40, encoder=torch.nn.Identity())
    trainer().fit(module, DataLoader(Sized(ROWS[torch.arange(203) * 50 % 203], 5), 8))
    found["small steps"] = module.centers.tolist()

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    options = {"k": 4, "algorithm": "lloyd", "init": ROWS[::51], "tol": 0}
    trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(KMeansModule(**options), Resumable())
    trainer().fit(module := KMeansModule(**options), Resumable(), ckpt_path="saved/step=3.ckpt")
    found["resumed"] = module.centers.tolist()

    with pytest.raises(UserError, match="read the same rows"):
        trainer().fit(KMeansModule(1), DataLoader(Stream(ROWS[torch.randperm(203)]), 50))
    Path(f"{rank}.json").write_text(json.dumps(found))


@pytest.mark.parametrize("devices", [2, 3])
def test_every_row_counts_once(devices, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("user.py").write_text(f"from tests.module.test_shares import in_each_process\nin_each_process({devices})")
    finish(start("user.py", f"trainer.devices={devices}"))
    lloyd = sklearn.cluster.KMeans(4, init=ROWS[::51], tol=0).fit(ROWS)
    for rank in range(devices):
        found = json.loads(Path(f"{rank}.json").read_text())
        for name, (rows, _, _) in CASES.items():
            (centers, scores), mean = found[name], rows.double().mean(0, keepdim=True)
            np.testing.assert_allclose(centers, mean, atol=1e-4, err_msg=name)
            for score in ("inertia", "val_inertia", "test_inertia"):
                assert scores[score] == pytest.approx(inertia(rows, mean), rel=1e-5), (name, score)
        centers, scores = found["pairs"]
        np.testing.assert_allclose([centers, found["resumed"]], [lloyd.cluster_centers_] * 2, atol=1e-4)
        assert scores["test_adjusted_rand"] == pytest.approx(adjusted_rand_score(TRUTH, lloyd.labels_))
        labels = brute_force(ROWS, found["small steps"])[0]
        means = [ROWS[labels == cluster].mean(0) for cluster in range(8)]
        assert inertia(ROWS, found["small steps"]) == pytest.approx(inertia(ROWS, torch.stack(means)), rel=1e-3)
        theirs = ("LeafSpec", "GPU available", "many workers")
        assert not [message for message in found["warnings"] if not any(words in message for words in theirs)]


class ByWorker(IterableDataset):
    def __init__(self, *parts):
        self.parts = parts

    def __iter__(self):
        return iter(self.parts[get_worker_info().id])


ZEROS = torch.zeros(10, 3, dtype=ROWS.dtype)
WORKERS = {
    "read whole": (Stream(ROWS), ROWS),
    "read whole, with a length": (Sized(ROWS), ROWS),
    "alike at first": (ByWorker(torch.cat([ZEROS, ROWS[:99]]), torch.cat([ZEROS, ROWS[99:]])), [ZEROS, ZEROS, ROWS]),
    "alike but for the end": (ByWorker(torch.cat([ZEROS, ROWS[:3]]), ZEROS), [ZEROS, ZEROS, ROWS[:3]]),
}


@pytest.mark.parametrize("case", WORKERS)
def test_every_row_counts_once_whatever_the_workers_read(case):
    stream, rows = WORKERS[case]
    rows, loader = torch.vstack(list(rows)), DataLoader(stream, 5, num_workers=2)
    (trainer := stock_trainer(max_epochs=2)).fit(module := KMeansModule(1), loader, loader)
    np.testing.assert_allclose(module.centers, mean := rows.mean(0, keepdim=True), atol=1e-4)
    for score in ("inertia", "val_inertia"):
        assert float(trainer.callback_metrics[score]) == pytest.approx(inertia(rows, mean), rel=1e-5)


@pytest.mark.parametrize("other", [ROWS.flip(0), ROWS[:190]], ids=["in another order", "alike for long"])
def test_workers_whose_copies_cannot_be_left_out_are_refused(other):
    with pytest.raises(UserError, match="get_worker_info"):
        stock_trainer().fit(KMeansModule(1), DataLoader(ByWorker(ROWS, other), 10, num_workers=2))


def test_an_endless_stream_is_not_checked_for_ever(monkeypatch):
    summed = []
    monkeypatch.setattr(shares, "SUMMED", 20)
    monkeypatch.setattr(shares, "checksum", lambda batch: summed.append(batch) or batch + 1)
    share = shares.Share(range(1000), World(), None, workers=2, distinct=False)
    assert list(share) == list(range(1000)) and max(summed) < 30

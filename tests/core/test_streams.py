"""One pass over rows that come sorted or drift, against MiniBatchKMeans on the same chunks."""

from itertools import count

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.cluster import MiniBatchKMeans
from torch.utils.data import DataLoader, IterableDataset

from kmeans_lit import KMeans, KMeansModule
from kmeans_lit.core.batch import Batch
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.errors import UserError
from tests.support import blobs, inertia, stock_trainer

SHUFFLED = np.random.default_rng(0).permutation(blobs(12_000, 8, 10)[0])
STREAMS = {
    "sorted": (blobs(12_000, 8, 20)[0], 20),
    "sorted, several clusters to a chunk": (blobs(12_000, 16, 120)[0], 120),
    "sorted, with more centers than clusters": (blobs(12_000, 8, 6)[0], 24),
    "one cloud on the move": (
        np.random.default_rng(0).normal(size=(12_000, 8)) + np.linspace(0, 60, 12_000)[:, None],
        15,
    ),
    "all clusters on the move": (SHUFFLED + np.linspace(0, 10, 12_000)[:, None], 30),
}


def fed(model, chunks):
    for chunk in chunks:
        model.partial_fit(chunk)
    return model


@pytest.mark.parametrize("name", STREAMS)
def test_one_pass_comes_near_a_whole_fit(name):
    rows, k = STREAMS[name]
    chunks, module = np.split(rows, 24), KMeansModule(k, sample_size=1000)
    stock_trainer(max_epochs=1).fit(module, (torch.from_numpy(chunk) for chunk in chunks))
    theirs = inertia(rows, fed(MiniBatchKMeans(k, random_state=0), chunks).cluster_centers_)
    for centers in (module.centers, fed(KMeans(k, random_state=0), chunks).cluster_centers_):
        assert inertia(rows, centers) < min(theirs, 1.2 * KMeans(k, random_state=0).fit(rows).inertia_)


def test_a_second_epoch_of_a_sorted_loader_only_gains():
    (rows, k), found = STREAMS["sorted, with more centers than clusters"], []
    for epochs in (1, 2, 3):
        module = KMeansModule(k, sample_size=1000)
        stock_trainer(max_epochs=epochs).fit(module, DataLoader(torch.from_numpy(rows).split(500), None))
        found.append(inertia(rows, module.centers))
    assert found == sorted(found, reverse=True)


def test_a_steady_stream_goes_on_forgetting():
    assert type(fed(KMeans(10, random_state=0), np.split(SHUFFLED, 60)).module_.model.state.method) is MiniBatch


def test_rows_after_a_fit_get_a_center_and_the_fitted_ones_keep_theirs():
    rows = blobs(3000, 4, 6, spread=0.3)[0]
    model = fed(KMeans(6, random_state=0).fit(rows[:2000]), np.split(rows[2000:], 10))
    assert inertia(rows, model.cluster_centers_) == pytest.approx(KMeans(6).fit(rows).inertia_, rel=1e-3)


def test_an_endless_stream_cut_into_epochs_keeps_the_centers_of_earlier_ones():
    rows, k = STREAMS["sorted"]
    chunks, module = iter(torch.from_numpy(rows).split(200)), KMeansModule(k, sample_size=400)

    class Endless(IterableDataset):
        def __iter__(self):
            return (next(chunks, torch.from_numpy(rows[-200:])) for _ in count())

    stock_trainer(max_epochs=6, limit_train_batches=10).fit(module, DataLoader(Endless(), None))
    assert inertia(rows, module.centers) < 1.2 * KMeans(k, random_state=0).fit(rows).inertia_


def test_routing_follows_a_sorted_stream():
    rows = blobs(20_000, 16, 200)[0].astype(np.float32)
    routed, exact = (fed(KMeans(1100, routing=how, random_state=0), np.split(rows, 10)) for how in ("auto", "off"))
    assert inertia(rows, routed.cluster_centers_) < 1.05 * inertia(rows, exact.cluster_centers_)


class Resumable:
    def __init__(self, chunks):
        self.chunks, self.done = chunks, 0

    def __len__(self):
        return len(self.chunks)

    def __iter__(self):
        for chunk in self.chunks[self.done :]:
            self.done = (self.done + 1) % len(self)
            yield chunk

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


@pytest.mark.parametrize("step", [3, 14])
def test_a_stream_resumes_to_the_same_bits_before_and_after_its_sample_is_full(tmp_path, step):
    chunks = torch.from_numpy(STREAMS["sorted"][0]).split(500)
    whole, resumed = (KMeansModule(20, sample_size=3000) for _ in range(2))
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    stock_trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(whole, Resumable(chunks))
    stock_trainer(max_epochs=1).fit(resumed, Resumable(chunks), ckpt_path=tmp_path / f"step={step}.ckpt")
    assert torch.equal(resumed.centers, whole.centers)


def test_a_cluster_with_no_row_yet_has_no_variance():
    rng, model = np.random.default_rng(0), KMeans(3, random_state=0).partial_fit(np.zeros((12, 3)))
    assert np.isfinite(fed(model, 1e10 * rng.normal(size=(3, 9, 3))).cluster_centers_).all()


def test_weights_beyond_float32():
    rows = np.ones((12, 3), np.float32)
    model = KMeans(1).partial_fit(rows).partial_fit(rows, sample_weight=np.full(12, 1e40))
    assert model.cluster_centers_.tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("options", [{"sample_size": 1000}, {"sample_size": 100, "parts": 2}], ids=["held", "parts"])
def test_a_refused_batch_changes_nothing(options):
    chunks = list(torch.from_numpy(SHUFFLED[:1500]).split(250))
    spared, tried = (KMeansModule(5, **options).fitter for _ in range(2))
    for number, chunk in enumerate(chunks):
        if number == 2:
            with pytest.raises(UserError, match="NaN"):
                tried.step(Batch(chunk.index_fill(1, torch.tensor(7), torch.nan)))
        spared.step(Batch(chunk))
        tried.step(Batch(chunk))
    assert torch.equal(tried.model.centers, spared.model.centers)


def test_later_levels_learn_from_what_the_last_batch_of_a_sorted_stream_leaves():
    rows, module = (
        torch.from_numpy(100 * blobs(1600, 4, 8, spread=0.005)[0]),
        KMeansModule(8, levels=2, sample_size=200),
    )
    stock_trainer(max_epochs=1).fit(module, DataLoader(rows.split(200), None))
    assert module.centers[1].std(0).max() < 3


def test_a_resumed_fit_ends_when_its_generator_is_used_up(tmp_path):
    chunks, saver = torch.from_numpy(SHUFFLED).split(2000), ModelCheckpoint(tmp_path, every_n_train_steps=4)
    first = stock_trainer(max_steps=4, callbacks=[saver], enable_checkpointing=True)
    first.fit(KMeansModule(10, sample_size=100), iter(chunks))
    again = stock_trainer(max_epochs=50)
    again.fit(KMeansModule(10, sample_size=100), iter(chunks), ckpt_path=saver.best_model_path)
    assert again.current_epoch <= 3


def test_a_steady_stream_of_directions_is_not_taken_to_drift():
    rows, model = np.random.default_rng(0).normal(size=(40_000, 64)), KMeans(20, distance="cosine", random_state=0)
    for chunk in np.split(rows, 8):
        model.partial_fit(chunk)
    assert not model.module_.model.state.method.rows_drift

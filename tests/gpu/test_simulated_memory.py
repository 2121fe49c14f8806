"""What a fit copies to a simulated CUDA device, and what it leaves there."""

import gc
import pickle
from contextlib import nullcontext
from unittest.mock import Mock

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy.spatial.distance import cdist

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule, MiniBatchKMeans, Quantizer
from kmeans_lit.config import DataConfig, ModelConfig, TrainConfig
from kmeans_lit.data import dataset, first_read
from kmeans_lit.errors import UserError
from kmeans_lit.io import matrix
from kmeans_lit.runs import jobs
from tests.gpu.simulated_cuda import CUDA, on_the_card, simulated_cuda
from tests.support import blobs, brute_force, greedy_codes, stock_trainer, train

ROWS = np.random.default_rng(0).permutation(blobs(2400, 16, 5)[0]).astype(np.float32)
PICTURED = 50  # rows, which go to the host for the report and are labelled once more
SCALARS = 256  # bytes: the module's parameter, and what Lightning keeps of logged figures


class Watching(lightning.Callback):
    def __init__(self, card, fail_in_epoch=None):
        self.card, self.fail_in_epoch = card, fail_in_epoch

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.in_use = self.card.bytes_in_use()
        if trainer.current_epoch == self.fail_in_epoch:
            raise ZeroDivisionError


def rows_in(shapes):
    """Count the rows in these copies. The five centers, and their totals, are too few to be taken for rows."""
    return sum(shape[0] for shape in shapes if shape[1:] == ROWS.shape[1:] and shape[0] > 5)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr("kmeans_lit.runs.results.plan.VIEW_ROWS", PICTURED)
    gc.disable()  # memory must not wait for a collection
    try:
        with simulated_cuda() as card:
            yield card
    finally:
        gc.enable()


@pytest.fixture
def command(card, tmp_path, monkeypatch):
    """Return a function that runs the train command's job on the card, from a file that it reads in several chunks."""
    make = lightning.Trainer
    monkeypatch.setattr(lightning, "Trainer", lambda **options: make(**options | on_the_card()))
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)
    monkeypatch.setattr(first_read, "CHUNK_CELLS", 2**14)

    def run(rows=ROWS, k=5, **data):
        model = {"kernel": "torch", "sample_size": 20}
        return train(tmp_path / "out", {"path": rows, "batch_size": 300} | data, model, {"max_epochs": 2}, k=k)

    return run


@pytest.fixture
def on_card(card, monkeypatch):
    """Return the rows as a CUDA tensor, with no copy counted yet."""
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    rows = torch.from_numpy(ROWS).to(CUDA)
    card.sent.clear()
    return rows


def parts(data=ROWS, callbacks=(), **options):
    trainer = stock_trainer(max_epochs=2, callbacks=list(callbacks), limit_val_batches=0, **on_the_card())
    return trainer, KMeansModule(5, kernel="torch", sample_size=20), KMeansDataModule(data, batch_size=300, **options)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("stored", ["memory", "file", "shards"])
def test_a_batch_goes_to_the_device_from_the_very_memory_it_was_read_into(card, stored, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)
    card.free_bytes = (1 + kept) * ROWS.nbytes
    for number, part in enumerate(np.split(ROWS, 3 if stored == "shards" else 1)):
        np.save(tmp_path / f"{number}.npy", part)
    trainer, module, data = parts(ROWS if stored == "memory" else tmp_path)
    filled, pinned_like = [], dataset.pinned_like
    # Holding a buffer also keeps its address from being used again.
    monkeypatch.setattr(dataset, "pinned_like", lambda *shape: filled.append(pinned_like(*shape)) or filled[-1])
    module.fills_empty_clusters = False
    trainer.fit(module, data)
    assert sum(map(len, filled)) == len(ROWS) * (1 if kept else 3)  # to check them, and for each epoch
    assert {rows.data_ptr() for rows in filled} <= set(card.uploads)
    assert not [place for place in card.waits if place.startswith("core/batch")]


@pytest.mark.parametrize("missing", ["error", "drop"])  # the rows whole, or else their batches
@pytest.mark.parametrize(("free", "kept"), [(3 * ROWS.nbytes, True), (ROWS.nbytes, False)])
def test_rows_are_kept_only_if_the_free_memory_has_room(card, free, kept, missing):
    card.free_bytes = free
    trainer, module, data = parts(callbacks=[watching := Watching(card)], missing=missing)
    trainer.fit(module, data)
    assert watching.in_use > ROWS.nbytes if kept else watching.in_use < ROWS.nbytes / 3


@pytest.mark.parametrize("missing", ["error", "drop"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_fit_frees_its_rows_and_buffers_however_it_ends(card, fails, missing):
    watching = Watching(card, 1 if fails else None)
    trainer, module, data = parts(callbacks=[watching], scale="standard", holdout=0.1, missing=missing)
    trainer.limit_val_batches = 1.0
    try:
        trainer.fit(module, data)
    except ZeroDivisionError:
        assert fails
    assert watching.in_use > 0.9 * ROWS.nbytes
    assert card.bytes_in_use() <= SCALARS and module.centers.shape == (5, 16)


@pytest.mark.parametrize("data", [{}, {"holdout": 0.2, "weight": np.arange(2400.0) % 3, "scale": "standard"}], ids=len)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_a_whole_command_uploads_each_row_once(card, command, tmp_path, dtype, data):
    summary = command(rows := ROWS.astype(dtype), **data)
    assert rows_in(card.sent) == len(ROWS) + PICTURED and rows_in(card.fetched) <= 3 * PICTURED
    if not data:
        labels, squares = brute_force(rows, np.load(tmp_path / "out/centers.npy"))
        np.testing.assert_array_equal(np.load(tmp_path / "out/labels.npy"), labels)
        assert summary["inertia"] == pytest.approx(squares.sum(), rel=1e-6)


@pytest.mark.parametrize("shards", [1, 3])
def test_a_file_of_bfloat16_stays_so_on_the_card_and_has_the_digest_of_the_cpu(card, tmp_path, monkeypatch, shards):
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)
    rows = torch.from_numpy(ROWS).bfloat16()
    for number, shard in enumerate(rows.chunk(shards)):
        torch.save(shard.clone(), tmp_path / f"{number}.pt")
    trainer, module, data = parts(tmp_path)
    data.keeps_rows = True
    trainer.fit(module, data)
    assert data.dataset().resident.dtype == torch.bfloat16 and torch.equal(data.dataset().resident.cpu(), rows)
    assert data.dataset().digest == KMeansDataModule(rows.float()).dataset(checked=True).digest


def test_the_card_names_the_place_of_a_missing_value(command):
    rows = ROWS.copy()
    rows[2000, 3] = np.nan
    with pytest.raises(UserError, match=r"NaN.*row 2000, column 3"):
        command(rows)


@pytest.mark.parametrize("crowded", [False, True])
def test_a_sweeps_job_finds_only_the_rows_on_the_device_if_it_has_room_beside_them(
    card, tmp_path, monkeypatch, crowded
):
    np.save(tmp_path / "rows.npy", ROWS)
    data, model, opened = DataConfig(path=str(tmp_path / "rows.npy")), ModelConfig(kernel="torch", sample_size=20), {}
    at_start, make = [], lightning.Trainer
    gauge = LambdaCallback(on_fit_start=lambda *_: at_start.append(card.bytes_in_use()))

    def on_card(callbacks, **options):
        return make(callbacks=[*callbacks, gauge], **options | on_the_card())

    monkeypatch.setattr(lightning, "Trainer", on_card)
    for k in (4, 5):
        trainer = {"enable_progress_bar": False, "max_epochs": 2}
        jobs.train(TrainConfig(out=str(tmp_path / str(k)), k=k, data=data, model=model, trainer=trainer), opened)
        card.free_bytes = ROWS.nbytes + 1000 if crowded else card.free_bytes
    assert at_start[0] <= SCALARS and 0 <= at_start[1] - (not crowded) * ROWS.nbytes <= SCALARS
    assert crowded or rows_in(card.sent) == len(ROWS) + 2 * PICTURED


def test_a_card_too_small_for_the_model_is_refused_before_the_first_read(card, command, monkeypatch):
    card.free_bytes = 5000
    monkeypatch.setattr(matrix.FileMatrix, "read", Mock(side_effect=AssertionError))
    with pytest.raises(UserError, match=r"k=20 centers .* on the GPU.* smaller k"):
        command(k=20)


def test_running_out_of_memory_names_the_options(command, on_card, monkeypatch):
    monkeypatch.setattr("kmeans_lit.core.fitter.Fitter.step", Mock(side_effect=torch.OutOfMemoryError("CUDA\nout")))
    with pytest.raises(UserError, match=r"^The GPU ran out of memory. Lower data.batch_size.*work.$"):
        command()
    with pytest.raises(UserError, match="Lower batch_size"):
        KMeans(5, sample_size=20).fit(on_card)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_cuda_tensor_never_leaves_the_card(card, on_card, dtype, distance):
    rows, weights = on_card.to(dtype), np.arange(2400) % 3
    model = KMeans(5, sample_size=20, distance=distance, random_state=0).fit(rows, sample_weight=weights)
    labels, distances, nearest = model.predict(rows), model.transform(rows), model.nearest(rows, 3)
    score = model.score(rows, sample_weight=weights)
    assert not rows_in(card.fetched + card.sent)
    true = cdist(rows.cpu().double(), model.cluster_centers_, distance)
    assert model.cluster_centers_.dtype == distances.dtype == (np.float64 if dtype == torch.float64 else np.float32)
    assert (labels == true.argmin(1)).all() and (labels == model.labels_).all() and model.n_features_in_ == 16
    np.testing.assert_allclose(distances, true, rtol=1e-6)
    np.testing.assert_array_equal(nearest[0], true.argsort(1)[:, :3])
    errors = 2 * true.min(1) if distance == "cosine" else true.min(1) ** 2
    assert model.inertia_ == -score == pytest.approx(weights @ errors)


def test_the_other_estimators_and_a_repair_take_a_cuda_tensor(on_card):
    quantizer = Quantizer(5, levels=2, sample_size=20, max_iter=2, random_state=0).fit(on_card)
    np.testing.assert_array_equal(quantizer.transform(on_card), greedy_codes(ROWS, quantizer.codebooks_, "levels")[0])
    for model in (
        MiniBatchKMeans(5, sample_size=20).partial_fit(on_card).partial_fit(on_card),
        MiniBatchKMeans(5, init=lambda rows, k, random_state: rows[:k], max_iter=1).fit(on_card),
        KMeans(5, init=ROWS[[0] * 5], max_iter=1).fit(on_card),
    ):
        np.testing.assert_array_equal(model.labels_, brute_force(ROWS, model.cluster_centers_)[0])
    assert len(set(model.labels_)) == 5
    for wrong, message in ((on_card / 0, "infinity"), (on_card[0], "2D"), (on_card[:, :3], "features")):
        with pytest.raises(ValueError, match=message):
            model.predict(wrong)


def test_an_estimator_uploads_an_array_once_for_all_its_restarts(card, on_card, monkeypatch):
    monkeypatch.setattr("kmeans_lit.estimator.inputs.choose_devices", lambda *_: [CUDA])
    KMeans(5, n_init=2, relocate=False, sample_size=20, max_iter=2).fit(ROWS)
    assert rows_in(card.sent) == len(ROWS) and not rows_in(card.fetched)


def test_a_model_on_the_device_pickles_no_cuda_tensor(card):
    trainer, module, data = parts(scale="standard")
    trainer.fit(module, data)
    labels = module.to(CUDA)(ROWS).cpu()
    fitter = pickle.loads(pickle.dumps(module.fitter))  # the simulation refuses to pickle its tensors
    assert module.fitter.model.device == CUDA and torch.equal(fitter.model.predict(torch.from_numpy(ROWS)), labels)


def test_a_checkpoint_mapped_to_the_device_leaves_the_scaling_on_the_cpu(card, tmp_path):
    trainer, module, data = parts(scale="standard")
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = KMeansModule.load_from_checkpoint(tmp_path / "model.ckpt", map_location="cuda:0", tol=0.5)
    assert loaded.model.device == CUDA and loaded.model.scaler.mean.is_cpu and loaded.hparams.tol == 0.5
    assert torch.equal(loaded.centers, module.centers) and torch.equal(loaded(ROWS).cpu(), module(ROWS))

"""A config's own DataModule and encoder. Their rows are written out once, and then clustered as any file is."""

import filecmp
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any, cast

import lightning
import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from kmeans_lit.config import PredictConfig, TrainConfig, names_a_column
from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.devices import CPU, computing_device
from kmeans_lit.data.user_values import classes_in
from kmeans_lit.errors import UserError
from kmeans_lit.io.arrays import encode_labels, with_side_arrays
from kmeans_lit.io.matrix import ArrayMatrix, FileMatrix, in_blocks
from kmeans_lit.io.source import Source
from kmeans_lit.kernels.sparse import dense
from kmeans_lit.lightning.datamodule import KMeansDataModule
from kmeans_lit.lightning.encoder import Encoder
from kmeans_lit.lightning.shares import checksum
from kmeans_lit.lightning.trainer import shows_progress
from kmeans_lit.parallel.distributed import World
from kmeans_lit.progress import tracked
from kmeans_lit.runs.folder.bucket import scratch_folder
from kmeans_lit.runs.tracking import build

ENCODED_CELLS = 2**18  # of a file, in one batch
MOST_CLASSES = 1000  # a y with more values is taken for an index or an amount


class EncodedData(KMeansDataModule):
    """The training rows, beside those of the user's other two loaders."""

    held_out: KMeansDataModule | None = None
    to_label: KMeansDataModule | None = None  # unless they are the training rows

    def val_dataloader(self) -> Any:
        if self.held_out is None:
            return super().val_dataloader()
        self.held_out.trainer = self.trainer
        return self.held_out.predict_dataloader()


def open_data(config: TrainConfig | PredictConfig, trainer: lightning.Trainer) -> KMeansDataModule:
    """Return the command's input. All processes must call this."""
    if config.datamodule or config.encoder:
        lightning.seed_everything(0, verbose=False)  # every job and every process must get the same rows
    own = config.datamodule
    data = build("data", own, lightning.LightningDataModule) if own else KMeansDataModule(**asdict(config.data))
    if not isinstance(data, KMeansDataModule):
        return _from_loaders(data, config, _Writer(trainer, config))
    if config.encoder is None:
        return data
    source = data.dataset().source
    blocks = (
        dense(as_tensor(block)).to(torch.float32, copy=True) for block in in_blocks(source.features, ENCODED_CELLS)
    )
    encoded = _Writer(trainer, config).write(blocks, data, "data.path")
    if encoded.features.shape[0] != source.features.shape[0]:
        raise UserError("model.encoder must give one row for each row of a file.")
    kept = {name: getattr(source, name) for name in ("labels", "classes", "weights", "own", "files")}
    return KMeansDataModule(replace(encoded, **kept), **asdict(data.config))


def _from_loaders(data: Any, config: TrainConfig | PredictConfig, writer: "_Writer") -> EncodedData:
    if names_a_column(config.data.label) or names_a_column(config.data.weight):
        raise UserError("A DataModule has no columns. Give data.label and data.weight as .npy files.")
    data.trainer = trainer = writer.trainer
    with writer.world.failing_together():
        if trainer.is_global_zero or (trainer.local_rank == 0 and data.prepare_data_per_node):
            data.prepare_data()
    fits, predicts = isinstance(config, TrainConfig), is_overridden("predict_dataloader", data)
    train = val = predict = None
    if fits or not predicts:
        data.setup("fit")
        train = writer.write(_in_order(data.train_dataloader()), data, "train_dataloader")
        validates = fits and not config.data.holdout and is_overridden("val_dataloader", data)
        if validates and (loader := data.val_dataloader()) not in (None, []):
            val = writer.write(_in_order(loader), data, "val_dataloader")
        data.teardown("fit")
    if predicts:
        data.setup("predict")
        predict = writer.write(data.predict_dataloader(), data, "predict_dataloader")
        data.teardown("predict")
    encoded = EncodedData(with_side_arrays(cast(Source, train or predict), config.data), **asdict(config.data))
    encoded.held_out = KMeansDataModule(val, missing=config.data.missing) if val else None
    if train and predict and not filecmp.cmp(train.files[0], predict.files[0], shallow=False):
        encoded.to_label = KMeansDataModule(predict, missing=config.data.missing)
    return encoded


def _in_order(loader: Any) -> Iterable:
    """Return a loader that gives each of the same samples once, in the order of their data set."""
    if isinstance(loader, list | tuple) and all(isinstance(part, DataLoader) for part in loader):
        return chain.from_iterable(map(_in_order, loader))
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    order: Iterable = sorted(sampler)
    if isinstance(sampler, DistributedSampler) or order != sorted(sampler):  # a share or a draw, and not a split
        order = range(len(loader.dataset))  # type: ignore[arg-type]
    size = loader.batch_size or (len(next(iter(loader.batch_sampler))) if loader.batch_sampler else None)
    kept = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
    return DataLoader(loader.dataset, size, sampler=order, **kept)


class _Writer:
    """Every process reads all batches and writes all rows, and they take turns to encode."""

    def __init__(self, trainer: lightning.Trainer, config: TrainConfig | PredictConfig) -> None:
        self.trainer, self.world, self.takes_y = trainer, World.of(trainer), not config.gives("data.label")
        self.encode = config.encoder and Encoder(build("model.encoder", config.encoder, Callable))
        if trainer.strategy.launcher:
            trainer.strategy.launcher.launch(trainer.strategy.setup_environment)

    def write(self, loader: Iterable, data: lightning.LightningDataModule, name: str) -> Source:
        file = (kept := ExitStack()).enter_context(scratch_folder()) / "rows"
        weights, ys, last = [], [], None
        with file.open("wb") as written:
            for batch in self._encoded(tracked("Encoding", loader, shows_progress(self.trainer)), data, name):
                rows = batch.rows.numpy()
                if last is not None and (rows.shape[1], rows.dtype) != (last.shape[1], last.dtype):
                    raise UserError(f"The batches of {name} differ in width or type. Give model.encoder to even them.")
                written.write((last := rows).tobytes())
                weights.append(batch.weights_or_ones().numpy())
                ys.append(batch.classes)
        if last is None:
            raise UserError(f"{name} gives no rows.")
        column = np.concatenate(weights)[:, None]
        features = FileMatrix(file, (len(column), last.shape[1]), last.dtype)
        weakref.finalize(features, kept.close)
        source = Source(features, weights=None if (column == 1).all() else ArrayMatrix(column), files=[file])
        if any(y is None for y in ys) or len((y := torch.cat(cast(list, ys))).unique()) > MOST_CLASSES:
            return source
        labels, classes = encode_labels(ArrayMatrix(y.numpy()), 1, progress=False)
        return replace(source, labels=labels, classes=classes)

    def _encoded(self, loader: Iterable, data: lightning.LightningDataModule, name: str) -> Iterator[Batch]:
        batches, world = iter(loader), self.world
        while turn := list(islice(batches, world.size)):
            if world.size > 1 and len(set(world.all_gather(checksum(turn[0])))) > 1:
                raise UserError(f"{name} gives each process other rows. Let it give all, or set trainer.devices=1.")
            mine = self._rows_of(turn[world.rank], data) if world.rank < len(turn) else None
            yield from filter(None, world.all_gather(mine))

    def _rows_of(self, batch: Any, data: lightning.LightningDataModule) -> Batch:
        device = computing_device(self.trainer.strategy.root_device)
        batch = data.transfer_batch_to_device(data.on_before_batch_transfer(batch, 0), device, 0)
        with self.trainer.precision_plugin.forward_context():
            batch = data.on_after_batch_transfer(batch, 0)
            found = self.encode(batch, device) if self.encode else Batch.of(batch)
        rows = dense(found.rows).cpu()
        encoded = Batch(rows.float() if rows.dtype == torch.bfloat16 else rows, found.to(CPU).weights)
        if self.takes_y and classes_in(batch, len(rows)) is not None:
            encoded.classes = as_tensor(batch[1]).to(CPU, torch.int64, copy=True).view(-1, 1)
        return encoded

"""Label every row with the final centers, write the labels in input order, and score them."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import lightning
import numpy as np
import torch
from torch import Tensor

from kmeans_lit.data.batch import Batch
from kmeans_lit.data.datamodule import KMeansDataModule
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import totals_device
from kmeans_lit.metrics import CalinskiHarabasz, Contingency, DaviesBouldin, Inertia, Representatives
from kmeans_lit.module import KMeansModule
from kmeans_lit.progress import progress_bar
from kmeans_lit.training.files import writing_to

OUTPUTS = ("labels.npy", "distances.npy")
MOST_CONTINGENCY_CELLS = 2**27
SPOOLED_BYTES = 2**24
READ_BACK_ROWS = 2**18


def check_classes(k: int, classes: list[str]) -> None:
    if k * len(classes) > MOST_CONTINGENCY_CELLS:
        raise UserError(f"k={k:,} times {len(classes):,} labels is too many to score. Leave data.label out.")


class Labeller(lightning.LightningModule):
    """Two runs of Lightning's predict loop: "Labelling", and "Scoring", which needs the clusters' means."""

    def __init__(self, module: KMeansModule, data: KMeansDataModule, folder: Path) -> None:
        super().__init__()
        self.module, self.data, self.folder = module, data, folder
        self.schema, self.stage = module.schema, "Labelling"
        self.results: dict[str, Any] = {"rows_dropped": 0, "rows_held_out": 0}
        self._scores: dict[str, Any] = {}  # not submodules, which Lightning would move to a device without float64
        self._files: list[IO[bytes]] = []

    def run(self, trainer: lightning.Trainer, davies_bouldin: bool) -> dict[str, Any]:
        """Return the results, which are the same in every process."""
        with ExitStack() as self._cleanup:
            # Each process keeps its own labels, so that the second pass need not find them again.
            self._spool = self._cleanup.enter_context(SpooledTemporaryFile(SPOOLED_BYTES, dir=str(self.folder)))
            trainer.predict(self, datamodule=self.data, return_predictions=False)
            if davies_bouldin:
                self.stage = "Scoring"
                self._spool.seek(0)
                trainer.predict(self, datamodule=self.data, return_predictions=False)
        return self.results

    def on_predict_start(self) -> None:
        model, world = self.module.model, World.of(self.trainer)
        k, classes = len(model.fit.centers), len(self.data.source.classes)
        options: dict[str, Any] = {"sync_on_compute": world.size > 1}
        if self.stage == "Scoring":
            scores: dict[str, Any] = {"davies_bouldin": DaviesBouldin(self.results["means"], **options)}
        else:
            scores = {
                "inertia": Inertia(**options),
                "calinski_harabasz": CalinskiHarabasz(model.fit.centers, **options),
                "representatives": Representatives(k, **options),
                "fitted_classes": Contingency(k, classes, **options),
                "held_out_classes": Contingency(k, classes, **options),
            }
            with world.failing_together(), writing_to(self.folder):
                if world.is_leader:
                    self._open_outputs()
        self._scores = {name: score.to(totals_device(self.device)) for name, score in scores.items()}

    def predict_step(self, batch: Batch, batch_idx: int) -> None:
        positions = batch.positions()
        held_out = self.data.rows.held_out(positions)
        fitted = torch.from_numpy(~held_out) if held_out.any() else slice(None)
        if self.stage == "Labelling":
            self._label(batch, torch.from_numpy(positions), torch.from_numpy(held_out), fitted)
        else:
            labels = torch.from_numpy(np.frombuffer(self._spool.read(4 * len(positions)), np.int32).copy())
            points = self.module.model.space.project(batch.rows, self.device)
            self._scores["davies_bouldin"].update(points[fitted], labels[fitted])

    def on_predict_end(self) -> None:
        world, results = World.of(self.trainer), self.results
        for name, score in self._scores.items():
            results[name] = score.compute().cpu()
        if self.stage == "Labelling":
            results["sizes"], results["means"] = self._scores["calinski_harabasz"].sizes_and_means()
            results["inertia"] = results["inertia"] * self.module.model.space.unit**2
            for name in ("rows_dropped", "rows_held_out"):
                results[name] = sum(world.all_gather(results[name]))

    def _label(self, batch: Batch, positions: Tensor, held_out: Tensor, fitted: Tensor | slice) -> None:
        model, scores, world = self.module.model, self._scores, World.of(self.trainer)
        assert batch.span is not None
        points, labels, squares = model.label(batch.rows)
        scores["inertia"].update(squares[fitted], None if batch.weights is None else batch.weights[fitted])
        scores["calinski_harabasz"].update(points[fitted], labels[fitted])
        scores["representatives"].update(labels[fitted], squares[fitted], positions[fitted])
        classes = torch.full_like(positions, -1)
        if (known := self.data.source.labels) is not None:
            codes = known.read(np.array([batch.span.start]), np.array([batch.span.stop]))[:, 0]
            classes = torch.from_numpy(codes.astype(np.int64))[positions - batch.span.start]
        scores["fitted_classes"].update(labels[fitted], classes[fitted])
        scores["held_out_classes"].update(labels[held_out], classes[held_out])
        self.results["rows_dropped"] += len(batch.span) - len(positions)
        self.results["rows_held_out"] += int(held_out.sum())

        shares = world.gather(
            (batch.spread(labels, -1).numpy(), batch.spread(model.distances(squares), np.nan).numpy())
        )
        with world.failing_together(), writing_to(self.folder):
            self._spool.write(labels.cpu().numpy().tobytes())
            for share in shares:
                for file, values in zip(self._files, share, strict=True):
                    file.write(values.tobytes())
                    file.flush()

    def _open_outputs(self) -> None:
        self.folder.mkdir(parents=True)
        distance_type = self.module.model.distances(torch.zeros(1, dtype=torch.float32)).numpy().dtype
        for name, dtype in zip(OUTPUTS, (np.dtype(np.int32), distance_type), strict=True):
            file = self._cleanup.enter_context((self.folder / name).open("wb"))
            header = {"descr": dtype.str, "fortran_order": False, "shape": (self.data.source.features.shape[0],)}
            np.lib.format.write_array_header_1_0(file, header)
            self._files.append(file)


def read_back(folder: Path, show_progress: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the written labels and distances in blocks. Each is mapped afresh, so that memory stays flat."""
    total = len(np.load(folder / OUTPUTS[0], mmap_mode="r"))
    with progress_bar("Writing labels.csv", total, show_progress) as bar:
        for start in range(0, total, READ_BACK_ROWS):
            span = slice(start, start + READ_BACK_ROWS)
            labels, distances = (np.array(np.load(folder / name, mmap_mode="r")[span]) for name in OUTPUTS)
            yield labels, distances
            bar.update(len(labels))

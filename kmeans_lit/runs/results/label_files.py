"""The .npy files with an entry per input row: an observer that writes them, and a reader for what is made of them."""

from collections.abc import Callable, Sequence
from typing import IO

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.evaluate.labelling import Labelled
from kmeans_lit.core.evaluate.nearest import nearest_centers
from kmeans_lit.runs.folder import writing_to
from kmeans_lit.runs.results.outputs import Stage
from kmeans_lit.variants.codebooks import Codebooks, code_type

# Each file, with what it holds for a dropped row.
LABELS = {"labels.npy": -1, "distances.npy": np.nan}
CODES = {"codes.npy": -1, "distances.npy": np.nan}
NEAREST = {"nearest.npy": -1, "nearest_distances.npy": np.nan}
PIECE_CELLS = 2**21


def label_files(stage: Stage) -> "RowFiles":
    model = stage.model
    codes = np.min_scalar_type(-model.k) if stage.dataset.config.missing == "drop" else code_type(model.k)

    def entries(labelled: Labelled, rows: slice) -> tuple[Tensor, Tensor]:
        labels = labelled.labels[rows]
        if isinstance(model, Codebooks):
            labels = torch.from_numpy(labels.cpu().numpy().astype(codes))
        return labels, model.distances(labelled.squares[rows])

    return RowFiles(stage, _names(stage), entries)


def nearest_files(n: int, stage: Stage) -> "RowFiles":
    model = stage.model

    def entries(labelled: Labelled, rows: slice) -> tuple[Tensor, Tensor]:
        points, first = labelled.points[rows], (labelled.labels[rows], labelled.squares[rows])
        if not model.state.method.labels_by_nearest:  # under size bounds a row's label may not be its nearest center
            first = model.nearest(points)
        if labelled.rounded:  # the lost digits may tell two centers apart
            points = model.scaler.transform(labelled.batch.rows[rows], model.device, torch.float64)
        nearest, squares = nearest_centers(model, points, n, first)
        return nearest, model.distances(squares)

    return RowFiles(stage, NEAREST, entries, n)


class RowFiles:
    """An observer. `entries` gives each file's `width` values per row, for some rows of a batch. The leader writes."""

    def __init__(
        self,
        stage: Stage,
        gaps: dict[str, float],
        entries: Callable[[Labelled, slice], Sequence[Tensor]],
        width: int = 1,
    ) -> None:
        self.stage, self.gaps, self.entries = stage, gaps, entries
        self.piece_rows = max(1, PIECE_CELLS // width)
        self._header_bytes: dict[str, int] = {}

    def update(self, labelled: Labelled) -> None:
        world, span, positions = self.stage.world, labelled.batch.span, labelled.batch.positions().numpy()
        assert span is not None
        for start in range(0, max(world.all_gather(len(span))), self.piece_rows):
            piece = span[start : start + self.piece_rows]
            rows = slice(*np.searchsorted(positions, [piece.start, piece.stop]).tolist())
            mine = {}
            for (name, gap), entries in zip(self.gaps.items(), self.entries(labelled, rows), strict=True):
                mine[name] = values = entries.cpu().numpy()
                if len(values) < len(piece):
                    mine[name] = np.full((len(piece), *values.shape[1:]), gap, values.dtype)
                    mine[name][positions[rows] - piece.start] = values
            shares = world.gather((piece.start, mine))
            with world.failing_together(), writing_to(self.stage.folder):
                for top, share in shares:
                    for name, values in share.items():
                        self._write(name, top, values)

    def _write(self, name: str, top: int, values: np.ndarray) -> None:
        if not len(values):
            return
        with (self.stage.folder / name).open("r+b" if name in self._header_bytes else "wb") as file:
            if name not in self._header_bytes:
                write_header(file, values.dtype, (self.stage.dataset.shape[0], *values.shape[1:]))
                self._header_bytes[name] = file.tell()
            file.seek(self._header_bytes[name] + top * values[0].nbytes)
            file.write(values.tobytes())


def write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


def read_back(stage: Stage, rows: slice | np.ndarray) -> list[np.ndarray]:
    """Return the written labels and distances of neighboring rows. Mapping the files afresh keeps memory flat."""
    return [np.array(np.load(stage.folder / name, mmap_mode="r")[rows]) for name in _names(stage)]


def labels_at(stage: Stage, rows: np.ndarray) -> np.ndarray:
    """Return the written labels of rows from all over the input. Each maps many pages, so they are read by pieces."""
    labels, pieces = np.empty(len(rows), np.int32), rows // PIECE_CELLS
    for piece in np.unique(pieces):
        labels[pieces == piece] = read_back(stage, rows[pieces == piece])[0]
    return labels


def _names(stage: Stage) -> dict[str, float]:
    return CODES if isinstance(stage.model, Codebooks) else LABELS

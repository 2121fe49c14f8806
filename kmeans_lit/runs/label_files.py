"""labels.npy and distances.npy: a sink that writes them in input order, and a reader for what is made from them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kmeans_lit.core.evaluation import Labelled
from kmeans_lit.core.model import Model
from kmeans_lit.distributed import World
from kmeans_lit.progress import progress_bar
from kmeans_lit.runs.folder import writing_to

NAMES = ("labels.npy", "distances.npy")
READ_BACK_ROWS = 2**18


class LabelFiles:
    """The leader appends every process's share."""

    def __init__(self, folder: Path, model: Model, rows: int, world: World) -> None:
        self.folder, self.model, self.rows, self.world = folder, model, rows, world
        self._mode = "wb"

    def update(self, labelled: Labelled) -> None:
        spread = labelled.batch.spread
        mine = spread(labelled.labels, -1).numpy(), spread(self.model.distances(labelled.squares), np.nan).numpy()
        shares = self.world.gather(mine)
        with self.world.failing_together(), writing_to(self.folder):
            for share in shares:
                for name, values in zip(NAMES, share, strict=True):
                    with (self.folder / name).open(self._mode) as file:
                        if not file.tell():
                            header = {"descr": values.dtype.str, "fortran_order": False, "shape": (self.rows,)}
                            np.lib.format.write_array_header_1_0(file, header)
                        file.write(values.tobytes())
                self._mode = "ab"


def read_back(folder: Path, show_progress: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the written labels and distances in blocks. Each is mapped afresh, so that memory stays flat."""
    total = len(np.load(folder / NAMES[0], mmap_mode="r"))
    with progress_bar("Writing labels.csv", total, show_progress) as bar:
        for start in range(0, total, READ_BACK_ROWS):
            span = slice(start, start + READ_BACK_ROWS)
            labels, distances = (np.array(np.load(folder / name, mmap_mode="r")[span]) for name in NAMES)
            yield labels, distances
            bar.update(len(labels))

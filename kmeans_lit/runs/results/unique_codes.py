"""The rows whose codes collide, and the counter that tells them apart. They are sorted on disk, in flat memory."""

import hashlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from kmeans_lit.config import DataConfig, ResultsConfig
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import reporting_os_errors
from kmeans_lit.io.formats.binary import open_npy
from kmeans_lit.io.matrix import Matrix, in_blocks
from kmeans_lit.io.paths import find_shards
from kmeans_lit.io.remote import locate
from kmeans_lit.runs.results.external_sort import sorted_by
from kmeans_lit.runs.results.label_files import CODES, label_files, write_header
from kmeans_lit.runs.results.outputs import Output, Stage

TAKEN = -1  # the row number of a line of `results.taken`
DROPPED = -1  # each code of a dropped row, and its counter


@reporting_os_errors()
def taken_files(config: ResultsConfig) -> list[Path]:
    given, files = config.taken or [], []
    for name in map(str, given if isinstance(given, list | tuple) else [given]):
        if not (locate(name).is_file() or "*" in name):
            raise UserError(f"results.taken: {locate(name)} is not a file. Name the codes.npy of an earlier run.")
        try:
            files += find_shards(name, [])[0]
        except UserError as error:
            raise UserError(str(error).replace("data.path", "results.taken")) from None
    return files


def codes_output(config: ResultsConfig, params: Hyperparameters, earlier: dict | None) -> Output:
    """Check the taken files before the fit. They must be those of the `earlier` codes, which may be in use as IDs."""
    taken = taken_files(config)
    unique = config.unique or bool(taken)
    setting = {"taken": sorted(_checked_digest(file, params) for file in taken)} if unique else None
    if earlier and earlier != setting:
        raise UserError("This run's unique codes were made with other results.taken files. Name those, or another out.")
    write = partial(count_collisions, unique, taken)
    return Output(list(CODES), observer=label_files, write=write, setting=setting, source=True, keys=("collisions",))


def count_collisions(unique: bool, taken: list[Path], stage: Stage) -> None:
    """Enter them in the summary and, for `unique` codes, write the file again with each row's counter."""
    path, counter = stage.folder / "codes.npy", _Counter()
    codes = _open(path)
    watch = partial(stage.tracked, "Finding collisions")
    blocks = map(counter.count, sorted_by(_key, watch(_lines(taken, codes)), stage.folder, watch))
    if unique:
        ordered = sorted_by(lambda rows: rows["row"].to_numpy(), blocks, stage.folder)
        first = next(ordered)  # by now all rows are counted, and the file has been read
        largest = max(stage.model.k - 1, counter.largest)
        dtype = np.min_scalar_type(largest if codes.dtype.kind == "u" else -largest - 1)
        with path.open("wb") as file:
            write_header(file, dtype, (codes.shape[0], codes.shape[1] + 1))
            for rows in chain([first], ordered):
                own = _words(rows).view(codes.dtype)[:, : codes.shape[1]]
                file.write(np.column_stack([own, rows["counter"]]).astype(dtype).tobytes())
    else:
        deque(blocks, maxlen=0)
    stage.summary["collisions"] = counter.collisions


class _Counter:
    """Takes lines in the order of their codes. Among equal ones the taken come first, and then the rows in order."""

    def __init__(self) -> None:
        self.collisions = self.largest = 0
        self._last_key, self._last_counter = None, -1  # a group of equal codes may go on in the next block

    def count(self, lines: pa.Table) -> pa.Table:
        """Return the new rows. Their counters go on from the largest that is taken, and fill no gaps below it."""
        keys, counters, new = _key(lines), lines["counter"].to_numpy(), lines["row"].to_numpy() != TAKEN
        counted = new & (counters != DROPPED)
        starts = np.r_[True, keys[1:] != keys[:-1]]
        taken = np.maximum.reduceat(np.where(new, -1, counters), starts.nonzero()[0])  # each group's last counter
        if keys[0] == self._last_key:
            taken[0] = max(taken[0], self._last_counter)
        so_far, groups = counted.cumsum(), starts.cumsum() - 1
        counters = taken[groups] + so_far - (so_far - counted)[starts][groups]  # plus the count within the group
        self._last_key, self._last_counter = keys[-1], counters[-1]
        self.collisions += int((counters[new] > 0).sum())
        self.largest = int(counters[new].max(initial=self.largest))
        return lines.set_column(0, "counter", [counters]).filter(new)


def _lines(taken: list[Path], codes: Matrix) -> Iterator[pa.Table]:
    for file in taken:
        for block in in_blocks(_open(file)):
            block = block[block[:, 0] != DROPPED]
            yield _table(block[:, :-1].astype(codes.dtype), block[:, -1], np.full(len(block), TAKEN))
    top = 0
    for block in in_blocks(codes):
        yield _table(block, np.where(block[:, 0] == DROPPED, DROPPED, 0), np.arange(top, top := top + len(block)))


def _table(codes: np.ndarray, counters: np.ndarray, rows: np.ndarray) -> pa.Table:
    """A row's codes are packed into 64-bit words, since one number sorts many times faster than a string of bytes."""
    words = np.pad(np.ascontiguousarray(codes), [(0, 0), (0, -codes.shape[1] % (8 // codes.itemsize))]).view(np.uint64)
    packed = pa.FixedSizeListArray.from_arrays(words.ravel(), words.shape[1])
    return pa.table({"counter": counters.astype(np.int64), "row": rows, "words": packed})


def _words(lines: pa.Table) -> np.ndarray:
    words = lines["words"].combine_chunks()
    return words.flatten().to_numpy().reshape(len(lines), words.type.list_size)


def _key(lines: pa.Table) -> np.ndarray:
    words = _words(lines)
    return (words if words.shape[1] == 1 else words.view(f"S{8 * words.shape[1]}"))[:, 0]


@reporting_os_errors()
def _checked_digest(file: Path, params: Hyperparameters) -> str:
    lines, digest = _open(file), hashlib.sha256()
    if lines.dtype.kind not in "iu" or lines.shape[1] != params.books + 1:
        raise UserError(
            f"results.taken: {file} has {lines.shape[1]} {lines.dtype.name} values a row, not this model's "
            f"{params.books} codes and a counter. It must come from a run of this model with results.unique=true."
        )
    for block in in_blocks(lines):
        if (largest := block[:, :-1].max()) >= params.k:
            raise UserError(f"results.taken: {file} has the code {largest}, so is not from this model of k={params.k}.")
        digest.update(block.tobytes())
    return digest.hexdigest()[:12]


def _open(file: Path) -> Matrix:
    return open_npy(file, DataConfig()).features

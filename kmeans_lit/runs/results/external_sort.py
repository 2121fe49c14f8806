"""A stable merge sort of more Arrow rows than memory holds. Its memory does not depend on how the keys are spread."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

RUN_BYTES = 2**25  # sorted in memory at once
PIECE_BYTES = 2**19  # of a run, read at once while it is merged
MOST_RUNS = 64  # merged at once

Key = Callable[[pa.Table], np.ndarray]
Watch = Callable[[Iterable[pa.Table]], Iterable[pa.Table]]


def sorted_by(key: Key, blocks: Iterable[pa.Table], scratch: Path, watch: Watch = iter) -> Iterator[pa.Table]:
    """Yield the rows in order of `key`. Runs wait in `scratch`, and `watch` sees them merge into longer ones."""
    with TemporaryDirectory(dir=scratch) as folder:
        paths = (Path(folder, str(number)) for number in count())
        runs = [_spill([_sort(key, run)], next(paths)) for run in gathered(blocks, RUN_BYTES)]
        while len(runs) > MOST_RUNS:
            groups = [runs[start : start + MOST_RUNS] for start in range(0, len(runs), MOST_RUNS)]
            runs = [_spill(watch(_merge(key, group)), next(paths)) for group in groups]
        yield from _merge(key, runs)


def gathered(blocks: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Join consecutive blocks until they have `size` bytes."""
    waiting, held = [], 0
    for block in blocks:
        waiting.append(block)
        if (held := held + block.nbytes) >= size:
            yield pa.concat_tables(waiting)
            waiting, held = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _sort(key: Key, rows: pa.Table) -> pa.Table:
    return rows.take(np.argsort(key(rows), kind="stable"))


def _merge(key: Key, runs: list[Path]) -> Iterator[pa.Table]:
    readers = [_read(run) for run in runs]
    heads = [(next(reader), reader) for reader in readers]
    while heads:
        # No row that is still unread comes before the least of the heads' last rows.
        keys = [key(head) for head, _ in heads]
        least = int(np.argmin([values[-1] for values in keys]))
        # Of the rows that tie with it, those of later runs must wait.
        ends = [
            values.searchsorted(keys[least][-1], "left" if run > least else "right") for run, values in enumerate(keys)
        ]
        yield _sort(key, pa.concat_tables(head[:end] for (head, _), end in zip(heads, ends, strict=True)))
        topped = [(_top_up(head[end:], reader), reader) for (head, reader), end in zip(heads, ends, strict=True)]
        heads = [(head, reader) for head, reader in topped if len(head)]


def _top_up(head: pa.Table, reader: Iterator[pa.Table]) -> pa.Table:
    if not len(head):
        return next(reader, head)
    return pa.concat_tables([head, next(reader, head[:0])]) if head.nbytes < PIECE_BYTES // 2 else head


def _spill(blocks: Iterable[pa.Table], path: Path) -> Path:
    first = next(blocks := iter(blocks))
    with path.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for block in chain([first], blocks):
            for piece in _pieces(block):
                writer.write_table(piece)
    return path


def _pieces(rows: pa.Table) -> list[pa.Table]:
    """Halve by rows until the bytes are few, since the long rows may all lie together."""
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    # Slices that share their values, as those of a list view do, get no smaller.
    if len(rows) == 1 or rows.nbytes <= PIECE_BYTES or sum(half.nbytes for half in halves) > 1.5 * rows.nbytes:
        return [rows]
    return [piece for half in halves for piece in _pieces(half)]


def _read(run: Path) -> Iterator[pa.Table]:
    with run.open("rb") as file:
        yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file) if len(batch))
    run.unlink()

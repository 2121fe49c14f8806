"""Vectors with their row numbers in a scratch file, which is read and rewritten by place."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from kmeans_lit.runs.results.external_sort import sorted_by

BLOCK_CELLS = 2**22
GONE = np.array([-1])  # in place of a record's row number


class RecordFile:
    def __init__(self, file: IO[bytes], dtype: np.dtype, width: int) -> None:
        self.file, self.block_rows = file, max(2, BLOCK_CELLS // (width + 32))
        self.kind = np.dtype([("row", np.int64), ("place", np.int64), ("vector", dtype, (width,))], align=True)

    def read(self, places: range) -> Iterator[np.ndarray]:
        """Yield blocks of the records that are not gone."""
        for start in places[:: self.block_rows]:
            records = np.empty(min(self.block_rows, places.stop - start), self.kind)
            self.file.seek(start * self.kind.itemsize)
            self.file.readinto(records)  # type: ignore[attr-defined]
            if (left := records["row"] >= 0).any():
                yield records if left.all() else records[left]

    def write(self, place: int, records: np.ndarray) -> int:
        """Return the next place. The records still tell the place that they came from."""
        self.file.seek(place * self.kind.itemsize)
        self.file.write(records.data)
        return place + len(records)

    def move(self, place: int, blocks: Iterable[np.ndarray]) -> int:
        for records in blocks:
            records["place"] = np.arange(place, place + len(records))
            place = self.write(place, records)
        return place

    def sort(self, keyed: Iterable[tuple[np.ndarray, np.ndarray]], scratch: Path) -> Iterator[tuple]:
        """Take blocks of keys and of their records, and yield such blocks in order of the keys."""
        binary = pa.binary(self.kind.itemsize)
        tables = (
            pa.table({"key": keys, "record": pa.Array.from_buffers(binary, len(keys), [None, pa.py_buffer(records)])})
            for keys, records in keyed
        )
        for table in sorted_by(lambda rows: rows["key"].to_numpy(), tables, scratch):
            for keys, cells in (batch.columns for batch in table.to_batches()):
                yield keys.to_numpy(), np.frombuffer(cells.buffers()[1], self.kind)[cells.offset :][: len(cells)]

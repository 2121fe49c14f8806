"""Arrow's streaming CSV reader, set to give every field as a string."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import pyarrow as pa
from pyarrow import csv

from kmeans_lit.io.limits import MAX_LINE_BYTES


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @property
    def gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def records(
        self, first_line: int, width: int, on_other_width: Callable[[csv.InvalidRow], str], **dialect: Any
    ) -> Iterator[pa.RecordBatch]:
        """Yield batches of the records from a line on. An empty line is a record of empty fields."""
        loans = _Loans()
        names = [str(column) for column in range(width)]
        try:
            yield from csv.open_csv(
                pa.input_stream(pa.OSFile(os.fsencode(self.path)), compression="gzip" if self.gzipped else None),
                # Arrow numbers the records only when it parses them on one thread.
                csv.ReadOptions(
                    use_threads=False,
                    block_size=MAX_LINE_BYTES,
                    skip_rows=first_line - 1,
                    column_names=names,
                    encoding=self.encoding,
                ),
                csv.ParseOptions(ignore_empty_lines=False, invalid_row_handler=loans.lend(on_other_width), **dialect),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        finally:
            loans.wait()


class _Loans:
    """Callbacks that Arrow holds. It drops them on a thread of its own, which aborts Python if that is exiting."""

    def __init__(self) -> None:
        self.lent: list[weakref.ref] = []
        self.returned: SimpleQueue[weakref.ref] = SimpleQueue()

    def lend(self, callback: Callable) -> Callable:
        loan = partial(callback)
        self.lent.append(weakref.ref(loan, self.returned.put))
        return loan

    def wait(self) -> None:
        with suppress(Empty):
            for _ in () if sys.is_finalizing() else self.lent:
                self.returned.get(timeout=2)

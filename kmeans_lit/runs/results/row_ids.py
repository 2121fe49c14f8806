"""The identifiers of a few rows, picked up while the input's columns are read for a result table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kmeans_lit.io.source import OwnColumns, Source
from kmeans_lit.tabular.column_choice import EMPTY
from kmeans_lit.tabular.identifiers import IDENTIFIER, SHARED_CODE, naming_rank
from kmeans_lit.tabular.table import as_plain, as_typed


class RowIds:
    def __init__(self, own: OwnColumns, column: str, rows: Sequence[int | None]) -> None:
        self.own, self.column, self.rows = own, column, rows
        self._wanted, self._found = np.unique([row for row in rows if row is not None]), dict[int, str]()

    @classmethod
    def of(cls, source: Source, rows: Sequence[int | None]) -> "RowIds | None":
        reasons = {name: source.left_out.get(name, IDENTIFIER) for name in source.own.identifying} if source.own else {}
        names = [name for name, reason in reasons.items() if reason not in ("the label", EMPTY, SHARED_CODE)]
        if source.own is None or not names:
            return None
        return cls(source.own, min(names, key=lambda name: naming_rank(name, reasons[name])), rows)

    def watching(self, source: Source) -> Source:
        """Return `source`, whose readers now hand over the identifiers in passing."""
        return replace(source, own=replace(self.own, read=self._read))

    def values(self, tracked: Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]]) -> list[str | None]:
        """Read the column, unless a result has done so, as far as the last of the rows."""
        blocks = iter(tracked(self._read([self.column])))
        while len(self._found) < len(self._wanted) and next(blocks, None) is not None:
            pass
        return [None if row is None else self._found.get(row) or None for row in self.rows]

    def _read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        top = 0
        for block in self.own.read(names):
            rows = self._wanted[slice(*np.searchsorted(self._wanted, [top, top + len(block)]))]
            if self.column in names and len(rows):
                cells = as_plain(block.column(names.index(self.column))).take(rows - top)
                self._found |= zip(rows.tolist(), as_typed(cells), strict=True)
            top += len(block)
            yield block

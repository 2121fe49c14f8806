"""A sample of a whole column that does not depend on the order of its rows."""

import sys
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import tally

SAMPLE_CELLS = 10_000
LONGEST_CELL = 2048  # characters. The start of longer text tells enough.
MERGED_BLOCKS = 4

Sample = dict[int, pa.Array]  # by column: its first cells, or those of its census


class Doubt(UserError):
    """A fault that may lie in a guess from the first rows, and so stands only once `columns` have had a census."""

    def __init__(self, message: str, columns: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.columns = set(columns)


class Census:
    """Counts the different values of a column of text or numbers, and keeps those that come first in a fixed order."""

    def __init__(self, kind: pa.DataType) -> None:
        self.kind, self.tally = kind, np.zeros(2, np.int64)
        self.values, self.counts = list[pa.Array](), list[np.ndarray]()
        self.last_rank: pa.Scalar | None = None  # once it is full, no value beyond this can be kept

    def add(self, cells: pa.Array) -> None:
        cells = cells.cast(self.kind, safe=False)
        self.tally += tally(cells)
        cells = pc.utf8_slice_codeunits(cells, 0, LONGEST_CELL) if self.kind == pa.string() else cells
        counted = pc.value_counts(cells)
        if self.last_rank is not None:
            counted = counted.filter(pc.less_equal(_ranks(counted.field("values")), self.last_rank))
        self.values.append(counted.field("values"))
        self.counts.append(counted.field("counts").to_numpy())
        if len(self.values) > MERGED_BLOCKS:
            self._merge()

    def sample(self) -> pa.Array:
        """Return each kept value at least once, and in proportion to its count."""
        self._merge()
        (values,), (counts,) = self.values, self.counts
        repeats = np.maximum(1, counts * min(1, SAMPLE_CELLS / counts.sum())).astype(int)
        return values.take(np.repeat(np.arange(len(values)), repeats))

    def _merge(self) -> None:
        coded = pa.concat_arrays(self.values).dictionary_encode(null_encoding="encode")
        counts = np.bincount(coded.indices.to_numpy(), np.concatenate(self.counts))
        ranks = _ranks(coded.dictionary)
        kept = pc.bottom_k_unstable(ranks, SAMPLE_CELLS)
        self.values, self.counts = [coded.dictionary.take(kept)], [counts[kept.to_numpy()]]
        self.last_rank = ranks[kept[-1].as_py()] if len(kept) == SAMPLE_CELLS else None


def _ranks(values: pa.Array) -> pa.Array:
    """Return text by which the values sort much as if at random: their own, read backwards.

    Whole numbers come last, so that an odd cell among them is kept, and by size, so that a counter's stay neighbors.
    """
    text = pc.fill_null(values.cast(pa.string()), "")
    by_size = pc.binary_join_element_wise(chr(sys.maxunicode), pc.ascii_lpad(text, 20), "")
    return pc.if_else(pc.ascii_is_decimal(text), by_size, pc.utf8_reverse(text))

"""A sample of a whole column that does not depend on the order of its rows."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import count_numbers_and_words
from kmeans_lit.tabular.table import is_number

SAMPLE_CELLS = 10_000
LONGEST_CELL = 2048  # characters. The start of longer text tells enough.
MERGED_BLOCKS = 8

Sample = dict[int, pa.Array]  # by column: its first cells, or those of its census


class Doubt(UserError):
    """A fault that may lie in a guess from the first rows, and so stands only once `columns` have had a census."""

    def __init__(self, message: str, columns: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.columns = set(columns)


def tally(cells: pa.Array) -> np.ndarray:
    """Count a column's numbers and its words. Missing cells are neither."""
    if cells.type == pa.string():
        return np.array(count_numbers_and_words(cells))
    if not is_number(cells.type):
        return np.array([0, len(cells) - cells.null_count])
    return np.array([len(cells) - pc.sum(cells.is_null(nan_is_null=True), min_count=0).as_py(), 0])


class Census:
    """Counts the different values of a column of text or numbers, and keeps those that come first in a fixed order."""

    def __init__(self, kind: pa.DataType) -> None:
        self.kind, self.tally = kind, np.zeros(2, np.int64)
        self.values, self.counts = list[pa.Array](), list[np.ndarray]()

    def add(self, cells: pa.Array) -> None:
        cells = cells.cast(self.kind, safe=False)
        self.tally += tally(cells)
        counted = pc.value_counts(
            pc.utf8_slice_codeunits(cells, 0, LONGEST_CELL) if self.kind == pa.string() else cells
        )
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
        # Read backwards, text sorts much as if at random. Whole numbers come last, so that an odd cell among them is
        # kept, and by size, so that a counter's stay neighbors.
        text = pc.fill_null(coded.dictionary.cast(pa.string()), "")
        whole = pc.ascii_is_decimal(text)
        keys = pa.record_batch(
            {"whole": whole, "text": pc.if_else(whole, pc.ascii_lpad(text, 20), pc.utf8_reverse(text))}
        )
        kept = pc.select_k_unstable(keys, SAMPLE_CELLS, [("whole", "ascending"), ("text", "ascending")])
        self.values, self.counts = [coded.dictionary.take(kept)], [counts[kept.to_numpy()]]

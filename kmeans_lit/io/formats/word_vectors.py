"""Word vectors as text: a word and its numbers on each line. word2vec starts with a line of counts, and GloVe not."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats.text_file import TextFileTable
from kmeans_lit.io.formats.text_kinds import count_line, vector_length
from kmeans_lit.tabular.cells import BadCell
from kmeans_lit.tabular.table import CellBlock


class WordTable(TextFileTable):
    def __init__(self, path: Path, config: DataConfig) -> None:
        super().__init__(path, config)
        self.take_schema(pa.schema({"word": pa.string(), "vector": pa.list_(pa.float64())}))
        self.saved_index, head = ["word"], self.file.head()
        self.rows, self.length = count_line(head) or (None, min(map(vector_length, head), default=0))
        if not self.length:
            raise UserError(f"{self.name} does not hold word vectors: a word and its numbers on each line.")

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        rows, counted = 0, self.rows is not None
        for places, lines in self.file.lines(skip=counted):
            # From the right, since some of GloVe's words hold spaces.
            fields = pc.split_pattern(pc.ascii_rtrim(lines, " \t"), " ", max_splits=self.length, reverse=True)
            words = pc.list_element(fields, 0)
            too_many = pc.match_substring_regex(words, r" [-+]?\d*\.\d+(e[-+]?\d+)?$")
            too_few = pc.less(pc.list_value_length(fields), 1 + self.length)
            if (row := pc.index(pc.or_(too_many, too_few), True).as_py()) >= 0:
                raise UserError(
                    f"{self.locate(places[row])} does not have a word and {self.length} numbers. "
                    "Mend the line, or copy the file again if it was cut short."
                )
            cells = {0: words}
            if 1 in columns:
                texts = pc.list_slice(fields, 1).flatten()
                try:
                    numbers = self.notation.parse(texts)
                except BadCell as bad:
                    place = self.locate(places[bad.index // self.length])
                    raise UserError(f"{place}: {texts[bad.index].as_py()[:40]!r} is not a number. Mend it.") from None
                cells[1] = pa.FixedSizeListArray.from_arrays(numbers, self.length).cast(self.stored_types[1])
            rows += len(lines)
            yield CellBlock(cells, places)
        if counted and rows != self.rows:
            raise UserError(
                f"{self.name} has {rows:,} words, but its first line says {self.rows:,}. "
                "Copy it again or, if it was cut on purpose, correct that line."
            )

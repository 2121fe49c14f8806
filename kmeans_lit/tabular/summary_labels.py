"""Find the cells whose words may label a total or a mean."""

import re
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.tabular.table import CellBlock

GAP = "[-\u2013\u2014 \u00a0_:\uff1a.,;/*=()\\[\\]]"
SUM = (
    f"(^|{GAP})((grand|sub)?totals?|totale|totaal|sum|(gesamt|zwischen)?summe|s[uo]ma|somme|gesamt|(gesamt)?ergebnis"
    f"|insgesamt|razem|toplam|итого?|всего)($|{GAP})|合计|总计|小计|汇总|合計|總計|総計|小計|集計|합계|소계"
)
MEAN = f"(^|{GAP})(mean|average|avg|mittelwert|durchschnitt|moyenne|promedio|среднее)($|{GAP})|平均值?|평균"
MARGIN = "^ *(all|overall) *$"
STATISTIC = "^ *(median|min(imum)?|max(imum)?|count|sd|std?[ .]*(dev)?|standard deviation|variance)[ .:]*$"
QUALIFIER = r"\b(grand|sub|sous|overall|column|general|général|geral)\b|\(.*\)"
LONGEST = 64  # bytes


class SummaryLabel(NamedTuple):
    text: str
    column: int
    recurs: bool

    @property
    def of_sums(self) -> bool:
        return self._has(f"{SUM}|{MARGIN}")

    @property
    def of_means(self) -> bool:
        return not self.of_sums and not self._has(STATISTIC)

    @property
    def subject(self) -> str:
        """The rest of the label: "north" for "North Total", "recall" for "Total Recall", and nothing for "Total"."""
        return _words(re.sub(f"{SUM}|{MEAN}|{STATISTIC}", " ", re.sub(QUALIFIER, " ", self.text.lower())))

    @property
    def certain(self) -> bool:
        """Whether it can hardly be a name or a category."""
        return self._has(r"(grand|sub)[ -]?total|小[计計]") or (self.of_sums and not self.subject and not self.recurs)

    @property
    def form(self) -> tuple[int, bool, bool]:
        """What "North Total" shares with "South Total", but not with "Total Recall"."""
        return self.column, self.of_sums, bool(re.match(f"{SUM}|{MEAN}", self.text, re.IGNORECASE))

    def names_its_group(self, block: CellBlock, row: int) -> bool:
        """Whether its subject is a cell of the row above or below."""
        near = (cell for cells in block.columns.values() for cell in cells[max(0, row - 1) : row + 2].to_pylist())
        return bool(self.subject) and self.subject in map(_words, near)

    def _has(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text, re.IGNORECASE))


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))


def find_labels(
    block: CellBlock, but: Container[int], categories: dict[int, set[str]]
) -> dict[int, list[SummaryLabel]]:
    """Return, by row, the cells that may label a summary. The columns in `but`, and known `categories`, never do."""
    if not (columns := [column for column in sorted(block.columns) if column not in but]):
        return {}
    cells = pa.concat_arrays([block.columns[column] for column in columns])  # a pattern is slow to compile
    short = np.flatnonzero(pc.binary_length(cells).to_numpy() <= LONGEST)
    cells = cells if len(short) == len(cells) else cells.take(short)
    matched = pc.match_substring_regex(cells, f"{SUM}|{MEAN}|{MARGIN}|{STATISTIC}", ignore_case=True)
    texts = pc.utf8_trim_whitespace(cells.filter(matched))
    indices, rows = np.divmod(short[matched.to_numpy(zero_copy_only=False)], len(block))
    owners, new = np.take(columns, indices), np.ones(len(rows), bool)
    for column, known in categories.items():
        new &= (owners != column) | ~pc.is_in(texts, pa.array(known)).to_numpy(zero_copy_only=False)
    found = list(zip(texts.filter(new).to_pylist(), owners[new].tolist(), strict=True))
    counts, labels = Counter(found), dict[int, list[SummaryLabel]]()
    for row, cell in zip(rows[new].tolist(), found, strict=True):
        labels.setdefault(row, []).append(SummaryLabel(*cell, recurs=counts[cell] > 1))
    return labels

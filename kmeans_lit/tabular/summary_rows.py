"""Leave out the totals, subtotals and means that people put into a table.

A row goes only if both its label and its numbers show a summary. If one of them does and the other leaves it open,
`data.summary_rows` decides.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.table import CellBlock, Table
from kmeans_lit.wording import listing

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

TOLERANCE = 1e-3  # the rows may be rounded, and the total not
DECIMALS = np.arange(13)[:, None]

ANSWERS = ("ask", "keep", "drop", "none")
CLOSING_ROWS = 6  # a row of sums may have a mean, a count or a footnote below it
UNLIKELY, RARE, NEGLIGIBLE = 0.02, 0.002, 1e-5  # chances that numbers agree by accident
MOST_GROUPS = 1000  # that a total of subtotals is looked for in, short of the grand total
MOST_NESTED = 8  # levels of totals that stand above their rows

Verdict = Literal["data", "summary", "unclear"]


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


class Agreement(NamedTuple):
    share: float  # of the row's numbers that agree
    chance: float  # roughly, that as many would by accident


@dataclass(frozen=True)
class ColumnSums:
    """The sums, counts and ranges of some rows, by column. Missing values do not count."""

    sums: np.ndarray
    counts: np.ndarray
    nonzero: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: np.ndarray) -> "ColumnSums":
        columns = np.ascontiguousarray(rows.T)  # NumPy reduces narrow rows slowly
        filled = np.isfinite(columns)
        values = columns if filled.all() else np.where(filled, columns, 0)
        low, high = np.fmin.reduce(columns, 1, initial=np.inf), np.fmax.reduce(columns, 1, initial=-np.inf)
        return cls(values.sum(1), filled.sum(1), (values != 0).sum(1), low, high)

    @np.errstate(all="ignore")
    def __add__(self, other: "ColumnSums") -> "ColumnSums":
        added = self.sums + other.sums, self.counts + other.counts, self.nonzero + other.nonzero
        return ColumnSums(*added, np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(-self.low, self.high).clip(0)

    @np.errstate(all="ignore")
    def as_sums(self, row: np.ndarray, least_terms: int = 2) -> Agreement:
        """A row of totals may hold a mean where a sum makes no sense, but at least one sum of `least_terms` numbers."""
        judged = np.isfinite(row) & ((row != 0) | (self.sums != 0))
        if least_terms == 2 and self.counts.max() == 1:  # the subtotal of one row repeats it
            same = np.isclose(row, self.sums, rtol=1e-5, atol=1e-6)
            return Agreement(float(np.isfinite(row).any() and same[judged].all()), 1)
        summed, error = _near(row, self.sums, np.abs(row))
        telling = summed & (self.nonzero >= least_terms) & (row != 0)
        if not telling.any():
            return Agreement(float(least_terms == 2 and self.counts.any() and (row == self.sums).all()), 1)
        averaged, _ = _near(row, self.sums / self.counts, self._scale(row))
        # A sum that is hardly more than its largest term proves little, and one far beyond every term a lot.
        size = np.abs(row)
        beyond = np.minimum(size, np.abs(size - self.largest))
        chances = (error / beyond).clip(0, 1) * (self.largest / size).clip(0, 1) ** 2
        return Agreement((summed | averaged)[judged].mean(), chances[telling].prod())

    @np.errstate(all="ignore")
    def as_means(self, row: np.ndarray) -> Agreement:
        averaged, error = _near(row, self.sums / self.counts, self._scale(row))
        if not (telling := averaged & (self.high > self.low) & (row != 0)).any():
            return Agreement(0, 1)
        return Agreement(averaged[np.isfinite(row)].mean(), (error / self._scale(row))[telling].clip(0, 1).prod())

    @np.errstate(all="ignore")
    def running_sums(self, rows: np.ndarray) -> np.ndarray:
        """Return which of the rows that follow these equal, in half of their numbers, the sum of all before them."""
        records = np.abs(rows) > self.largest
        if not records.any():
            return np.empty(0, int)
        values = np.where(filled := np.isfinite(rows), rows, 0)
        before = self.sums + values.cumsum(0) - values
        equal = (records & (np.abs(values - before) <= TOLERANCE * np.abs(values))).sum(1)
        return np.flatnonzero((equal > 0) & (2 * equal >= filled.sum(1)))

    def _scale(self, row: np.ndarray) -> np.ndarray:
        """How widely an ordinary value might miss the mean. The range alone would let one outlier decide."""
        return np.minimum(self.high - self.low, np.abs(row).clip(1))


def _near(row: np.ndarray, wanted: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which numbers equal `wanted` up to rounding, and the width of the range that each had to hit."""
    whole = np.abs(row * 10.0**DECIMALS - np.round(row * 10.0**DECIMALS)) < 1e-6
    last_digit = np.where(whole, 10.0**-DECIMALS, 0).max(0)
    error = np.abs(row - wanted)
    near = np.isfinite(row) & (error <= np.maximum(0.501 * last_digit, TOLERANCE * scale))
    return near, np.maximum(last_digit, 2 * error)


class _Candidate(NamedTuple):
    numbers: np.ndarray
    label: SummaryLabel | None
    closing: bool  # whether it is among the last rows of its shard
    names_its_group: bool
    below: np.ndarray  # the rows of its block down to the next total


@dataclass
class _Withheld:
    """An unclear row, which is a summary after all if the rows below it add up to it."""

    name: str
    numbers: np.ndarray
    label: SummaryLabel | None
    trusted: bool
    below: ColumnSums

    @property
    def confirmed(self) -> bool:
        return bool(self.label and self.label.of_sums and _shows_total(self.below.as_sums(self.numbers), self.trusted))


class SummaryFilter:
    """Tells the rows of data from the summaries. It must be given the blocks of all shards in order."""

    def __init__(self, choice: ColumnChoice, answer: str) -> None:
        self.choice, self.answer, self.summed = choice, answer, np.flatnonzero(choice.is_numeric)
        self.nothing = self.whole = ColumnSums.of(np.empty((0, len(self.summed))))
        self.groups = [self.nothing]  # the rows of data, cut at each summary; the last group is still open
        self.forms: set[tuple] = set()  # of the labels of summaries
        self.categories: dict[int, set[str]] = {}  # by column, the labels that recur on rows of data
        self.withheld: list[_Withheld] = []
        self.dropped: list[str] = []
        self.kept: list[str] = []

    def data(self, table: Table, block: CellBlock, rows: np.ndarray, bad: np.ndarray, last: bool) -> np.ndarray:
        """Return which rows of a block are data, given its parsed features. `last` says that it ends its shard."""
        keep = np.ones(len(block), bool)
        if self.answer == "none" or not len(self.summed):
            return keep
        if self.choice.embedding:
            candidates = self._without_vector(table, block, rows)
        else:
            # A bad cell may be a label that stands among the numbers.
            numbers = [] if bad[:, self.summed].any() else [self.choice.features[at] for at in self.summed]
            labels = find_labels(block, {*table.excluded, *numbers}, self.categories)
            candidates = self._candidates(block, rows.take(self.summed, axis=1), labels, last)
        for row, candidate in candidates:
            keep[row] = self._settle(candidate, table.locate(block.places[row]))
        if last:
            self._close_group()
        return keep

    def _without_vector(self, table: Table, block: CellBlock, rows: np.ndarray) -> Iterator[tuple[int, _Candidate]]:
        """Nobody adds up printed vectors, so only a row without one may be a total."""
        if len(bare := np.flatnonzero(empty := np.isnan(rows).all(1))):
            for at, labels in find_labels(block.where(empty), table.excluded, {}).items():
                if labels[0].certain:
                    yield bare[at], _Candidate(rows[bare[at], :1], labels[0], True, False, rows[:0, :1])

    def notes(self) -> list[str]:
        """Return what to tell the user after the last block, or ask about a row that is still unclear."""
        if self.withheld:
            raise self._question()
        told = {"Skipped as totals or means": self.dropped, "Taken as data, though like totals or means": self.kept}
        return [f"{what} ({len(rows):,}): {listing(rows, 6)}." for what, rows in told.items() if rows]

    def _candidates(
        self, block: CellBlock, rows: np.ndarray, labels: dict[int, list[SummaryLabel]], last: bool
    ) -> Iterator[tuple[int, _Candidate]]:
        """Yield the rows that have a label, close the shard or add up their group. Take those between as data."""
        totals = sorted([len(rows), *(row for row in labels if any(label.of_sums for label in labels[row]))])
        closing, done = max(0, len(rows) - CLOSING_ROWS) if last else len(rows), 0
        for stop in sorted({*labels, *range(closing, len(rows) + 1)}):
            new = (label for label in labels.get(stop, []) if label.text not in self.categories.get(label.column, ()))
            label = next(new, None)
            while (label or stop >= closing) and done <= min(stop, len(rows) - 1):
                row = done + next(iter(self.groups[-1].running_sums(rows[done:stop])), stop - done)
                self._add(rows[done:row])
                if row < len(rows):
                    named, below = label if row == stop else None, rows[row + 1 : totals[bisect_right(totals, row)]]
                    in_group = bool(named and named.names_its_group(block, row))
                    yield row, _Candidate(rows[row], named, row >= closing, in_group, below)
                done = row + 1

    def _add(self, rows: np.ndarray) -> None:
        if len(rows):
            sums = ColumnSums.of(rows)
            self.groups[-1], self.whole = self.groups[-1] + sums, self.whole + sums
            for heading in self.withheld:
                heading.below += sums

    def _spans(self, most: int) -> Iterator[tuple[int, ColumnSums]]:
        """Yield what a summary may cover, each after the number of groups in it."""
        yield from enumerate(islice(accumulate(reversed(self.groups)), most), 1)
        yield len(self.groups), self.whole

    def _trusts(self, row: _Candidate, label: SummaryLabel) -> bool:
        """Whether the label alone rules out an ordinary row."""
        return label.certain or row.names_its_group or label.form in self.forms

    def _judge_unlabelled(self, row: _Candidate) -> Verdict:
        for _, span in self._spans(2):
            sums, means = span.as_sums(row.numbers, least_terms=3), span.as_means(row.numbers)
            at_the_end = UNLIKELY if sums.share > 0.5 else RARE
            if sums.share >= 0.5 and sums.chance <= (at_the_end if row.closing else NEGLIGIBLE):
                return "unclear"
            if row.closing and means.share == 1 and means.chance <= NEGLIGIBLE:
                return "unclear"
        return "data"

    def _judge_total(self, row: _Candidate, label: SummaryLabel) -> Verdict:
        trusted = self._trusts(row, label)
        for groups, span in self._spans(MOST_GROUPS if trusted else 3):
            sums, means = span.as_sums(row.numbers), span.as_means(row.numbers)
            averages = means.share == 1 and means.chance <= (RARE if trusted else NEGLIGIBLE)
            # A category "Total" may add up once by accident, but its next row is then asked about.
            if _shows_total(sums, trusted) or averages or (sums.share == 1 and not label.subject):
                self.groups[-groups:] = [sum(self.groups[-groups:], self.nothing)]
                return "summary"
        # Any other such label is a name, like "Total Recall", unless the numbers cast doubt on that.
        below = ColumnSums.of(row.below)
        partly = any(span.as_sums(row.numbers).share >= 0.5 for span in (self.groups[-1], below))
        largest = (self.whole + below).largest
        outsized = ((np.abs(row.numbers) > 2 * largest) & (largest > 0)).sum()
        return "unclear" if trusted or partly or 2 * outsized >= np.isfinite(row.numbers).sum() else "data"

    def _judge_statistic(self, row: _Candidate, label: SummaryLabel) -> Verdict:
        """Ratings are called "Average" too, and have middling numbers, so the place of a label counts as well."""
        below_summary = not self.groups[-1].counts.any() and any(form[0] == label.column for form in self.forms)
        trusted = (below_summary and not label.subject) or self._trusts(row, label)
        in_place = trusted or (row.closing and label.column == 0 and not label.subject and not label.recurs)
        found = [span.as_means(row.numbers) for _, span in self._spans(3) if label.of_means]
        chance = min((means.chance for means in found if means.share >= 0.5), default=np.inf)
        if chance <= (UNLIKELY if in_place else NEGLIGIBLE):
            return "summary"
        suspect = chance <= 1 if in_place else chance <= RARE and not label.subject
        return "unclear" if trusted or suspect else "data"

    def _settle(self, row: _Candidate, place: str) -> bool:
        """Judge a row, act on the verdict, and return whether it is data."""
        if (label := row.label) is None:
            name, verdict = place, self._judge_unlabelled(row)
        else:
            name = f"{place} ({label.text!r})"
            verdict = self._judge_total(row, label) if label.of_sums else self._judge_statistic(row, label)
        if verdict == "data" or (verdict == "unclear" and self.answer == "keep"):
            if verdict == "unclear" or (label and (label.of_sums or (row.closing and not label.recurs))):
                self.kept.append(name)
            if label and label.recurs and verdict == "data":
                self.categories.setdefault(label.column, set()).add(label.text)
            self._add(row.numbers[None])
            return True
        self._close_group()
        self.dropped.append(name)
        if verdict == "unclear" and self.answer == "ask":
            trusted = label is not None and (not label.subject or self._trusts(row, label))
            self.withheld.append(_Withheld(name, row.numbers.copy(), label, trusted, self.nothing))
            if len(self.withheld) > MOST_NESTED or not label:
                raise self._question()
        if label:
            self.forms.add(label.form)
        return False

    def _close_group(self) -> None:
        if self.groups[-1].counts.any():
            self.groups.append(self.nothing)
        self.withheld = [heading for heading in self.withheld if not heading.confirmed]

    def _question(self) -> UserError:
        first = self.withheld[0]
        doubt = "its numbers are not clearly those of one" if first.label else "it has no label that says so"
        return UserError(
            f"{first.name} may be a row of totals or means, but {doubt}. "
            "Say what becomes of such rows: data.summary_rows=drop or data.summary_rows=keep."
        )


def _shows_total(sums: Agreement, trusted_label: bool) -> bool:
    if trusted_label:
        return sums.share == 1 or sums.chance <= (UNLIKELY if sums.share >= 0.5 else RARE)
    return sums.chance <= (RARE if sums.share >= 0.5 else NEGLIGIBLE)

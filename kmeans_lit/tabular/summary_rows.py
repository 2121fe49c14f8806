"""Leave out the totals, subtotals and means that people put into a table.

A row goes only if both its label and its numbers show a summary. If one of them does and the other leaves it open,
`data.summary_rows` decides.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Literal, NamedTuple

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.summary_labels import SummaryLabel, find_labels
from kmeans_lit.tabular.summary_numbers import Agreement, ColumnSums
from kmeans_lit.tabular.table import CellBlock, Table
from kmeans_lit.wording import listing

ANSWERS = ("ask", "keep", "drop", "none")
CLOSING_ROWS = 6  # a row of sums may have a mean, a count or a footnote below it
UNLIKELY, RARE, NEGLIGIBLE = 0.02, 0.002, 1e-5  # chances that numbers agree by accident
MOST_GROUPS = 1000  # that a total of subtotals is looked for in, short of the grand total
MOST_NESTED = 8  # levels of totals that stand above their rows

Verdict = Literal["data", "summary", "unclear"]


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

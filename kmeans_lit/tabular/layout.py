"""Find the titles, the header and a row of units in the first rows of a text file or a sheet."""

import re
from itertools import compress, pairwise

import pyarrow as pa

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import is_number_like, is_word
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.roles import check_width
from kmeans_lit.tabular.splitting import TextRow, usual_width
from kmeans_lit.tabular.table import Table, distinct_names

HEAD_ROWS, HEAD_CHARACTERS = 200, 200_000
LAST_HEADER = 20  # rows. Further down, a row of words is only a row of bad cells.
UNIT = re.compile(
    r"[(\[].*[)\]]|[%°$€£].{0,2}|[kcmµn]?[mgsl]|k\$|km/h|m/s|usd|eur|years?|days?|hours?|min|points?|units?",
    re.IGNORECASE,
)


class LaidOutTable(Table):
    """A table of strings that a person may have laid out, with titles, units and totals."""

    may_hold_summaries, typed = True, False

    def read_header(self, rows: list[TextRow], config: DataConfig) -> None:
        """Find the names and the first line of data among `rows`, none of which is blank."""
        head = _Head(self.name, rows := [_without(config.missing_values, row) for row in rows])
        head.refuse_header_below(head.first_numbers(rows), config)
        header = None if config.header is False else head.find_header(config)
        if header is not None:
            above, below = rows[:header], rows[header + 1 :]
        else:
            titles = 0 if config.skip_rows is not None else head.count_titles()
            above, below = rows[:titles], rows[titles:]
            if above and config.header is None:
                head.refuse_if_near_header(above[-1])
        for row in above:
            if all(map(is_number_like, filter(str.strip, row.cells))):
                raise UserError(
                    f"{self.name}, {row} holds only numbers, but does not fit the table below it. "
                    f"Mend it, or skip it with data.skip_rows={row.line}."
                )
        self.notes = [f"Skipped {row} of {self.name}, above the table." for row in above[:3]]
        if len(above) > 3:
            self.notes = [f"Skipped lines {above[0].line} to {above[-1].line} of {self.name}, above the table."]
        if header is not None and len(below) > 1 and head.is_units(below[0]):
            self.notes.append(f"Skipped {below[0]} of {self.name}, which holds units or a second header.")
            below = below[1:]
        head.refuse_header_below(len(rows) - len(below), config)
        self.names = None if header is None else distinct_names(head.names_in(rows[header]) or [])
        self.stored_types = [pa.string()] * head.width
        self.unproven_header = None if header is None or head.numeric or config.header else rows[header]
        last = rows[-len(below) - 1] if header is not None else None
        self.first_place = last.line + last.height if last else below[0].line

    def confirm(self, choice: ColumnChoice) -> None:
        """Where the first rows hold no number, their first was taken for the header on trust."""
        names, numbers = self.names or [], compress(choice.features, choice.is_numeric)
        if self.unproven_header and not all(is_word(names[at]) for at in numbers if at < len(names)):
            raise _doubt(self.name, self.unproven_header, "has no name for a column of numbers, so it may be data")


def _doubt(name: str, row: TextRow, reason: str) -> UserError:
    return UserError(f"{name}, {row} {reason}. Say which: data.header=true or data.header=false.")


def _without(missing_values: list[str], row: TextRow) -> TextRow:
    return row._replace(
        cells=["NA" if cell.strip().lower() in map(str.lower, missing_values) else cell for cell in row.cells]
    )


class _Head:
    def __init__(self, name: str, rows: list[TextRow]) -> None:
        self.name, self.rows = name, rows
        self.width = usual_width(rows)
        check_width(name, self.width)
        full = [row for row in rows if len(row.cells) == self.width]
        self.body = full[len(full) // 2 :]
        self.numeric = [
            column
            for column, cells in enumerate(zip(*(row.cells for row in self.body), strict=True))
            if sum(map(is_number_like, cells)) >= max(1, sum(map(is_word, cells)))
        ]

    def find_header(self, config: DataConfig) -> int | None:
        rows = self.rows if config.skip_rows is None else self.rows[:1]
        data = self.first_numbers(rows) if self.numeric else 1
        candidates = [index for index in range(data) if self._may_be_header(rows[index])]
        if candidates:
            # Titles and the names of groups of columns are fewer than the names of the columns.
            header = max(candidates, key=lambda index: self._rank(rows[index]))
            if config.header is None:
                self._refuse_if_half_numbers(rows[header])
                self._refuse_years_below_groups(header)
            return header
        first = 0 if config.skip_rows is not None else self.count_titles()
        row = self.rows[first]
        if config.header:
            if self.names_in(row) is None:
                raise UserError(
                    f"{self.name}, {row} has {len(row.cells)} names for {self.width} columns. "
                    "Set data.skip_rows to the number of lines above the header."
                )
            return first
        if self.width > 1 and row.cells == ["", *map(str, range(self.width - 1))]:
            return first  # pandas, with its index and without column names
        if len(row.cells) == self.width:
            self._refuse_if_half_numbers(row)
            self._refuse_if_numbered(row)
        return None

    def count_titles(self) -> int:
        return next(index for index, row in enumerate(self.rows) if row in self.body or not self._is_title(row))

    def refuse_if_near_header(self, title: TextRow) -> None:
        """Skipping a header that has a name too many or too few would have columns taken by position."""
        names = len(title.cells)
        is_comment = title.cells[0].startswith(("#", "%", "@"))
        if names > 1 and abs(names - self.width) == 1 and all(map(is_word, title.cells)) and not is_comment:
            raise UserError(
                f"{self.name}, {title} has {names} names for {self.width} columns. "
                "If it is the header, mend it; if it is a title, set data.header=false."
            )

    def refuse_header_below(self, first: int, config: DataConfig) -> None:
        """Only a header has a different word in every cell. Below what seems to be the `first` data, it is unclear."""
        if not self.numeric or config.categories is not None or config.columns:  # then it may be data
            return
        for row in reversed(self.rows[first : min(LAST_HEADER, 1 + len(self.rows) // 2)]):
            words = {cell for cell in row.cells if is_word(cell) and re.search(r"\w", cell)}
            if 1 < self.width == len(row.cells) == len(words):
                raise UserError(
                    f"{self.name}, {row}: {row.cells[self.numeric[0]][:40]!r} is not a number. If that line is the "
                    f"header, set data.skip_rows={row.line - 1}. If not, correct it, or see data.missing_values."
                )

    def names_in(self, row: TextRow) -> list[str] | None:
        """Return one name per column, or None if the row's cells do not line up with the columns."""
        names = [re.sub(r'^"([^"]*)"$', r"\1", cell.strip()) for cell in row.cells]  # quoted after a space
        if names[0] == "#" and len(names) == self.width + 1:  # numpy.savetxt
            return names[1:]
        names[0] = names[0].removeprefix("# ")
        if len(names) == self.width - 1:
            if not any(row.cells[-1].strip() for row in self.body):
                return [*names, ""]  # the other rows end in a delimiter
            firsts = [row.cells[0].strip() for row in self.body]
            are_row_names = 0 not in self.numeric or (
                all(map(str.isdecimal, firsts)) and len(set(firsts)) == len(firsts)
            )
            return ["", *names] if are_row_names else None  # R gives them no heading
        return names[: self.width] if len(names) >= self.width and not any(names[self.width :]) else None

    def is_units(self, row: TextRow) -> bool:
        if len(row.cells) != self.width or self._count(row.cells)[0]:
            return False
        if self.width > 1 and not "".join(row.cells).strip("-= "):
            return True  # no unit in any column, or a rule below the header
        words = [row.cells[column].strip() for column in self.numeric if is_word(row.cells[column])]
        # One unknown word may as well be a bad cell, which must be an error. So may any, in a row that has a name.
        named = any(cell.strip() for column, cell in enumerate(row.cells) if column not in self.numeric)
        return any(map(UNIT.fullmatch, words)) or (len({word for word in words if word[0].isalpha()}) > 1 and not named)

    def _count(self, cells: list[str]) -> tuple[int, int]:
        """Count the numbers and the words that stand in numeric columns."""
        cells = [cells[column] for column in self.numeric]
        return sum(map(is_number_like, cells)), sum(map(is_word, cells))

    def first_numbers(self, rows: list[TextRow]) -> int:
        """Return the place of the first row that is mostly numbers."""
        full = ((at, row.cells) for at, row in enumerate(rows) if len(row.cells) == self.width)
        return next((at for at, cells in full if 2 * self._count(cells)[0] > len(self.numeric)), len(rows))

    def _is_title(self, row: TextRow) -> bool:
        if len(row.cells) != self.width:
            # A row of numbers that is a cell or two short is broken data, to be reported as such.
            is_detail = len(row.cells) == 2 and is_word(row.cells[0])  # such as "Rows:,200"
            return is_detail or 2 * sum(map(is_number_like, row.cells)) < len(row.cells)
        return self.width > 1 and is_word(row.cells[0]) and 0 in self.numeric and not "".join(row.cells[1:]).strip()

    def _may_be_header(self, row: TextRow) -> bool:
        names = self.names_in(row)
        if names is None or 2 * sum(map(bool, names)) < min(self.width, 2 * len(self.numeric)):
            return False
        words = [names[column] for column in self.numeric if is_word(names[column])]
        return not self.numeric or any(re.search(r"\w", word) for word in words)  # "?" and "-" stand for values

    def _rank(self, row: TextRow) -> tuple[bool, int, bool]:
        names = self.names_in(row) or []
        return not row.cells[0].startswith("#"), len(set(names) - {""}), len(row.cells) == self.width

    def _refuse_if_half_numbers(self, row: TextRow) -> None:
        numbers, words = self._count(self.names_in(row) or [])
        if 0 < words <= numbers:
            raise _doubt(self.name, row, "mixes words and numbers, so it may be a header or a row with a bad cell")

    def _refuse_if_numbered(self, row: TextRow) -> None:
        others = [other for other in self.body if other is not row]
        if len(self.numeric) == 1:
            column = self.numeric[0]
            numbered = row.cells[column] == "0" and any("." in other.cells[column] for other in others)
        else:
            numbered = self._is_series(row) and 2 * sum(map(self._is_series, others)) < len(others)
        if numbered:
            raise _doubt(self.name, row, "may be data, or a header of numbers such as positions or years")

    def _refuse_years_below_groups(self, header: int) -> None:
        names = self.names_in(self.rows[header]) or []
        has_groups = len({names[column] for column in self.numeric} - {""}) < len(self.numeric)
        for row in self.rows[header + 1 : header + 2]:
            if has_groups and len(row.cells) == self.width and self._is_series(row):
                raise UserError(
                    f"{self.name}, {row} may be the real header. If so, set data.skip_rows={row.line - 1} "
                    "data.header=true; if it is data, set only data.header=true."
                )

    def _is_series(self, row: TextRow) -> bool:
        cells = [row.cells[column].strip() for column in self.numeric]
        if len(cells) < 2 or not all(re.fullmatch(r"\d{1,9}(\.\d+)?", cell) for cell in cells):
            return False
        values = [float(cell) for cell in cells]
        steps = {round(after - before, 6) for before, after in pairwise(values)}
        even = len(steps) == 1 and steps != {0}
        if not all(map(str.isdecimal, cells)):
            return even and len(values) > 4
        years = all(1800 <= value <= 2200 for value in values) and (min(steps) > 0 or max(steps) < 0)
        return years or (even and len(values) > 3) or (steps == {1} and (values[0] == 0 or len(values) > 2))

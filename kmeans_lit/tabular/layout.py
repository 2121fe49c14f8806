"""Find the delimiter, the titles, the header and a row of units in the first lines of a text file or a sheet."""

import csv
import re
from collections import Counter
from itertools import compress, pairwise
from typing import NamedTuple

import pyarrow as pa

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import DECIMAL_MARKS, is_number_like, is_word
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.roles import check_width
from kmeans_lit.tabular.table import Table, distinct_names

HEAD_ROWS, HEAD_CHARACTERS = 200, 200_000
LAST_HEADER = 20  # rows. Further down, a row of words is only a row of bad cells.
UNIT = re.compile(
    r"[(\[].*[)\]]|[%°$€£].{0,2}|[kcmµn]?[mgsl]|k\$|km/h|m/s|usd|eur|years?|days?|hours?|min|points?|units?",
    re.IGNORECASE,
)

MAX_LINE_BYTES = 2 << 20
SPACES = " "  # stands for any run of spaces and tabs
DELIMITERS = {"tab": "\t", "\\t": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": SPACES}

Lines = list[tuple[int, str]]

_OPENING = r"(?:(?:np\.)?array\(|tensor\()?\[+\s*"
_NUMBER = r"(?:np\.\w+\()?(?:[-+]?\.?\d[\d.eE+-]*|nan|NaN|null|None|\.\.\.)\)?"
VECTOR = re.compile(rf"{_OPENING}{_NUMBER}[,\s]+{_NUMBER}[^\[\]\"]*(?:\]+(?:, \w+=[^()\"]*\)|\))?|\Z)")
QUOTED_OPENING = re.compile(rf'"{_OPENING}{_NUMBER}[^\]"]*$')
TORN = re.compile(rf"\s*{_OPENING}{_NUMBER}\s*")


class TextRow(NamedTuple):
    line: int  # where it starts, from 1
    cells: list[str]
    height: int = 1  # in lines

    def __str__(self) -> str:
        text = " ".join(" ".join(self.cells).split())
        return f"line {self.line} ('{text[:40]}{'...' if len(text) > 40 else ''}')"


def usual_width(rows: list[TextRow]) -> int:
    """Return the commonest number of cells, going by the rows that hold a number where there are any."""
    numeric = [row for row in rows if any(map(is_number_like, row.cells))] or rows
    return Counter(len(row.cells) for row in reversed(numeric)).most_common(1)[0][0]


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


def split_head(lines: Lines, delimiter: str) -> list[TextRow]:
    """Return the rows that are not blank. Arrow reads only rows of one width, which titles are not."""
    csv.field_size_limit(max(csv.field_size_limit(), 8 * MAX_LINE_BYTES))
    texts = (text.replace("\t", " ").strip() if delimiter == SPACES else text for _, text in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=delimiter == SPACES)
    rows, start = [], 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            rows.append(TextRow(lines[start][0], cells, reader.line_num - start))
        start = reader.line_num
    return rows


def find_delimiter(name: str, lines: Lines, config: DataConfig) -> str:
    if config.delimiter is not None:
        delimiter = DELIMITERS.get(config.delimiter, config.delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
            raise UserError("data.delimiter must be comma, semicolon, tab, space, pipe or one ASCII character.")
        return delimiter
    tables = {delimiter: _regular_rows(lines, delimiter) for delimiter in ("\t", ";", "|", ",", SPACES)}
    if DECIMAL_MARKS.get(config.decimal or "") == "," and not any('"' in text for _, text in lines):
        tables[","] = []
    numbers = {delimiter: sum(map(is_number_like, _cells(rows))) for delimiter, rows in tables.items()}
    best = max("\t;|,", key=lambda delimiter: (numbers[delimiter], bool(tables[delimiter])))
    if numbers[SPACES] and _spaces_fit_better(best, tables[best], tables[SPACES]):
        return SPACES
    if best == "," and config.decimal is None:
        _refuse_lone_decimal_commas(name, lines, tables[best])
    return best if tables[best] else ";"  # one column, in which a comma is a decimal mark


def _regular_rows(lines: Lines, delimiter: str) -> list[TextRow]:
    """Return the rows of the usual width, or none if the delimiter does not split most rows."""
    rows = split_head(lines, delimiter)
    if not rows or (width := usual_width(rows)) == 1:
        return []
    later = rows[len(rows) // 2 :]
    return [row for row in rows if len(row.cells) == width] if any(len(row.cells) == width for row in later) else []


def _cells(rows: list[TextRow]) -> list[str]:
    return [cell for row in rows for cell in row.cells]


def _spaces_fit_better(rival: str, by_rival: list[TextRow], by_spaces: list[TextRow]) -> bool:
    """Judge by the later rows, which are past any title. Spaces in a column of text must not win."""
    rival_cells, cells = _cells(by_rival[len(by_rival) // 2 :]), _cells(by_spaces[len(by_spaces) // 2 :])
    if not by_rival:
        return True
    if rival != "\t" and len(by_rival) >= len(by_spaces):
        holding_rival = [cell for cell in cells if rival in cell]
        if holding_rival and not any(map(is_number_like, holding_rival)):
            return False
    if not any(map(is_number_like, rival_cells)):
        return True
    if len(by_spaces) < len(by_rival):
        return False
    if all(is_number_like(cell) or not cell.strip() for cell in rival_cells):
        return rival == "\t" and len(by_spaces) > len(by_rival)  # columns lined up by runs of tabs
    return all(is_number_like(cell) for cell in cells if rival in cell or rival == "\t")


def _refuse_lone_decimal_commas(name: str, lines: Lines, rows: list[TextRow]) -> None:
    """One name above pairs of digits is more likely one column of decimals than a title above two."""
    texts = dict(lines)
    if not rows or not all(re.fullmatch(r"-?\d+,\d+", texts[row.line].strip()) for row in rows):
        return
    if any(text.strip() and "," not in text for _, text in lines):
        raise UserError(
            f"{name}, line {rows[0].line}: '{texts[rows[0].line].strip()}' may be one number or two. "
            "Say which: data.decimal=comma or data.delimiter=comma."
        )


def ends_inside_vector(line: str, began_inside: bool) -> bool:
    """Whether a quoted vector goes on in the next line, as when NumPy printed it."""
    return (began_inside and '"' not in line) or bool(QUOTED_OPENING.search(line))


def lines_with_numbers_for_vectors(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Replace each vector in brackets by one number, so that its commas and spaces do not pass for the delimiter."""
    text = VECTOR.sub("0", whole := "".join(text for _, text in lines))
    return lines if text == whole else list(zip((line for line, _ in lines), text.split("\n"), strict=False))


def rows_with_numbers_for_vectors(name: str, rows: list[TextRow]) -> list[TextRow]:
    """Replace each vector in brackets by one number, so that its row does not pass for the header."""
    later = rows[len(rows) // 2 :]
    if all(any(map(TORN.fullmatch, row.cells[:-1])) and "]" in "".join(row.cells) for row in later):
        raise UserError(f"{name}, {later[0]} holds a vector that its delimiter splits. Put each vector in quotes.")
    columns = {at for row in later for at, cell in enumerate(row.cells) if VECTOR.fullmatch(cell.strip())}

    def masked(cells: list[str]) -> list[str]:
        return ["0.5" if at in columns and VECTOR.fullmatch(cell.strip()) else cell for at, cell in enumerate(cells)]

    return [row._replace(cells=masked(row.cells)) for row in rows] if columns else rows

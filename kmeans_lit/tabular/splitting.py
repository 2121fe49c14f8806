"""Find the delimiter of a text file, and split its first lines into cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import DECIMAL_MARKS, is_number_like

MAX_LINE_BYTES = 2 << 20
SPACES = " "  # stands for any run of spaces and tabs
DELIMITERS = {"tab": "\t", "\\t": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": SPACES}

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


def split_head(name: str, lines: list[str], config: DataConfig) -> tuple[str, list[TextRow]]:
    """Return the delimiter, and the rows that are not blank. The `lines` follow those of data.skip_rows."""
    # A vector in brackets stands for one number, or its commas and spaces would pass for the delimiter.
    delimiter = _find_delimiter(name, VECTOR.sub("0", "".join(lines)).split("\n"), config)
    if not (rows := _filled_rows(lines, delimiter, 1 + (config.skip_rows or 0))):
        raise UserError(f"{name} is empty{' after data.skip_rows' if config.skip_rows else ''}.")
    return delimiter, _with_numbers_for_vectors(name, rows)


def split_rows(lines: Iterable[str], delimiter: str, first: int) -> Iterator[TextRow]:
    """Yield rows of any width. The lines are numbered from `first`."""
    csv.field_size_limit(max(csv.field_size_limit(), 8 * MAX_LINE_BYTES))
    if delimiter == SPACES:
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == SPACES), 0
    for cells in reader:
        yield TextRow(first + start, cells, reader.line_num - start)
        start = reader.line_num


def _filled_rows(lines: list[str], delimiter: str, first: int = 0) -> list[TextRow]:
    return [row for row in split_rows(lines, delimiter, first) if "".join(row.cells).strip()]


def _find_delimiter(name: str, lines: list[str], config: DataConfig) -> str:
    if config.delimiter is not None:
        delimiter = DELIMITERS.get(config.delimiter, config.delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
            raise UserError("data.delimiter must be comma, semicolon, tab, space, pipe or one ASCII character.")
        return delimiter
    tables = {delimiter: _regular_rows(lines, delimiter) for delimiter in ("\t", ";", "|", ",", SPACES)}
    if DECIMAL_MARKS.get(config.decimal or "") == "," and '"' not in "".join(lines):
        tables[","] = []
    numbers = {delimiter: sum(map(is_number_like, _cells(rows))) for delimiter, rows in tables.items()}
    best = max("\t;|,", key=lambda delimiter: (numbers[delimiter], bool(tables[delimiter])))
    if numbers[SPACES] and _spaces_fit_better(best, tables[best], tables[SPACES]):
        return SPACES
    if best == "," and config.decimal is None:
        _refuse_lone_decimal_commas(name, lines, tables[best], 1 + (config.skip_rows or 0))
    return best if tables[best] else ";"  # one column, in which a comma is a decimal mark


def _regular_rows(lines: list[str], delimiter: str) -> list[TextRow]:
    """Return the rows of the usual width, or none if the delimiter does not split most rows."""
    rows = _filled_rows(lines, delimiter)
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


def _refuse_lone_decimal_commas(name: str, lines: list[str], rows: list[TextRow], first: int) -> None:
    """One name above pairs of digits is more likely one column of decimals than a title above two."""
    are_pairs = rows and all(re.fullmatch(r"-?\d+,\d+", lines[row.line].strip()) for row in rows)
    if are_pairs and any(line.strip() and "," not in line for line in lines):
        raise UserError(
            f"{name}, line {first + rows[0].line}: '{lines[rows[0].line].strip()}' may be one number or two. "
            "Say which: data.decimal=comma or data.delimiter=comma."
        )


def ends_inside_vector(line: str, began_inside: bool) -> bool:
    """Whether a quoted vector goes on in the next line, as when NumPy printed it."""
    return (began_inside and '"' not in line) or bool(QUOTED_OPENING.search(line))


def _with_numbers_for_vectors(name: str, rows: list[TextRow]) -> list[TextRow]:
    """Replace each vector in brackets by one number, so that its row does not pass for the header."""
    later = rows[len(rows) // 2 :]
    if all(any(map(TORN.fullmatch, row.cells[:-1])) and "]" in "".join(row.cells) for row in later):
        raise UserError(f"{name}, {later[0]} holds a vector that its delimiter splits. Put each vector in quotes.")
    columns = {at for row in later for at, cell in enumerate(row.cells) if VECTOR.fullmatch(cell.strip())}

    def masked(cells: list[str]) -> list[str]:
        return ["0.5" if at in columns and VECTOR.fullmatch(cell.strip()) else cell for at, cell in enumerate(cells)]

    return [row._replace(cells=masked(row.cells)) for row in rows] if columns else rows

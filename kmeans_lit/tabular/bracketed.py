"""A vector in brackets is one number to the rules that find a text's delimiter and header."""

import re

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.header import TextRow

_OPENING = r"(?:(?:np\.)?array\(|tensor\()?\[+\s*"
_NUMBER = r"(?:np\.\w+\()?(?:[-+]?\.?\d[\d.eE+-]*|nan|NaN|null|None|\.\.\.)\)?"
VECTOR = re.compile(rf"{_OPENING}{_NUMBER}[,\s]+{_NUMBER}[^\[\]\"]*(?:\]+(?:, \w+=[^()\"]*\)|\))?|\Z)")
QUOTED_OPENING = re.compile(rf'"{_OPENING}{_NUMBER}[^\]"]*$')
TORN = re.compile(rf"\s*{_OPENING}{_NUMBER}\s*")


def ends_inside_vector(line: str, began_inside: bool) -> bool:
    """NumPy prints a vector over many lines."""
    return (began_inside and '"' not in line) or bool(QUOTED_OPENING.search(line))


def lines_with_numbers_for_vectors(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    text = VECTOR.sub("0", whole := "".join(text for _, text in lines))
    return lines if text == whole else list(zip((line for line, _ in lines), text.split("\n"), strict=False))


def rows_with_numbers_for_vectors(name: str, rows: list[TextRow]) -> list[TextRow]:
    later = rows[len(rows) // 2 :]
    if all(any(map(TORN.fullmatch, row.cells[:-1])) and "]" in "".join(row.cells) for row in later):
        raise UserError(f"{name}, {later[0]} holds a vector that its delimiter splits. Put each vector in quotes.")
    columns = {at for row in later for at, cell in enumerate(row.cells) if VECTOR.fullmatch(cell.strip())}

    def masked(cells: list[str]) -> list[str]:
        return ["0.5" if at in columns and VECTOR.fullmatch(cell.strip()) else cell for at, cell in enumerate(cells)]

    return [row._replace(cells=masked(row.cells)) for row in rows] if columns else rows

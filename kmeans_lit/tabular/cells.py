"""Numbers in cells of text: plain ones, and amounts such as $1,200.50, (300), 1.200,50 € and 12%."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.columns import MISSING

PLAIN_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
# Also what only a person reads as a number, such as $1,200 or 5%. A column of these is numeric, so that it gets
# an error where it would otherwise be left out as text.
NUMBER_LIKE = (
    "(?i)^[\"'(]?[-+\u2212]?[$€£¥₹]? ?-?"
    "((\\d{1,3}([.,' \u00a0\u202f]\\d{3})+|\\d+)([.,]\\d+|\\.)?|[.,]\\d+|inf|infinity)([ed][-+]?\\d+)?"
    "[ \u00a0]?[%$€£]?[\"')]?$"
)
# What people write for a measurement, but is too like text to be an error: 5 kg, USD 20, <0.5, ="12", TRUE.
QUANTITY = (
    r'(?i)^(([<>≤≥~≈]=? ?|[a-z]{0,2}\p{Sc} ?|(usd|eur|gbp|chf|inr|rs\.?) ?|=")?[-+]?\p{Nd}+(,\d+)*(\.\d+)?'
    r'( ?[\pL°%"][\pL°²³/.]{0,7})?|true|false)$'
)
MISSING_NUMBER = (*MISSING, "none", "-nan")
DECIMAL_MARKS = {".": ".", "point": ".", "dot": ".", ",": ",", "comma": ","}
EITHER_MARK = r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$"  # 1.234 may have decimals, or be in the thousands

CURRENCIES = "USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR"
SIGN = rf"(?P<sign>%|[A-Z]{{0,2}}\p{{Sc}}|{CURRENCIES}|Rs\.?|kr\.?|zł|Kč|元|円)"
BLANKS, MINUS = " \u00a0\u202f", "-\u2212"
# For each decimal mark, the pattern of the numbers that cannot be read with the other mark.
SHOWS = {
    mark: rf"[{mark}](\d\d?|\d{{4,}})(\D*$|e)|[{other}]\d{{3}}[.,]\d|(^\D*0?|\d{{4}})[{mark}]\d"
    for mark, other in (".,", ",.")
}


def is_number_like(cell: str) -> bool:
    return bool(re.match(NUMBER_LIKE, cell.strip()))


def is_word(cell: str) -> bool:
    return not is_number_like(cell) and cell.strip().lower() not in MISSING_NUMBER


@dataclass(frozen=True)
class Notation:
    """How a file writes its numbers."""

    decimal: str = "."
    grouped: bool = False  # whether 1,234 may be a thousand and more, which only data.decimal can vouch for
    shown: bool = False  # whether some number shows the decimal mark beyond doubt
    semicolons: bool = False

    def read(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers, and which cells are neither a number nor missing. Both of those are NaN."""
        values = plain_floats(cells) if self.decimal == "." or cells.type != pa.string() else None
        if values is None:
            values = plain_floats(cells := self._standardize(cells))
        if values is not None:
            return values, np.zeros(len(cells), bool)
        valid = matching(cells, PLAIN_NUMBER)
        return to_floats(pc.if_else(valid, cells, None)), ~valid & is_filled(cells)

    def numbers(self, cells: pa.Array) -> np.ndarray:
        """Return the numbers, with NaN for any other cell."""
        return self.read(cells)[0]

    def _standardize(self, cells: pa.Array) -> pa.Array:
        cells = present(cells)
        if self.grouped:
            separator = "[,' \u00a0\u202f]" if self.decimal == "." else "[.' \u00a0\u202f]"
            in_groups = matching(cells, rf"^[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{self.decimal}]\d*)?$")
            cells = pc.if_else(in_groups, pc.replace_substring_regex(cells, separator, ""), cells)
        if self.decimal == ",":
            # A point has no meaning here, and must not pass for the decimal mark.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        return cells


def tally(cells: pa.Array) -> np.ndarray:
    """Count a column's numbers and its words. Missing cells are neither."""
    if cells.type != pa.string() and not is_number(cells.type):
        return np.array([0, len(cells) - cells.null_count])
    if (values := plain_floats(cells)) is not None:
        return np.array([np.count_nonzero(~np.isnan(values)), 0])
    counted = pc.value_counts(cells)  # text columns mostly repeat a few values
    texts, counts = present(counted.field("values")), counted.field("counts").to_numpy()
    numeric = matching(texts, NUMBER_LIKE)
    return np.array([counts[numeric].sum(), counts[is_filled(texts) & ~numeric].sum()])


def quantity_among(cells: pa.Array) -> str | None:
    """Return an example if most cells of a text column are quantities, placeholders such as "-" aside."""
    cells = present(cells)
    cells = cells.filter(matching(cells, r"[\pL\pN]"))
    quantities = cells.filter(matching(cells, QUANTITY))
    return quantities[0].as_py() if 2 * len(quantities) > len(cells) else None


def stated_notation(decimal: str | None) -> Notation | None:
    if decimal is not None and decimal not in DECIMAL_MARKS:
        raise UserError(f"data.decimal must be point or comma, not {decimal!r}.")
    return None if decimal is None else Notation(DECIMAL_MARKS[decimal], grouped=True)


def infer_notation(cells: pa.Array, semicolons: bool) -> Notation | None:
    """Tell the decimal mark from cells of all columns. Return None if it matters, and none of them shows it."""
    either, votes = matching(cells, EITHER_MARK), {}
    for mark, other in (".,", ",."):
        bare = matching(cells, rf"^\s*[-+]?(\d*|\d{{1,3}}[{other}]\d{{3}})[{mark}]\d+([eE][-+]?\d+)?\s*$")
        votes[mark] = int((bare & ~either).sum())
    # Semicolons suggest a country where the point may separate thousands.
    if not any(votes.values()) and matching(cells.filter(either), "[.,]" if semicolons else ",").any():
        if len(shown := marks_shown(cells)) != 1:
            return None
        votes[shown.pop()] = 1
    return Notation("," if votes[","] > votes["."] else ".", shown=any(votes.values()), semicolons=semicolons)


def marks_shown(cells: pa.Array) -> set[str]:
    """Return the decimal marks that some number shows, be it in the millions or a sum of money."""
    numbers = cells.filter(matching(pc.utf8_trim_whitespace(cells), NUMBER_LIKE))
    return {mark for mark in ".," if matching(numbers, SHOWS[mark]).any()}


def holds(cells: pa.Array, character: bytes) -> bool:
    """Search all cells of text at once, many times faster than cell by cell."""
    return character in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()


def present(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_NUMBER)), None, cells)


def matching(cells: pa.Array, pattern: str) -> np.ndarray:
    """A missing cell does not match."""
    return pc.fill_null(pc.match_substring_regex(cells, pattern), False).to_numpy(zero_copy_only=False)


def is_filled(cells: pa.Array) -> np.ndarray:
    return cells.is_valid().to_numpy(zero_copy_only=False)


def is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def plain_floats(cells: pa.Array) -> np.ndarray | None:
    """Return the numbers if all are plain. Those need no pattern, which is slow to compile for each of many columns."""
    with suppress(pa.ArrowInvalid):
        to_floats(cells[:8])  # text fails here, and cheaply
        return to_floats(cells)
    return None


def to_floats(cells: pa.Array, dtype: str = "float64") -> np.ndarray:
    return cells.cast(dtype, safe=False).to_numpy(zero_copy_only=False)


def sign_among(cells: pa.Array) -> str:
    """Return the commonest currency or percent sign, if there is any."""
    counted = pc.value_counts(pc.struct_field(pc.extract_regex(cells, SIGN), "sign").drop_null())
    return counted.field("values")[int(np.argmax(counted.field("counts")))].as_py() if len(counted) else ""


def decimal_mark(cells: pa.Array, sign: str, notation: Notation) -> str | None:
    """Return the mark that data.decimal gives, or else the column, or else its table. Return None if none tells."""
    if notation.grouped:
        return notation.decimal
    cells = _unsigned(cells, sign)
    votes = {mark: int(matching(cells, SHOWS[mark]).sum()) for mark in ".,"}
    if any(votes.values()):
        if notation.shown:  # one stray 1,5 must not turn a column of 1.234 into thousands
            votes[notation.decimal] += int(matching(cells, rf"^\d+[{notation.decimal}]\d{{3}}$").sum())
        return max(votes, key=votes.__getitem__)
    if not matching(cells, r"\d[.,]\d").any():
        return notation.decimal
    if sign in ("$", "£", "¥", "₹") and not matching(cells, r"\.").any() and notation.decimal == ".":
        return "."
    plain = not sign and not notation.semicolons and not matching(cells, ",").any()  # as without a preparation
    return notation.decimal if notation.shown or plain else None


def read_amounts(cells: pa.Array, sign: str, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers, and which cells are neither a number nor missing. Both of those are NaN."""
    if not sign and decimal == "." and (values := plain_floats(cells)) is not None:
        return values, np.zeros(len(cells), bool)
    cells = present(cells)
    bare = _unsigned(cells, sign)
    signed = pc.fill_null(pc.not_equal(cells, bare), False).to_numpy(zero_copy_only=False)
    if sign:
        bare = pc.if_else(signed & matching(bare, "^-$"), "0", bare)  # as accounts write a zero
    separator = f"[{',' if decimal == '.' else '.'}'\u2019{BLANKS}]"
    whole = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?({separator}\d\d)+{separator}\d{{3}}|\d+"  # also in lakhs
    number = rf"[{BLANKS}]*(({whole})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?[{BLANKS}]*"
    valid = matching(bare, rf"^([{MINUS}+]?{number}|{number}-|\({number}\))$")
    digits = pc.utf8_trim(pc.if_else(valid, bare, None), f"()+{BLANKS}{MINUS}")
    digits = pc.replace_substring(pc.replace_substring_regex(digits, separator, ""), ",", ".")
    values = np.where(matching(bare, f"^[{MINUS}(]|-$"), -1, 1) * to_floats(digits) + 0.0
    if sign == "%":  # a bare 0.5 may be a half, or half a percent
        valid &= signed | (values == 0)
    return np.where(valid, values, np.nan), ~valid & is_filled(cells)


def _unsigned(cells: pa.Array, sign: str) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.replace_substring(cells, sign, "", max_replacements=1)) if sign else cells

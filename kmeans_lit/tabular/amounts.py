"""Numbers as accounts write them: $1,200.50, (300), 1.200,50 € and 12%."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.tabular.cells import Notation, matching, present, to_floats

CURRENCIES = "USD|EUR|GBP|CHF|INR|JPY|CNY|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR"
SIGN = rf"(?P<sign>%|[A-Z]{{0,2}}\p{{Sc}}|{CURRENCIES}|Rs\.?|kr\.?|zł|Kč|元|円)"
SPACES, MINUS = " \u00a0\u202f", "-\u2212"
# What only a number with this decimal mark looks like.
SHOWS = {
    mark: rf"[{mark}](\d\d?|\d{{4,}})(\D*$|e)|[{other}]\d{{3}}[.,]\d|(^\D*0?|\d{{4}})[{mark}]\d"
    for mark, other in (".,", ",.")
}


def sign_among(cells: pa.Array) -> str:
    """Return the commonest currency or percent sign, if there is any."""
    counted = pc.value_counts(pc.struct_field(pc.extract_regex(cells, SIGN), "sign").drop_null())
    return counted.field("values")[int(np.argmax(counted.field("counts")))].as_py() if len(counted) else ""


def decimal_mark(cells: pa.Array, sign: str, notation: Notation) -> str | None:
    """Go by data.decimal, the column and the rest of its table, in that order. None says that nothing tells."""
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
    if not sign and decimal == ".":
        with suppress(pa.ArrowInvalid):
            return to_floats(cells), np.zeros(len(cells), bool)
    cells = present(cells)
    bare = _unsigned(cells, sign)
    signed = pc.fill_null(pc.not_equal(cells, bare), False).to_numpy(zero_copy_only=False)
    if sign:
        bare = pc.if_else(pa.array(signed & matching(bare, "^-$")), "0", bare)  # as accounts write a zero
    separator = f"[{',' if decimal == '.' else '.'}'\u2019{SPACES}]"
    whole = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?({separator}\d\d)+{separator}\d{{3}}|\d+"  # also in lakhs
    number = rf"[{SPACES}]*(({whole})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?[{SPACES}]*"
    valid = matching(bare, rf"^([{MINUS}+]?{number}|{number}-|\({number}\))$")
    digits = pc.utf8_trim(pc.if_else(pa.array(valid), bare, None), f"()+{SPACES}{MINUS}")
    digits = pc.replace_substring(pc.replace_substring_regex(digits, separator, ""), ",", ".")
    values = np.where(matching(bare, f"^[{MINUS}(]|-$"), -1, 1) * to_floats(digits) + 0.0
    if sign == "%":  # a bare 0.5 may be a half, or half a percent
        valid &= signed | (values == 0)
    return np.where(valid, values, np.nan), ~valid & cells.is_valid().to_numpy(zero_copy_only=False)


def _unsigned(cells: pa.Array, sign: str) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.replace_substring(cells, sign, "", max_replacements=1)) if sign else cells

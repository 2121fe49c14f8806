"""Tell a column that names the rows from one that measures them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.tabular.cells import is_number, is_number_like, matching, present
from kmeans_lit.tabular.table import Table

SAVED_INDEX = re.compile(r"unnamed: 0(\.\d+)?|__index_level_\d+__|\.\.\.1|row[._ ]?names?", re.IGNORECASE)
ID_WORDS = {"id", "uid", "uuid", "guid", "identifier"}
ID_ENDINGS = ("编号", "序号", "編號", "序號", "番号", "번호")
# These also name measurements (NO is a gas), so the values must bear them out.
COUNTER_NAME = re.compile(
    r"#|№|index|idx|level_0|obs|key|(row|record|serial|line|s|sl|sr)?[._ ]*(no|nr|num|number)?\.?"
)
COUNTER_ENDINGS = ("id", "no", "no.", "nr", "number", "nummer", "index", "key", "code")
# Matched with all but the letters removed. A "customer number" may be a count, so it must be distinct as well.
THINGS = (
    "(user|customer|cust|client|kunden|member|patient|student|employee|emp|account|order|invoice|product|item|movie)"
)
CONTACT = "zip(code)?|post(al)?code|plz|postleitzahl|(tele)?phone(no|number)"
CODE_NAME = re.compile(rf"{THINGS}(id|key)|{CONTACT}|ssn|sku|isbn")
NUMBERED_THING = re.compile(rf"{THINGS}(no|nr|num|number|nummer|code)|(tele)?phone")
# These may also name an amount or a count, so the numbers must be long.
LONG_CODE_NAME = re.compile(
    r"(\b(mobile?|cell|tel|(tele)?(phone|fon)|fax|card|account|acct|ean|upc|gtin|barcode|imei)|手机|电话|卡号|账号)"
    r" ?(no|nr|num|number|nummer|code|号码?|\d+)?$"
)
LEAST_LONG_CODE = 1e7
DATE_NAME = re.compile(r"date|datum|fecha|day|日期|日付", re.IGNORECASE)
MIN_ROWS_TO_TRUST_A_COUNT = 10
MOSTLY = 0.9  # of the values of an identifier are distinct, where a few rows were entered twice
TEXT, DATES = "text", "dates or times"
SAVED, IDENTIFIER, ROW_NUMBER = IDENTIFIERS = "a saved index", "an identifier", "the row number"
SHARED_CODE = "a code that rows share"  # such as a zip code, which cannot stand for a row
# Words that mark a key, in the name of a column that is no feature anyway.
KEY_WORDS = ID_WORDS | {"ids", "key", "hash", "url", "uri", "path", "file", "filename"}
LONGEST_KEY = 1024


def identifier_reason(table: Table, column: int, cells: pa.Array, values: np.ndarray) -> str | None:
    """Return why the column is plainly an identifier, going by its name and a sample in any order, or else None."""
    name = table.names[column] if table.names else None
    if name is not None and (name in table.saved_index or SAVED_INDEX.fullmatch(name)):
        return SAVED
    values = values[~np.isnan(values)]
    if not len(values) or (values != np.round(values)).any():
        return None
    if name == "" and column == 0:
        return SAVED
    if holds_date_numbers(table, column, cells):
        return DATES
    distinct = len(np.unique(values)) >= MOSTLY * len(values)
    if (name and _is_named_as_identifier(name, values, distinct)) or (distinct and _is_zero_padded(cells)):
        return IDENTIFIER
    return ROW_NUMBER if _is_unnamed_first(table, column) and counts_rows(values) and values.min() in (0, 1) else None


def may_identify(table: Table, column: int, cells: pa.Array) -> bool:
    """Whether later rows could still show a column of numbers to be an identifier."""
    long_counter = LEAST_LONG_CODE + np.arange(MIN_ROWS_TO_TRUST_A_COUNT)
    if _is_unnamed_first(table, column) or _is_named_as_identifier(table.column_name(column), long_counter, True):
        return True
    texts = (cell.as_py() or "" for cell in cells) if cells.type == pa.string() else ()
    if not re.fullmatch(r"\d{4,}", first := next(filter(is_number_like, texts), "").strip()):
        return False
    cells = present(cells).drop_null()  # long whole numbers, which may be padded with zeros further on
    return first.startswith("0") or len(pc.unique(cells)) >= MOSTLY * len(cells)


def _is_unnamed_first(table: Table, column: int) -> bool:
    """R calls its row names X once they have been saved and read back."""
    names = table.names or [""]
    return column == 0 and (not names[0] or (names[0] == "X" and "Y" not in names))


def names_rows(name: str, cells: pa.Array) -> bool:
    """Whether a column that is no feature is a key to join by: it is named as one, or holds distinct single words."""
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    if pa.types.is_nested(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_temporal(cells.type):
        return False
    if _is_named_as_key(name):
        return True
    if cells.type == pa.string():
        if pc.any(pc.or_(pc.match_substring(cells, " "), pc.greater(pc.binary_length(cells), LONGEST_KEY))).as_py():
            return False
    elif not (pa.types.is_integer(cells.type) or pa.types.is_fixed_size_binary(cells.type)):
        return False
    return bool(pc.count_distinct(cells).as_py() >= 0.99 * len(cells))


def key_reason(name: str, cells: pa.Array, reason: str) -> str:
    """Return the reason to show for an identifying column that was left out, which depends on its being distinct."""
    letters = "".join(_words(name))
    named = _is_named_as_key(name) or any(re.fullmatch(form, letters) for form in (THINGS, NUMBERED_THING, CODE_NAME))
    if not (reason == IDENTIFIER or (reason == TEXT and named and cells.type == pa.string())):
        return reason
    cells = (present(cells) if cells.type == pa.string() else cells).drop_null()
    return IDENTIFIER if len(pc.unique(cells)) >= MOSTLY * len(cells) else SHARED_CODE


def naming_rank(name: str, reason: str) -> int:
    """Rank a column as a name for rows: an identifier, then distinct values, a zip code or phone, and a row number."""
    if re.fullmatch(CONTACT, "".join(_words(name))) or LONG_CODE_NAME.search(" ".join(_words(name))):
        return 2
    return {IDENTIFIER: 0, SAVED: 3, ROW_NUMBER: 3}.get(reason, 1)


def counts_rows(values: np.ndarray) -> bool:
    """Whether the values, once sorted, rise by one, with room for a few deleted rows. Each shard may count anew."""
    found, counts = np.unique(values, return_counts=True)
    steady = (np.diff(found) == 1) & (np.diff(counts) == 0)
    return bool(len(found) >= MIN_ROWS_TO_TRUST_A_COUNT * counts.max(initial=1) and steady.mean() >= MOSTLY)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[^A-Z])(?=[A-Z])", " ", name).lower()) or [""]


def _is_named_as_key(name: str) -> bool:
    words = _words(name)
    has_key_word = words[-1] in KEY_WORDS or words[0] in ID_WORDS
    return has_key_word or name.endswith(ID_ENDINGS) or bool(SAVED_INDEX.fullmatch(name))


def _is_named_as_identifier(name: str, values: np.ndarray, distinct: bool) -> bool:
    words = _words(name)
    if words[-1] in ID_WORDS or name.endswith(ID_ENDINGS):
        return True
    if distinct and (words[0] in ID_WORDS or (words[-1] == "key" and len(words) > 1)):
        return True
    if values.min() >= LEAST_LONG_CODE and LONG_CODE_NAME.search(" ".join(words)):
        return True
    letters = "".join(words)
    numbered = NUMBERED_THING.fullmatch(letters) or (name.endswith("#") and re.fullmatch(THINGS, letters))
    if CODE_NAME.fullmatch(letters) or (distinct and numbered):
        return True
    name = name.lower()
    consecutive = counts_rows(values) or (len(values) > 2 and bool((np.diff(np.sort(values)) == 1).all()))
    if COUNTER_NAME.fullmatch(name) and name != "s":
        return consecutive or (distinct and name in ("#", "index", "idx", "level_0", "row"))
    return consecutive and name.endswith(COUNTER_ENDINGS)


def holds_date_numbers(table: Table, column: int, cells: pa.Array) -> bool:
    """Whether it is named as dates are, and all its numbers are written like 20240131."""
    if not DATE_NAME.search(table.column_name(column)) or not (cells.type == pa.string() or is_number(cells.type)):
        return False
    values = table.notation.numbers(cells)
    values = values[~np.isnan(values)]
    return len(values) > 0 and all(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d\.0", str(x)) for x in values)


def _is_zero_padded(cells: pa.Array) -> bool:
    if cells.type != pa.string() or matching(cells, r"^\s*0\d{3,}\s*$").sum() < MIN_ROWS_TO_TRUST_A_COUNT:
        return False
    return not matching(cells, r"^\s*\d{1,3}\s*$").any()

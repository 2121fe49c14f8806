"""The kinds of columns, how each is read, and the numbering of categories and classes. Nothing here needs Arrow."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from kmeans_lit.errors import UserError

MOST_CATEGORIES = 1000
TOO_MANY = "too many categories"

# How a missing label, category or number is spelt, in lower case.
MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")
MAX_CLASSES = 50_000


class Kind(StrEnum):
    """What a column holds. Checkpoints, summaries and snapshots store these values."""

    NUMBER = "number"
    AMOUNT = "amount"  # a number whose text may have a currency and separators; only while a table is read
    COMPRESSED = "compressed amount"  # a number that is clustered by its logarithm; only in a preparation
    DATE = "date"  # as days since 1970
    CATEGORY = "category"
    TRUTH = "true/false"  # as 1 and 0


class ColumnReading(NamedTuple):
    """How the cells of one feature become one number each."""

    kind: Kind = Kind.NUMBER
    sign: str = ""  # of an amount
    form: str = ""  # an amount's decimal mark, or "dmy" or "mdy" for dates like 31/01/2024
    values: Sequence[str] = ()  # a category's number is its place among these, or their count if it is none of them
    closed: bool = False  # whether `values` is complete, or grows as the rows are read
    asked: bool = False  # whether the user or a model chose this column, so that it may not be left out
    log: bool = False  # whether data.log names it
    name: str = ""
    last_year: int | None = None  # that a date's year of two digits may stand for

    @property
    def is_numeric(self) -> bool:
        return self.kind in (Kind.NUMBER, Kind.AMOUNT)


# A model's features, which pick and order a table's columns: their names, and perhaps how the fit read them.
Expected = list[str] | dict[str, ColumnReading] | None


def category_name(value: object) -> str:
    """Return a cell's category. 3.0 is 3, since one missing value turns a column of integers into floats."""
    text = class_name(value) or (value if isinstance(value, str) else "")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(text.split()))


def category_key(name: str) -> str:
    """Return the form that all spellings of a category share."""
    return unicodedata.normalize("NFKC", name).casefold().strip("\0\u200b\ufeff ").rstrip(".,;")


def numbers_among(missing_values: Iterable[str]) -> list[float]:
    return [float(value) for value in missing_values if re.fullmatch(r"(?i)[-+]?(\d*\.?\d+\.?(e[-+]?\d+)?|inf)", value)]


class CategoryCoder:
    """Numbers the categories in the order it meets them, regardless of case. Each has its first spelling."""

    def __init__(self, values: Sequence[str], closed: bool) -> None:
        self.values, self.closed = list(values), closed
        self.codes = {category_key(name): code for code, name in enumerate(values)}

    def encode(self, values: Iterable[object]) -> list[float]:
        return [self._code(category_name(value)) for value in values]

    def _code(self, name: str) -> float:
        if (key := category_key(name)) not in self.codes:
            if key in MISSING:
                return float("nan")
            if self.closed:
                return len(self.values)
            self.codes[key] = len(self.values)
            self.values.append(name)
        return self.codes[key]


def commonest_spellings(names: Sequence[str], cells: Iterable[object]) -> list[str]:
    counts = Counter(map(category_name, cells))
    ranked = sorted(counts, key=lambda name: (-counts[name], len(name), name))
    spellings = {category_key(name): name for name in reversed(ranked)}
    return [spellings.get(category_key(name), name) for name in names]


def class_name(value: object) -> str:
    """Return the class that a label stands for, or the empty string for none."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)  # one missing label turns a column of integers into floats
    name = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return "" if name.lower() in MISSING else name


def unlabelled_note(spellings: Mapping[str, int]) -> list[str]:
    """Point out the labels, such as NA, that count as missing although they might be a class."""
    rows, names = sum(spellings.values()), " or ".join(map(repr, sorted(spellings)[:4]))
    note = f"{rows:,} row{'s have' if rows > 1 else ' has'} the label {names}, which counts as no label."
    return [f"{note} If it is a class, give it another name."] if rows else []


class ClassCoder:
    """Numbers the classes in the order it meets them."""

    def __init__(self, classes: Iterable[str] = ()) -> None:
        self.codes = {name: code for code, name in enumerate(classes)}

    def encode(self, values: Iterable[object]) -> np.ndarray:
        codes = [self.codes.setdefault(name, len(self.codes)) if name else -1 for name in map(class_name, values)]
        check_class_count(len(self.codes))
        return np.array(codes, np.int32)


def check_class_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise UserError(f"data.label has over {MAX_CLASSES:,} different values. Name a column of classes, not of ids.")

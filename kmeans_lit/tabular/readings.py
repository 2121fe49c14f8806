"""How the cells of a feature become one number each."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kmeans_lit.tabular.classes import MISSING, class_name

NUMBER, AMOUNT, DATE, CATEGORY, TRUTH = "number", "amount", "date", "category", "true/false"
MOST_CATEGORIES = 1000
TOO_MANY = "too many categories"


class Reading(NamedTuple):
    """An amount is text that may have a sign and separators. A date is days since 1970, and true is 1."""

    kind: str = NUMBER
    sign: str = ""  # of an amount
    form: str = ""  # an amount's decimal mark, or "dmy" or "mdy" for dates like 31/01/2024
    values: Sequence[str] = ()  # a category's number is its place among these, or their count if it is none of them
    closed: bool = False  # whether `values` is complete, or grows as the rows are read
    asked: bool = False  # whether the user or a model chose this column, so that it may not be left out
    log: bool = False  # whether data.log names it
    name: str = ""


# A model's features, which pick and order a table's columns: their names, and perhaps how the fit read them.
Expected = list[str] | dict[str, Reading] | None


def category_name(value: object) -> str:
    """One missing value turns a column of integers into floats, in a file too."""
    text = class_name(value) or (value if isinstance(value, str) else "")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(text.split()))


def category_key(name: str) -> str:
    """What all spellings of a category share."""
    return unicodedata.normalize("NFKC", name).casefold().strip("\0\u200b\ufeff ").rstrip(".,;")


class CategoryCoder:
    """Numbers the categories in the order it meets them, regardless of case. Each keeps its first spelling."""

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

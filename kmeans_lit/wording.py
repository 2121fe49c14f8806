"""Users' names and our numbers, made fit to show in a message, a terminal, a plot or a page."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from math import floor, isfinite, log10
from statistics import median

_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and Indic scripts
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_WORD = re.compile(r"[A-Za-z\d]+|.")  # other scripts may have no spaces

Formatter = Callable[[float], str]

_PLAIN = (1e-5, 1e15)  # magnitudes that are written without an exponent
_MOST_DIGITS = 12  # beyond these, means differ by rounding alone
_GROUPED_FROM = 10_000  # so that a year is 2008


def printable(value: object, limit: int | None = None) -> str:
    """Return `value` on one line of at most `limit` characters, with control characters spelt out."""
    text = "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE and char not in _JOINERS else char
        for char in str(value)
    )
    return text if limit is None or len(text) <= limit else text[: limit - 1] + "…"


def shortened(names: Sequence[str], limit: int) -> list[str]:
    """Cut each name to `limit` characters. To those that would then read alike, add all from where they differ."""
    cut = [printable(name, limit) for name in names]
    for text in (text for text, uses in Counter(cut).items() if uses > 1 and text.endswith("…")):
        alike = {at: _WORD.findall(printable(names[at])) for at in range(len(names)) if cut[at] == text}
        start = sum(1 for _ in takewhile(lambda words: len(set(words)) == 1, zip(*alike.values(), strict=False)))
        for at, words in alike.items():
            cut[at] += "".join(words[start:])
    return cut


def number(value: int | None) -> str:
    return "-" if value is None else f"{value:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    *first, last = map(str, items if len(items) <= most else [*items[: most - 1], f"{len(items) - most + 1:,} more"])
    return f"{', '.join(first)} and {last}" if first else last


def listing(names: list[str], most: int = 12, hint: str = "") -> str:
    """Return such as "a, b and 3 more", with the `hint` if some are left out."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more{hint}" if len(names) > most else "")


def column_format(
    values: Iterable[float], digits: int = 3, grouped: bool = False, spread: float | None = None
) -> Formatter:
    """Return one format for a column: `digits` digits of its median, and at least two of its `spread` or range."""
    found = [float(value) for value in values if isfinite(value)]
    sizes = [abs(value) for value in found if value] or [1.0]
    largest, spread = max(sizes), max(found, default=0) - min(found, default=0) if spread is None else spread
    last = _place(median(sizes)) - digits + 1  # the power of ten of the last digit
    last = max(min(last, _place(spread) - 1) if spread else last, _place(largest) - _MOST_DIGITS)
    if not _PLAIN[0] <= largest < _PLAIN[1]:
        return f"{{:.{_place(largest) - last}e}}".format
    most = max(0, -last)
    decimals = next(few for few in range(most + 1) if all(round(value, few) == round(value, most) for value in found))
    return f"{{:z{',' if grouped or largest >= _GROUPED_FROM else ''}.{decimals}f}}".format


def percent(share: float, decimals: int = 0) -> str:
    """Write a share so that only exactly 0 shows as 0%, and only exactly 1 as 100%."""
    step = 10 ** -(decimals + 2)
    if 1e-12 < share < step / 2:
        return f"<{step:.{decimals}%}"
    return f">{1 - step:.{decimals}%}" if 1e-12 < 1 - share <= step / 2 else f"{share:.{decimals}%}"


def _place(size: float) -> int:
    return floor(log10(size))

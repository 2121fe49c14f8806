"""Dates as days since 1970, with the time of day as the fraction. A time with a zone is taken in UTC."""

from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.tabular.cells import is_filled, matching, present, to_floats

ORDERS = {"dmy": "day/month/year", "mdy": "month/day/year"}
MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
MONTH_NUMBERS = {name[:letters]: at for at, name in enumerate(MONTHS, 1) for letters in (3, 4, 9)}
GAP = r"(?:st|nd|rd|th)?(?:[-/年月]|[.,]? +|\.)"
TIME = (
    r"(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<zone>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
PATTERN = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?(?P<a>\d{{1,4}}|[a-z]{{3,9}}){GAP}"
    rf"(?P<b>\d{{1,4}}|[a-z]{{3,9}})(?:{GAP}(?P<c>\d{{1,4}})[日.]?)?(?:{TIME})?$"
)
YEAR_LAST = r"^\s*([a-zA-Z]+\.?,? +)?\d\d?[-/. ]+\d\d?[-/. ]+\d\d"
LAST_YEAR = 2040  # that two digits stand for: 41 is 1941
MONTH_YEARS = 1800, 2199  # of a date without a day, since 4711-02 is a code
# What databases write for "none" or "no end". Either would outweigh all the real dates.
NO_DATE = r"^0000[-/.]?00[-/.]?00|^00[-/.]00[-/.]0000|^0001-01-01|^0?1[-/.]0?1[-/.]0001"
FIRST_DAY, LAST_DAY = np.array(["0001-01-03", "9998-12-30"], "datetime64[D]").astype(float)
PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def read_dates(cells: pa.Array, order: str, last_year: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the days, and which cells are neither a date nor missing. Without an `order`, 31/01/2024 is no date."""
    if not is_date(cells.type):
        cells = present(cells.cast(pa.string()))
        with suppress(pa.ArrowInvalid):
            cells[:8].cast(pa.timestamp("us"))  # other forms fail here, and cheaply
            cells = cells.cast(pa.timestamp("us"))
    if is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms")) if pa.types.is_date(cells.type) else cells
        days = to_floats(cells.cast(pa.int64())) / PER_DAY[cells.type.unit]
    else:
        coded = cells.dictionary_encode(null_encoding="encode")  # days repeat
        days = _parse(coded.dictionary, order, last_year or LAST_YEAR)[coded.indices.to_numpy()]
    if (bad := np.isnan(days) & is_filled(cells)).any():
        bad &= ~matching(cells, NO_DATE)
    return np.where((days > FIRST_DAY) & (days < LAST_DAY), days, np.nan), bad


def orders_shown(cells: pa.Array) -> dict[str, int]:
    """Count the cells that are dates in only one of the orders."""
    day_first, month_first = (~np.isnan(read_dates(cells, order)[0]) for order in ORDERS)
    return {"dmy": int((day_first & ~month_first).sum()), "mdy": int((month_first & ~day_first).sum())}


def leaping_a_century(cells: pa.Array, order: str) -> np.ndarray:
    """Return which years of two digits would lie in the future, in a column that also has some of the last century."""
    days, bygone = (read_dates(cells, order, last_year)[0] for last_year in (LAST_YEAR, date.today().year))
    return (days > bygone) & (days < np.datetime64("2000-01-01").astype(float)).any()


def may_start_with_year(cells: pa.Array) -> bool:
    """Whether dates like 24-01-31 look more like those of a few years than like the 24th of a month in many."""
    parts = pc.extract_regex(cells, r"^\s*(?P<first>\d\d)[-/.](?:0\d|1[0-2])[-/.](?P<last>\d\d)(?:\s|$)").drop_null()
    if not len(parts) or len(parts) < matching(cells, YEAR_LAST).sum():
        return False
    first, last = (to_floats(pc.struct_field(parts, name)) for name in ("first", "last"))
    return bool(last.min() >= 1 and last.max() <= 31 and np.ptp(first) < np.ptp(last))


def _parse(cells: pa.Array, order: str, last_year: int) -> np.ndarray:
    cells = pc.replace_substring_regex(pc.utf8_lower(cells), r"^(\d{4})(\d\d)(\d\d)(?:\.0)?$", r"\1-\2-\3")
    found = pc.extract_regex(cells, PATTERN)
    texts = {part.name: pc.fill_null(pc.struct_field(found, part.name), "") for part in found.type}

    def number(name: str) -> np.ndarray:
        return to_floats(pc.if_else(pc.match_substring_regex(texts[name], r"^\d"), texts[name], None))

    def month(name: str) -> np.ndarray:
        places = pc.index_in(texts[name], pa.array(list(MONTH_NUMBERS)))
        return to_floats(pa.array(list(MONTH_NUMBERS.values())).take(places))

    (a, b, c), month_a, month_b = map(number, "abc"), month("a"), month("b")
    digits_a, digits_c = (pc.binary_length(texts[name]).to_numpy() for name in "ac")
    year = np.select([digits_c == 4, digits_c == 2], [c, last_year - (last_year - c) % 100], np.nan)
    forms: list[tuple[np.ndarray, tuple]] = [
        ((digits_a == 4) & (digits_c > 0) & (a > 0), (a, np.fmin(b, month_b), c)),
        ((digits_c == 0) & (a == a.clip(*MONTH_YEARS)), (a, np.fmin(b, month_b), 1)),
        ((digits_c == 0) & (b == b.clip(*MONTH_YEARS)), (b, np.fmin(a, month_a), 1)),
        (month_a > 0, (year, month_a, b)),
        (month_b > 0, (year, month_b, a)),
        (np.full(len(a), order == "dmy"), (year, b, a)),
        (np.full(len(a), order == "mdy"), (year, a, b)),
    ]
    days = _days(*(np.select([fits for fits, _ in forms], [ymd[at] for _, ymd in forms], np.nan) for at in range(3)))
    clock = "hour", "minute", "second", "zone_hour", "zone_minute"
    hour, minute, second, zone_hour, zone_minute = (np.nan_to_num(number(name)) for name in clock)
    hour = np.where(matching(texts["half"], "m"), hour % 12 + 12 * matching(texts["half"], "p"), hour)
    ahead = np.where(matching(texts["zone"], "-"), -1, 1) * (60 * zone_hour + zone_minute)
    seconds = 86_400 * days + 60 * (60 * hour + minute - ahead) + second
    return np.where((hour <= 24) & (minute < 60), seconds / 86_400, np.nan)


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    valid = (year >= 1000) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(valid, 12 * (year - 1970) + month - 1, 0).astype(np.int64)
    first, following = (at.astype("datetime64[M]").astype("datetime64[D]").astype(float) for at in (months, months + 1))
    return np.where(valid & (day <= following - first), first + day - 1, np.nan)

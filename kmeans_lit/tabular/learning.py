"""Choose a preparation from a uniform sample of the fitted rows."""

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.classes import MISSING
from kmeans_lit.tabular.preparation import OTHER, Column, Kind, Preparation
from kmeans_lit.tabular.readings import (
    CATEGORY,
    DATE,
    MOST_CATEGORIES,
    TOO_MANY,
    TRUTH,
    Reading,
    category_key,
    category_name,
)

RARE_SHARE = 0.005  # of the weight, below which a category counts as OTHER
MOST_KEPT = 100  # categories of one column
HEAVY_SKEW, HEAVY_KURTOSIS = 1.0, 9.0  # the second is an exponential's, and finds heavy tails on both sides
KNEES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9)  # the quantiles of the magnitudes that are tried
LEAST_GAIN = 0.05  # in log-likelihood per row, for which a column gives up its own units


def learn(
    names: list[str], readings: list[Reading], rows: np.ndarray, weights: np.ndarray, auto: bool, drops: bool
) -> tuple[Preparation, dict[str, str]]:
    """Return the preparation, and the columns that it leaves out, with the reason.

    `rows` are as the reader gives them, with NaN. `drops` says that those with a missing value are not fitted.
    """
    weights, gaps = weights / weights.sum(), np.isnan(rows)
    left_out = {
        name: "mostly empty"
        for name, reading, share in zip(names, readings, weights @ gaps, strict=True)
        if reading.kind in (CATEGORY, DATE) and not reading.asked and share > 0.5
    }
    fitted = ~gaps[:, [name not in left_out for name in names]].any(1) if drops else np.ones(len(rows), bool)
    columns = []
    for name, reading, values in zip(names, readings, rows.T, strict=True):
        usable = fitted & ~np.isnan(values)
        found = left_out.get(name) or _column(name, reading, values[usable], weights[usable], auto)
        if isinstance(found, Column):
            columns.append(found)
        else:
            left_out[name] = found
    return Preparation(tuple(columns)), left_out


def _column(name: str, reading: Reading, values: np.ndarray, weights: np.ndarray, auto: bool) -> Column | str:
    weights = weights / (weights.sum() or 1)
    if reading.kind == CATEGORY:
        return _category(name, reading, values, weights)
    if reading.kind == DATE:
        return Column(name, Kind.DATE, date_order=reading.form)
    if reading.kind == TRUTH:
        return Column(name, Kind.TRUTH, ("false", "true"))
    knee = _logarithm_knee(values, weights) if reading.log else _best_knee(values, weights) if auto else 0.0
    return Column(name, Kind.COMPRESSED if knee else Kind.NUMBER, sign=reading.sign, knee=knee)


def _category(name: str, reading: Reading, values: np.ndarray, weights: np.ndarray) -> Column | str:
    found, codes = np.unique(values, return_inverse=True)
    shares = np.bincount(codes, weights).round(12)
    # An array's numbers are the categories themselves.
    names = [reading.values[int(value)] if reading.closed else category_name(value) for value in found]
    ranked = sorted(zip(-shares, map(category_key, names), names, strict=True))
    kept = {text: -share for share, key, text in ranked[:MOST_KEPT] if -share >= RARE_SHARE and key != OTHER}
    if len(found) > MOST_CATEGORIES or (len(found) and sum(kept.values()) < 0.5):
        if not reading.asked:
            return TOO_MANY
        raise UserError(
            f"Column '{name}' has too many categories: most rows are in rare ones, of {len(found):,} or more. "
            "Group them, or take it out of data.categories and data.columns."
        )
    if len(found) < 2 and not reading.asked:
        return "one value"
    # However rare, an NA that is a category must be known as one, or it would later be read as missing.
    lookalikes = [text for text in reading.values if category_key(text) in MISSING and text not in kept]
    return Column(name, Kind.CATEGORY, (*kept, *lookalikes, OTHER))


@np.errstate(all="ignore")
def _best_knee(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the knee that makes a heavy-tailed column most like a normal one, or 0 if none helps."""
    scores = values - weights @ values
    scores /= np.sqrt(weights @ scores**2)
    if not (abs(weights @ scores**3) > HEAVY_SKEW or weights @ scores**4 > HEAVY_KURTOSIS):
        return 0.0
    values, weights = values[values != 0], weights[values != 0]  # a pile of zeros would favor ever smaller knees
    weights = weights / weights.sum()
    if np.ptp(values) == 0:
        return 0.0

    def likelihood(mapped: np.ndarray, log_slope: float) -> float:
        return log_slope - np.log(weights @ (mapped - weights @ mapped) ** 2) / 2

    knees = _quantiles(abs(values), weights, KNEES)
    found = [likelihood(np.arcsinh(values / knee), -weights @ np.log(np.hypot(values, knee))) for knee in knees]
    return float(knees[np.argmax(found)]) if max(found) > likelihood(values, 0) + LEAST_GAIN else 0.0


def _logarithm_knee(values: np.ndarray, weights: np.ndarray) -> float:
    """Far enough below positive values, it gives their logarithm plus a constant. Zeros must not end up far away."""
    if not values.any():
        return 1.0
    if values.min() > 0:
        return float(values.min() / 16)
    return float(_quantiles(abs(values[values != 0]), weights[values != 0], KNEES[:1])[0])


def _quantiles(values: np.ndarray, weights: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    """Just below each level, so that the rounding of the weights cannot choose between two values."""
    return np.quantile(values, np.array(levels) - 1e-9, weights=weights, method="inverted_cdf")

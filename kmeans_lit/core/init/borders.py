"""The optimum in one column, where a cluster is a run of the sorted values. This is NumPy, on the host.

Arrays are P x N, for P problems. Cluster c holds the values from border c up to border c + 1, and may be empty.
Its *worth* is its sum squared over its weight, and the inertia is a constant less the clusters' worth.
"""

from itertools import pairwise

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.kernels import TINY_WORK

MOST_EXACT = 2**21  # N x K. A longer column is solved on bins first, and then near the borders found there.
BIN_VALUES, LEAST_BINS = 64, 8  # values to a bin, and bins to a cluster
REACH, MOST_REACH = 1024, 2**22  # places to either side of a border, and of all K
MOST_ROUNDS = 32  # of looking further, while some border moves by over half of its reach
END_WORK = 256  # multiply-adds that take as long as finding the best start for one end
# Prefix sums have too few digits to rank inertias below these shares of the variance, and of the squared range.
TRUSTED, LEAST_TRUSTED = 1e-6, 1e-10
ROUNDING = 2.0**-52  # of the whole weight, which is 1
CLOSE, FAR = 1e-7, 1e-3  # of the inertia, above a lower bound: a solution is proven, or is of no use
MOST_CAREFUL = 2**32  # N x N x K, to solve a column the slow way
WIDEST_WEIGHTS = 1e9  # the heaviest over the lightest. No stream's bins differ so much.


def optimal_centers(values: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Return P x K centers, ascending. Each problem must have some weight."""
    if k > (count := values.shape[1]):
        return np.pad(optimal_centers(values, weights, count), ((0, 0), (0, k - count)), "edge")
    values, weights = in_order(values, weights / weights.sum(1, keepdims=True))
    units = np.ldexp(1.0, np.frexp(values[:, -1:] - values[:, :1])[1])  # make the range about 1
    values /= units
    centers, inertias, spreads = _measured(values, weights, _best_borders(values, weights, k))
    doubtful = (inertias > 0) & (inertias < TRUSTED * spreads + LEAST_TRUSTED)
    if doubtful.any():
        centers[doubtful] = _solve_again(values[doubtful], weights[doubtful], centers[doubtful], inertias[doubtful])
    return np.sort(centers) * units


def in_order(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort by value. Those without weight come last, as copies of the highest that has some."""
    if (weights == weights[:, :1]).all():
        return np.sort(values).astype(float, copy=False), weights
    values = np.where(weights > 0, values, np.inf).astype(float)
    order, highest = values.argsort(), values.max(1, keepdims=True, where=weights > 0, initial=-np.inf)
    return np.minimum(np.take_along_axis(values, order, 1), highest), np.take_along_axis(weights, order, 1)


def means_between(values: np.ndarray, weights: np.ndarray, borders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the clusters' means and weights. The mean of equal values is exactly that value."""
    sizes, (masses, pulls) = np.diff(borders), np.zeros((2, *borders[:, 1:].shape))
    firsts = np.take_along_axis(values, borders[:, :-1].clip(max=values.shape[1] - 1), 1)
    origins = np.clip(0, firsts, np.take_along_axis(values, (borders[:, 1:] - 1).clip(0), 1))  # lose the fewest digits
    starts = (sizes.cumsum() - sizes.ravel())[sizes.ravel() > 0]
    masses[sizes > 0] = np.add.reduceat(weights.ravel(), starts)
    pulls[sizes > 0] = np.add.reduceat((_offsets(values, origins, borders) * weights).ravel(), starts)
    return origins + pulls / np.where(masses > 0, masses, 1), masses


def bin_borders(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Cut one problem into about `count` bins of like error. The widest gaps all get a border, whatever their scale."""
    steps = np.cbrt(np.square(np.diff(values[0])) * weights[0, 1:])
    wide = np.partition(steps, -count // 8)[-count // 8]
    ways, cuts = np.minimum(steps, wide).cumsum(), steps > wide
    cuts[ways.searchsorted(np.linspace(0, ways[-1], count, endpoint=False))] = True
    return np.r_[0, np.flatnonzero(cuts) + 1, values.shape[1]][None]


def _offsets(values: np.ndarray, centers: np.ndarray, borders: np.ndarray) -> np.ndarray:
    own = centers.repeat(np.diff(borders).ravel()).reshape(values.shape)
    return np.subtract(values, own, out=own)


def _measured(values: np.ndarray, weights: np.ndarray, borders: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the centers, the inertias and the centers' variances, from differences, which keep their digits."""
    centers, masses = means_between(values, weights, borders)
    spreads = np.vecdot(masses, (centers - np.vecdot(masses, centers)[:, None]) ** 2)
    return centers, (_offsets(values, centers, borders) ** 2 * weights).sum(1), spreads


def _solve_again(values: np.ndarray, weights: np.ndarray, centers: np.ndarray, inertias: np.ndarray) -> np.ndarray:
    """Improve on `centers` for which prefix sums had too few digits: by taming the problems, or else the slow way."""
    k, again, tamed_bounds = centers.shape[1], np.arange(len(values)), np.zeros_like(inertias)
    # The first solution is a lower bound too, less a few roundings or the light values that the sums swallowed.
    swallowed = np.vecdot(np.square(values - np.vecdot(values, weights)[:, None]), weights.clip(max=ROUNDING))
    first_bounds = inertias - np.minimum(swallowed, 4 * ROUNDING)
    while len(again):
        before = inertias[again]
        near, light = _tamed(values[again], weights[again], before[:, None])
        borders = _best_borders(near, light / light.sum(1, keepdims=True), k)
        found, after, _ = _measured(values[again], weights[again], borders)
        centers[again[after < before]], inertias[again] = found[after < before], np.minimum(after, before)
        tamed_bounds[again] = _measured(near, light, borders)[1]
        again = again[(after > 0) & (after < before / 2)]
    bounds = np.maximum(first_bounds, tamed_bounds)
    for one in np.flatnonzero(inertias > bounds * (1 + CLOSE)):
        own, masses = values[one, weights[one] > 0], weights[one, weights[one] > 0]
        if len(own) ** 2 * k <= MOST_CAREFUL:
            centers[one] = _careful_centers(own, masses, k)
        elif inertias[one] > bounds[one] * (1 + FAR) and masses.max() > WIDEST_WEIGHTS * masses.min():
            raise UserError(
                f"The weights differ by a factor of over {WIDEST_WEIGHTS:g}, which leaves float64 too few digits to "
                f"cluster these {len(own):,} values. Give the lightest a weight of 0, or lower the heaviest."
            )
    return centers


def _tamed(values: np.ndarray, weights: np.ndarray, inertias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Narrow the gaps that no solution this good spans, and lighten the values that pin their centers anyway.

    Neither raises any cluster's error, so the optimum of the result is a lower bound.
    """
    lighter = np.minimum(weights[:, 1:], weights[:, :-1]).clip(ROUNDING**2)
    values = _prefix_sums(np.minimum(np.diff(values), np.sqrt(8 * inertias / lighter)))
    return values, np.minimum(weights, inertias / (ROUNDING**0.5 * np.square(values[:, -1:])))


def _careful_centers(values: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Solve one problem by trying every start for every end. Welford's update gives errors with all their digits."""
    masses, leads, errors = np.zeros((3, len(values)))  # of the run from each start; a lead is its end less its mean
    least, starts = np.full((k + 1, len(values) + 1), np.inf), np.zeros((k + 1, len(values) + 1), int)
    least[:, 0] = 0
    for end, (gap, weight) in enumerate(zip(np.diff(values, prepend=values[0]), weights, strict=True), 1):
        distances = leads[:end] + gap
        leads[:end] = distances * (masses[:end] / (masses[:end] + weight))
        errors[:end] += weight * distances * leads[:end]
        masses[:end] += weight
        totals = least[:-1, :end] + errors[:end]
        least[1:, end], starts[1:, end] = totals.min(1), totals.argmin(1)
    borders = [len(values)]
    for cluster in range(k, 0, -1):
        borders.insert(0, starts[cluster, borders[0]])
    centers = []
    for start, end in pairwise(np.unique(borders)):
        heaviest = values[start + weights[start:end].argmax()]
        centers.append(heaviest + np.average(values[start:end] - heaviest, weights=weights[start:end]))
    return np.resize(centers, k)


def _best_borders(values: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    count, means = values.shape[1], (values * weights).sum(1, keepdims=True)
    masses, sums = _prefix_sums(weights), _prefix_sums((values - means) * weights)
    if count * k <= MOST_EXACT:
        return _solve(masses, sums, np.zeros(k + 1, int), count)
    found, reach = [], min(REACH, max(1, MOST_REACH // k))
    for one in (slice(at, at + 1) for at in range(len(values))):
        if count > 2 * LEAST_BINS * k:
            bins = bin_borders(values[one], weights[one], max(count // BIN_VALUES, LEAST_BINS * k))
            borders = bins[0, _best_borders(*means_between(values[one], weights[one], bins), k)[0]]
        else:  # clusters of like error are a good guess
            bins = bin_borders(values[one], weights[one], k)[0]
            borders = bins[np.arange(k + 1) * (len(bins) - 1) // k]
        for _ in range(MOST_ROUNDS):
            before, borders = borders, _solve(masses[one], sums[one], borders, reach)[0]
            if abs(borders - before).max() <= reach // 2:
                break
        found.append(borders)
    return np.stack(found)


def _solve(masses: np.ndarray, sums: np.ndarray, around: np.ndarray, reach: int) -> np.ndarray:
    """Return the P x (K + 1) best borders that are within `reach` of those `around`."""
    count, borders = masses.shape[1] - 1, np.zeros((len(masses), len(around)), int)
    if reach >= count and borders.size * count <= TINY_WORK:
        return np.stack([_solve_tiny(*problem, len(around) - 1) for problem in zip(masses, sums, strict=True)])
    from kmeans_lit.kernels.cpu.borders import best_borders  # imports Numba, which a tiny fit does without
    from kmeans_lit.kernels.cpu.jit import spread

    lows, highs = (around - reach).clip(0), (around + reach).clip(max=count)
    highs[0], lows[-1] = 0, count
    spread(best_borders, len(masses), END_WORK * int((highs - lows).sum()), masses, sums, lows, highs, borders)
    return borders


def _solve_tiny(masses: np.ndarray, sums: np.ndarray, k: int) -> np.ndarray:
    """Take the steps of kernels/cpu/borders.py, to the last bit, with all of one stride at once."""
    size, least_end = len(masses), 0
    worth, starts = _worth(masses, sums), np.zeros((k + 1, size + 2), int)  # an end's slot is one higher
    for cluster in range(2, k + 1):
        before, worth, chosen, fewer = worth, np.empty(size), starts[cluster], starts[cluster - 1]
        least_start, least_end = least_end, size - 1
        for _ in range(k - cluster):
            least_end = fewer[least_end + 1]
        chosen[least_end], chosen[-1] = least_start, size - 1
        for stride in 1 << np.arange(int(size - least_end).bit_length())[::-1]:
            slots = np.arange(least_end + stride, size + 1, 2 * stride)
            highs = np.minimum(chosen.take(slots + stride, mode="clip"), slots - 1)
            lows = np.minimum(np.maximum(chosen[slots - stride], fewer[slots]), highs)
            counts = highs + 1 - lows
            firsts, ends = counts.cumsum() - counts, (slots - 1).repeat(counts)
            tried = np.arange(len(ends)) + (lows - firsts).repeat(counts)
            totals = before[tried] + _worth(masses[ends] - masses[tried], sums[ends] - sums[tried])
            worth[slots - 1] = best = np.maximum.reduceat(totals, firsts)
            chosen[slots] = np.minimum.reduceat(np.where(totals == best.repeat(counts), tried, size), firsts)
    borders = np.full(k + 1, size - 1)
    for cluster in range(k, 0, -1):
        borders[cluster - 1] = starts[cluster, borders[cluster] + 1]
    return borders


def _worth(masses: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return sums * sums / (masses + ROUNDING)


def _prefix_sums(terms: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(terms), terms.shape[1] + 1))
    terms.cumsum(1, out=sums[:, 1:])
    return sums

"""The few nearest members of a group of centers, for each row that probes it, from float32 or from int8 codes.

A key is a squared distance plus a price, in float32, whose lowest bits are replaced by the member's position. So minima
and maxima alone keep a sorted list in each lane of a tile.
"""

from typing import Any, NamedTuple

import numpy as np

from kmeans_lit.kernels.cpu.jit import aligned, borrowing, compiled, inlined, spread
from kmeans_lit.kernels.cpu.points import NORM, OFFSET, SCALE, Points
from kmeans_lit.kernels.cpu.simd import (
    BLOCK,
    GROUP,
    LANES,
    LINE,
    add,
    dot_bytes,
    from_int,
    if_less,
    load,
    multiply,
    multiply_add,
    prefetch,
    sort_two,
    splat,
    store,
    subtract,
    tag,
    transpose_block,
)

EMPTY = 2**31 - 1  # the key after every other
MOST_ESTIMATED = 9  # times the distance between projected points, so that a row on its center always finds it


class Groups(NamedTuple):
    members: np.ndarray  # G x S, int32
    sizes: np.ndarray  # G, int64
    mask: int  # the bits of a key that hold a position

    @classmethod
    def of(cls, members: np.ndarray) -> "Groups":
        return cls(members, (members >= 0).sum(1), 2 ** (members.shape[1] - 1).bit_length() - 1)

    @classmethod
    def cut(cls, classes: list[np.ndarray], most: int) -> "Groups":
        """Deal each array of centers into groups of at most `most`. That parts neighbors, whose numbers are close."""
        counts = [-(-len(centers) // most) for centers in classes]
        parts = [centers[at::count] for centers, count in zip(classes, counts, strict=True) for at in range(count)]
        members = np.full((len(parts), max(map(len, parts))), -1, np.int32)
        for line, part in zip(members, parts, strict=True):
            line[: len(part)] = part
        return cls.of(members)


def shortlist(
    rows: Points, centers: Points, prices: np.ndarray, groups: Groups, probed: np.ndarray, depth: int,
    alignment: float | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """Score each row against the groups in its line of `probed`. No price may be negative.

    Keys of projected points are lower bounds or, given the `alignment` of a `Subspace`, estimates.

    Returns:
        keys: tiles x `depth` x LANES, int32, ascending in each lane.
        places: like `probed`, the tile x LANES + lane that has the keys of each probe.
    """
    most = probed.size // LANES + len(groups.sizes)
    tiles, owners, places = np.zeros((most, LANES), np.int32), np.empty(most, np.int32), np.empty_like(probed)
    count = _sort_into_tiles(probed, np.zeros_like(groups.sizes), tiles, owners, places)
    keys, work = aligned(count, depth, LANES), LANES * groups.members.shape[1] * (rows.words.shape[1] + depth)
    # Numba compiles only the code for the arguments that are not None.
    row_terms, terms = (rows.terms, centers.terms) if len(centers.terms) else (None, None)
    bases, rests = np.zeros_like(prices) if terms is None else terms[:, NORM], None
    if alignment is None:
        bases = bases + prices
    else:
        rests = rows.rests, np.float32(2 * (1 - alignment)) * centers.rests, prices.astype(np.float32)
    sides = rows.words, row_terms, centers.words, terms, bases.astype(np.float32), rests
    spread(_score_tiles, count, work, *sides, *groups, tiles, owners, keys)
    return keys.view(np.int32), places


@borrowing
def _sort_into_tiles(probed: Any, cursors: Any, tiles: Any, owners: Any, places: Any) -> int:
    """Deal the rows into tiles of one group each, by counting. Return the number of tiles."""
    for row in range(len(probed)):
        for probe in range(probed.shape[1]):
            cursors[np.uintp(probed[row, probe])] += 1
    count = 0
    for group in range(len(cursors)):
        needed, cursors[group] = -(-cursors[group] // LANES), count * LANES
        for tile in range(count, count + needed):
            owners[tile] = group
        count += needed
    for row in range(len(probed)):
        for probe in range(probed.shape[1]):
            cursor = np.uintp(probed[row, probe])
            places[row, probe] = place = cursors[cursor]
            tiles.flat[np.uintp(place)], cursors[cursor] = row, place + 1
    return count


@compiled()
def _score_tiles(
    rows: Any, row_terms: Any, centers: Any, terms: Any, bases: Any, rests: Any,
    members: Any, sizes: Any, mask: int, tiles: Any, owners: Any, keys: Any, start: int, stop: int,
) -> None:  # fmt: skip
    width, depth, kept = rows.shape[1], keys.shape[1], EMPTY - mask
    spare = np.empty((width + 3) * LANES + LINE, np.float32)
    tile = spare[-(np.int64(spare.ctypes.data) // 4) % LINE :]
    for number in range(start, stop):
        _gather(rows, row_terms, rests, tiles, number, tile)
        group, top, bottom = owners[number], number * depth * LANES, (number + 1) * depth * LANES
        for at in range(top, bottom, LANES):
            store(keys, at, tag(splat(0), 0, EMPTY))
        last, coming, fetched = sizes[group] - 1, min(number + 1, stop - 1), 0
        stride = 1 + LANES * GROUP // (last + 1)
        for j in range(0, last + 1, GROUP):
            for lane in range(fetched, min(fetched + stride, LANES)):
                for value in range(0, width, LINE):
                    prefetch(rows, tiles[coming, lane] * width + value)
            fetched += stride
            six = (
                members[group, j], members[group, min(j + 1, last)], members[group, min(j + 2, last)],
                members[group, min(j + 3, last)], members[group, min(j + 4, last)], members[group, min(j + 5, last)],
            )  # fmt: skip
            s0, s1, s2, s3, s4, s5 = _squares(tile, centers, terms, bases, six)
            if rests is not None:
                rest = load(tile, (width + 2) * LANES)
                s0, s1 = _estimate(s0, rest, rests, six[0]), _estimate(s1, rest, rests, six[1])
                s2, s3 = _estimate(s2, rest, rests, six[2]), _estimate(s3, rest, rests, six[3])
                s4, s5 = _estimate(s4, rest, rests, six[4]), _estimate(s5, rest, rests, six[5])
            s0, s1 = tag(s0, kept, j), tag(s1, kept, j + 1 if j + 1 <= last else EMPTY)
            s2 = tag(s2, kept, j + 2 if j + 2 <= last else EMPTY)
            s3 = tag(s3, kept, j + 3 if j + 3 <= last else EMPTY)
            s4 = tag(s4, kept, j + 4 if j + 4 <= last else EMPTY)
            s5 = tag(s5, kept, j + 5 if j + 5 <= last else EMPTY)
            for at in range(top, bottom, LANES):
                least, s0 = sort_two(load(keys, at), s0)
                least, s1 = sort_two(least, s1)
                least, s2 = sort_two(least, s2)
                least, s3 = sort_two(least, s3)
                least, s4 = sort_two(least, s4)
                least, s5 = sort_two(least, s5)
                store(keys, at, least)


@inlined
def _gather(rows: Any, terms: Any, rests: Any, tiles: Any, number: int, tile: Any) -> None:
    """Transpose a tile's rows. Three more lines take -2 x SCALE, NORM and the rest's length."""
    width = rows.shape[1]
    for lane in range(0, LANES, BLOCK):
        at = tiles[number, lane:]
        starts = (
            at[0] * width, at[1] * width, at[2] * width, at[3] * width,
            at[4] * width, at[5] * width, at[6] * width, at[7] * width,
        )  # fmt: skip
        for d in range(0, width - BLOCK + 1, BLOCK):
            transpose_block(rows, starts, d, tile, d * LANES + lane, LANES)
    for d in range(width - width % BLOCK, width):
        for lane in range(LANES):
            tile[np.uintp(d * LANES + lane)] = rows[np.uintp(tiles[number, lane]), np.uintp(d)]
    if terms is not None:
        for lane in range(LANES):
            tile[width * LANES + lane] = -2 * terms[np.uintp(tiles[number, lane]), SCALE]
            tile[(width + 1) * LANES + lane] = terms[np.uintp(tiles[number, lane]), NORM]
    if rests is not None:
        for lane in range(LANES):
            tile[(width + 2) * LANES + lane] = rests[0][np.uintp(tiles[number, lane])]


@inlined
def _estimate(bound: Any, row_rest: Any, rests: Any, center: int) -> Any:
    """The `bound` takes the rests of the row and the center as parallel. Add for their angle, and the price."""
    _, center_rests, prices = rests
    usual = multiply_add(row_rest, splat(center_rests[np.uintp(center)]), bound)
    most = multiply(bound, splat(MOST_ESTIMATED))
    return add(if_less(usual, most, usual, most), splat(prices[np.uintp(center)]))


@inlined
def _squares(tile: Any, centers: Any, terms: Any, bases: Any, six: Any) -> Any:
    """Return the squared distances from a tile to six centers: between their codes, or else from differences.

    `bases` are the parts that depend on the center alone.
    """
    width = centers.shape[1]
    a, b, c = np.uintp(six[0]), np.uintp(six[1]), np.uintp(six[2])
    d, e, f = np.uintp(six[3]), np.uintp(six[4]), np.uintp(six[5])
    s0, s1, s2 = _open(terms, bases, a), _open(terms, bases, b), _open(terms, bases, c)
    s3, s4, s5 = _open(terms, bases, d), _open(terms, bases, e), _open(terms, bases, f)
    for word in range(width):
        column = load(tile, word * LANES)
        s0 = _step(terms, s0, column, splat(centers[a, word]))
        s1 = _step(terms, s1, column, splat(centers[b, word]))
        s2 = _step(terms, s2, column, splat(centers[c, word]))
        s3 = _step(terms, s3, column, splat(centers[d, word]))
        s4 = _step(terms, s4, column, splat(centers[e, word]))
        s5 = _step(terms, s5, column, splat(centers[f, word]))
    if terms is not None:
        row = load(tile, width * LANES), load(tile, (width + 1) * LANES)
        s0, s1 = _close(terms, bases, a, s0, row), _close(terms, bases, b, s1, row)
        s2, s3 = _close(terms, bases, c, s2, row), _close(terms, bases, d, s3, row)
        s4, s5 = _close(terms, bases, e, s4, row), _close(terms, bases, f, s5, row)
    return s0, s1, s2, s3, s4, s5


@inlined
def _open(terms: Any, bases: Any, center: int) -> Any:
    return splat(bases[center]) if terms is None else splat(terms[center, OFFSET])


@inlined
def _step(terms: Any, sums: Any, column: Any, word: Any) -> Any:
    if terms is None:
        return multiply_add(subtract(column, word), subtract(column, word), sums)
    return dot_bytes(sums, column, word)


@inlined
def _close(terms: Any, bases: Any, center: int, dots: Any, row: Any) -> Any:
    norms = add(row[1], splat(bases[center]))
    return multiply_add(multiply(from_int(dots), row[0]), splat(terms[center, SCALE]), norms)

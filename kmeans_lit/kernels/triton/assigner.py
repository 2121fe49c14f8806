"""The kernel in Triton, for NVIDIA GPUs: its launches and their tiles. The host never waits for the device."""

import math
from functools import cache, cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kmeans_lit.kernels.base import EXTRAS, Assigner, Assignment, Routes, StepTotals, Subspace
from kmeans_lit.kernels.triton import screen, totals
from kmeans_lit.kernels.triton.check import decide

INTERPRETED: bool = triton.knobs.runtime.interpret
SHORTEST_PRODUCT = 16  # tensor cores multiply 16 columns at a time
DEEPEST_TILE = 128  # columns
CHUNK = 64  # rows wider than DEEPEST_TILE are padded to a multiple of this
MOST_PAIRS, MOST_CELLS = 2**23, 2**30  # of rows with their groups, and of rounded rows, held at once
LONGEST_RUN = 4096  # of centers with one record. A close call may measure a lane of them, which must be short.
WIDEST_TILE = 256  # centers
SHORTEST_PIECE = 64  # rows
REGISTERS = 255  # per thread. Left to itself, the assembler spills a few to fit more threads.
# Rows, centers, columns and pipeline stages, by a card's generation and the job. Large tiles spare wide rows most of
# their loads. Those of generation 9 were tuned on an H100, and the others only fit their cards.
WIDE_TILES = {
    (9, "all"): (128, WIDEST_TILE, 64, 3),
    (9, "anchors"): (128, 128, 64, 4),
    (9, "routed"): (128, 64, 64, 4),
    (8, "all"): (128, 128, 32, 4),
    (10, "routed"): (128, 32, 64, 3),
}


class Rounded(NamedTuple):
    codes: Tensor  # N x padded D, float16
    units: Tensor  # N: a point is about origin + unit x code
    norms: Tensor  # N: the squared length of unit x code, and for a center its price less the least
    shares: Tensor  # N: how far rounding moved the point, as a share of that length


class TritonAssigner(Assigner):
    exact = True
    # The least K x (D + 384) at which routes are followed. Below it, an H100 scores every center for a step's rows in
    # less time than the host takes to launch the routing.
    least_routed_work = 3 * 2**21

    @classmethod
    def follows_routes(cls, k: int, width: int) -> bool:
        return k * (width + 384) >= cls.least_routed_work

    def __init__(
        self, centers: Tensor, routes: Routes | None = None, prices: Tensor | None = None,
        subspace: Subspace | None = None,
    ) -> None:  # fmt: skip
        k, width = centers.shape
        super().__init__(centers, routes if self.follows_routes(k, width) else None, prices)
        # Without routes, a row probes every run of centers. The runs are even, and of whole tiles.
        self._size = min(k, WIDEST_TILE * _parts(k, WIDEST_TILE * _parts(k, LONGEST_RUN)))
        self._members, self._probes = None, _parts(k, self._size)
        self._origin = centers.new_empty(width + 2)
        with torch.cuda.device_of(centers):  # Triton launches on the current device, wherever the tensors are
            columns = _per_program(2)
            screen.find_origin[(_parts(width, columns) + 1,)](centers, self.prices, self._origin, k, width, columns)
            self._anchors = None if self.routes is None else self.routes.anchors.contiguous()
            self._rounded = self._round(centers, self.prices, self._anchors)
        if self.routes is not None:
            self._members, self._size = self.routes.members.contiguous(), self.routes.members.shape[1]
            self._probes = min(self.routes.probes, len(self.routes.anchors), screen.ANCHOR_LANES.value)
        self._turn_mask = _power_of_2(_parts(self._size, screen.LANES.value)) - 1

    @cached_property
    def _worst_share(self) -> Tensor:
        return self._rounded.shares[: len(self.centers)].amax()

    def assign(self, rows: Tensor, weights: Tensor | None = None, tally: bool = True) -> Assignment:
        (count, width), sums = rows.shape, self.empty_totals(tally)
        with torch.cuda.device_of(rows):
            labels, margins = self._label(rows, math.inf, self._worst_share)
            if tally:
                return Assignment(labels, self._sum(rows, weights, labels, margins, None, sums, None, None), sums)
            distances, tile = torch.empty_like(margins), _light_tile(width)
            grid = (_parts(count, tile["ROWS"]),)
            totals.measure_rows[grid](rows, self.centers, labels, distances, count, width, **tile)
        return Assignment(labels, distances, sums)

    def step_totals(self, rows: Tensor, weights: Tensor | None, axes: Tensor) -> StepTotals:
        extras = rows.new_empty(len(self.centers), EXTRAS, dtype=torch.float64)
        sums = torch.empty_like(self.centers), torch.empty_like(self.centers), extras
        with torch.cuda.device_of(rows):
            most_share = self._origin[-1:]  # spares finding the worst, and a step checks few rows anyway
            labels, margins = self._label(rows, screen.BLURRED.value, most_share)
            return StepTotals(labels, self._sum(rows, weights, labels, margins, axes.contiguous(), *sums), *sums)

    @staticmethod
    def ema_update(
        centers: Tensor, pulls: Tensor, spreads: Tensor, extras: Tensor, counts: Tensor, axes: Tensor, averages: Tensor,
        rows: int, rate: float, averaging: float, cosine: bool,
    ) -> None:  # fmt: skip
        (k, width), tile = centers.shape, _light_tile(centers.shape[1])
        with torch.cuda.device_of(centers):
            totals.update_clusters[(_parts(k, tile["ROWS"]),)](
                centers, pulls, spreads, extras, counts, axes, averages,
                k, rows, float(rate), float(averaging), int(cosine), width, **tile,
            )  # fmt: skip

    def _label(self, rows: Tensor, blurred: float, share: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's nearest center, and how much farther (squared) the second-nearest is.

        A row skips the check if its squared distance is more than `blurred` times its squared length. Rounding
        moved no center by more than this `share` of its length.
        """
        count, width = rows.shape
        labels, margins = rows.new_empty(count, dtype=torch.int32), self._origin.new_empty(count)
        step = 16 * _parts(min(MOST_PAIRS // self._probes, MOST_CELLS // width), 16)  # Triton compiles per alignment
        whole = rows, labels, margins
        parts = [whole] if count <= step else zip(*(tensor.split(step) for tensor in whole), strict=True)
        for some, their_labels, their_margins in parts:
            rounded = self._round(some)
            groups = None if self._members is None else self._route(some, rounded)
            tile = _check_tile(width)
            decide[(_parts(len(some), tile["BLOCK"]),)](
                some, rounded.norms, self.centers, self.prices, self._origin,
                self._screen(rounded, groups, share), groups, self._members, their_labels, their_margins,
                len(some), len(self.centers), self._size, self._probes, self._turn_mask,
                blurred if self.exact else -math.inf, **tile,
            )  # fmt: skip
        return labels, margins

    def _round(self, points: Tensor, prices: Tensor | None = None, anchors: Tensor | None = None) -> Rounded:
        """Round the points and, after them, any `anchors`."""
        count, tile = len(points) + (0 if anchors is None else len(anchors)), _rounding_tile(points.shape[1])
        empty, grid = self._origin.new_empty, (_parts(count, tile["ROWS"]),)
        rounded = Rounded(empty(count, tile["PADDED"], dtype=torch.float16), empty(count), empty(count), empty(count))
        screen.round_points[grid](points, prices, anchors, self._origin, *rounded, len(points), count, **tile)
        return rounded

    def _route(self, rows: Tensor, rounded: Rounded) -> Tensor:
        """Return the groups that each row probes, flat. Short integers sort sooner."""
        anchors = [part[len(self.centers) :] for part in self._rounded[:3]]
        (count, width), size = rows.shape, len(anchors[0])
        groups = rows.new_empty(count * self._probes, dtype=torch.int16 if size < 2**15 else torch.int32)
        tile = _product_tile("anchors", rows.device, rounded.codes.shape[1])
        screen.route[(_parts(count, tile["ROWS"]),)](
            rows, *rounded[:3], self._anchors, *anchors, groups,
            count, _loop_bound(size), self._probes, _power_of_2(size) - 1, width, **tile,
        )  # fmt: skip
        return groups

    def _screen(self, rows: Rounded, groups: Tensor | None, share: Tensor) -> Tensor:
        """Return a record for each pair of a row and a group that it probes."""
        (count, padded), k, probes = rows.codes.shape, len(self.centers), self._probes
        records = rows.codes.new_empty(count * probes, screen.RECORD.value, dtype=torch.int32)
        tile = _product_tile("all" if groups is None else "routed", records.device, padded)
        shared = *rows, *self._rounded[:3], share, records, count, k
        if groups is None:
            grid = _parts(count, tile["ROWS"]), probes
            screen.screen_all[grid](*shared, _loop_bound(self._size), probes, self._turn_mask, **tile)
        else:
            screen.screen_routed[(_parts(count * probes, tile["ROWS"]),)](
                *shared, self._size, probes, self._turn_mask, *groups.sort(stable=True), self._members, **tile
            )
        return records

    def _sum(
        self, rows: Tensor, weights: Tensor | None, labels: Tensor, margins: Tensor, axes: Tensor | None,
        *sums: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """Fill in the `sums` of each cluster, and return the rows' squared distances."""
        (count, width), k = rows.shape, len(self.centers)
        tile, piece = _summing_tile(width, axes is not None), max(SHORTEST_PIECE, math.isqrt(count) // 4)
        sorted_labels, order = labels.sort(stable=True)
        distances, bounds = torch.empty_like(margins), order.new_empty(k + 1)
        pieces = margins.new_empty(count // piece, tile["TERMS"], dtype=torch.float64)
        weights = None if weights is None else weights.contiguous()
        shared = rows, weights, margins, self.centers, axes, order, distances, pieces, bounds, piece
        programs, slices = max(count // piece, _parts(k + 1, totals.BOUNDS.value)), _parts(width, tile["COLUMNS"])
        totals.sum_pieces[programs, slices](*shared, sorted_labels, count, k, **tile)
        totals.sum_clusters[k, slices](*shared, *sums, **tile)
        return distances


class TritonTF32Assigner(TritonAssigner):
    """Ranks the centers at the precision of TF32: the screen without the check."""

    exact = False


class AlwaysRoutedAssigner(TritonAssigner):
    """Follows routes at any size, so that small cases can try them."""

    least_routed_work = 0


@cache
def _product_tile(job: str, device: torch.device, padded: int) -> dict[str, int]:
    """Return the tile of a product of rows: with "anchors", with "all" centers, or with those they are "routed" to."""
    generation = 9 if INTERPRETED else torch.cuda.get_device_capability(device)[0]
    if padded <= DEEPEST_TILE:  # the rows are loaded once. Small tiles let programs overlap products with ranking.
        rows, depth, stages = 64, padded, 2
        centers = 128 if (generation, job) == (9, "all") else 64
    else:
        rows, centers, depth, stages = WIDE_TILES.get((generation, job), (128, 64, 32, 4))
    tile = {"PADDED": padded, "ROWS": _per_program(rows), "CENTERS": centers, "DEPTH": depth, "num_stages": stages}
    return tile | {"num_warps": rows // 16, "maxnreg": REGISTERS}


@cache
def _rounding_tile(width: int) -> dict[str, int]:
    padded = max(SHORTEST_PRODUCT, _power_of_2(width)) if width <= DEEPEST_TILE else CHUNK * _parts(width, CHUNK)
    return _light_tile(padded) | {"WIDTH": width, "PADDED": padded}


@cache
def _check_tile(width: int) -> dict[str, int]:
    columns = min(_power_of_2(width), 16 if width <= DEEPEST_TILE else 256)
    tile = {"WIDTH": width, "BLOCK": _per_program(16), "ROWS": _per_program(min(8, _parts(16, columns)))}
    return tile | {"COLUMNS": columns, "num_warps": 1, "maxnreg": REGISTERS}


@cache
def _summing_tile(width: int, has_axes: bool) -> dict[str, int]:
    return _light_tile(width) | {"WIDTH": width, "TERMS": (1 + has_axes) * width + EXTRAS}


def _light_tile(width: int) -> dict[str, int]:
    """Return a tile for work that only reads and writes rows: about 512 values for each of the fewest warps."""
    columns = min(2048, _power_of_2(width))
    rows, warps = min(32, max(1, 512 // columns)), max(1, columns // 512)
    return {"ROWS": _per_program(rows), "COLUMNS": columns, "num_warps": warps, "maxnreg": REGISTERS}


def _per_program(on_gpu: int) -> int:
    """The interpreter's time goes by the number of programs, not by their size."""
    return 256 if INTERPRETED else on_gpu


def _loop_bound(count: int) -> int | tl.constexpr:
    """The interpreter cannot loop up to a run-time number under NumPy 2.4; a GPU would recompile for a constant."""
    return tl.constexpr(count) if INTERPRETED else count


# Triton's own versions of these two take microseconds, which add up in a small step.
def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()

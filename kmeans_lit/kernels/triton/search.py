"""Each row's nearest center in Triton: round, route, screen and check. Only the device learns what needs a check.

What differs between launches on one GPU, on another, and in Triton's interpreter.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kmeans_lit.kernels.base import Routes
from kmeans_lit.kernels.torch.search import best_of, middle, sort_into_tiles
from kmeans_lit.kernels.triton.screen import LANES, check, round_points, score_anchors, screen

SHORTEST_PRODUCT = 16  # tensor cores multiply 16 columns at a time
DEEPEST_TILE = 128
CHUNK = 64  # rows wider than DEEPEST_TILE are padded to a multiple of this
TILE_ROWS = 128
CHECKERS = 2**13  # programs of one warp, enough to fill any card
MOST_PAIRS, MOST_SCORES = 2**22, 2**26  # of rows with their groups, and with the anchors, held at once

INTERPRETED: bool = triton.knobs.runtime.interpret
REGISTERS = 128  # per thread of a light kernel. Left to itself, the assembler spills a few to fit more threads.


class Rounded(NamedTuple):
    codes: Tensor  # N x padded D, float16
    units: Tensor  # N: a point is about origin + unit x code
    norms: Tensor  # N: the squared length of unit x code
    shares: Tensor  # N: how far rounding moved the point, as a share of that length


class Screened(NamedTuple):
    """One entry per pair of a row and a group that it probes."""

    labels: Tensor  # the center with the least key
    runners: Tensor  # those with the next two, or -1
    crowded: Tensor  # a bit for each lane in which yet another center may be within reach
    bests: Tensor  # the least key, and after a check the least squared distance
    seconds: Tensor  # the next, or infinity
    reaches: Tensor  # a center with a larger key is certainly farther than the label


class Search:
    def __init__(self, centers: Tensor, routes: Routes | None, exact: bool) -> None:
        self.centers, self.exact, self.origin = centers, exact, middle(centers)
        self.rounded = self.round(centers)
        self.worst_share = self.rounded.shares.amax()
        self.members, self.size, self.probes = None, len(centers), 1
        if routes is not None:
            self.anchors, self.members = routes.anchors.contiguous(), routes.members.contiguous()
            self.size, self.probes = self.members.shape[1], min(routes.probes, len(self.anchors))
            self.rounded_anchors = self.round(self.anchors)

    def nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's nearest center, and how much farther (squared) the second-nearest is."""
        if self.members is None:
            found = self.screen(self.round(rows), None)
            self.check(rows, None, found, found.seconds > found.reaches)
            return found.labels, (found.seconds - found.bests).nan_to_num_(0, 0, 0)
        parts = [self.nearest_routed(part) for part in rows.split(_whole_tiles(MOST_PAIRS // self.probes))]
        return torch.cat([labels for labels, _ in parts]), torch.cat([margins for _, margins in parts])

    def nearest_routed(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rounded, step = self.round(rows), _whole_tiles(MOST_SCORES // len(self.anchors))
        parts = zip(*(part.split(step) for part in (rows, *rounded[:3])), strict=True)
        groups = torch.cat([self.route(*part) for part in parts]).flatten()
        found = self.screen(rounded, groups)
        labels, bests, seconds, reaches = (part.view(len(rows), self.probes) for part in (found.labels, *found[3:]))
        reach = reaches.amin(1, keepdim=True)
        beyond = bests > reach
        alone = beyond.sum(1, keepdim=True) + (seconds > reach).sum(1, keepdim=True) == 2 * self.probes - 1
        self.check(rows, groups, found, (beyond | alone).flatten())
        return best_of(labels, bests, seconds)

    def shares_in_doubt(self, rows: Tensor) -> tuple[float, float]:
        """Return the shares of `rows` that need a check without routes, and that measure a whole lane in it."""
        found = self.screen(self.round(rows), None)
        return float((found.seconds <= found.reaches).float().mean()), float(found.crowded.bool().float().mean())

    def round(self, points: Tensor) -> Rounded:
        count, width = points.shape
        padded = triton.cdiv(width, _depth(width)) * _depth(width)
        codes = points.new_empty(count, padded, dtype=torch.float16)
        rounded, block = Rounded(codes, *(self.origin.new_empty(count) for _ in range(3))), row_block(16)
        round_points[(triton.cdiv(count, block),)](
            points, self.origin, *rounded, count,
            WIDTH=width, PADDED=padded, ROWS=block, COLUMNS=column_block(padded, 128),
        )  # fmt: skip
        return rounded

    def route(self, rows: Tensor, codes: Tensor, units: Tensor, norms: Tensor) -> Tensor:
        """Return the groups that each row probes."""
        (count, width), size, block = rows.shape, len(self.anchors), row_block(64)
        scores = self.origin.new_empty(count, size)
        score_anchors[(triton.cdiv(count, block) * triton.cdiv(size, 64),)](
            rows, codes, units, norms, self.anchors, *self.rounded_anchors[:3], scores, count, size,
            WIDTH=width, PADDED=codes.shape[1], ROWS=block, ANCHORS=64, DEPTH=_depth(width),
        )  # fmt: skip
        return scores.topk(self.probes, largest=False, sorted=False).indices

    def screen(self, rows: Rounded, groups: Tensor | None) -> Screened:
        count, padded = rows.codes.shape
        pairs, owners, block = None, None, row_block(TILE_ROWS) if groups is None else TILE_ROWS
        if groups is not None:
            pairs, owners, _ = sort_into_tiles(groups, len(self.anchors), block)
        empty = partial(rows.codes.new_empty, count * self.probes, dtype=torch.int32)
        found = Screened(empty(), empty(2), empty(), *(empty(dtype=torch.float32) for _ in range(3)))
        tile, depth, stages = screen_tile(rows.codes.device, padded if padded <= DEEPEST_TILE else None)
        tile = tile if groups is None and self.size > 64 else 64
        turns = triton.cdiv(self.size, tile) * tile // LANES.value
        screen[(triton.cdiv(count, block) if pairs is None else len(pairs),)](
            *rows, *self.rounded[:3], self.worst_share, pairs, owners, self.members, *found,
            count, loop_bound(self.size), self.probes, triton.next_power_of_2(turns) - 1,
            PADDED=padded, ROWS=block, CENTERS=tile, DEPTH=depth, num_warps=8, num_stages=stages,
        )  # fmt: skip
        return found

    def check(self, rows: Tensor, groups: Tensor | None, found: Screened, sure: Tensor) -> None:
        if self.exact:
            columns = column_block(rows.shape[1], 64)
            block = row_block(min(8, 64 // columns))
            check[(min(CHECKERS, triton.cdiv(len(sure), block)),)](
                rows, self.centers, *sure.view(torch.uint8).sort(stable=True), groups, self.members, *found[:5],
                len(sure), self.size, self.probes,
                WIDTH=rows.shape[1], ROWS=block, COLUMNS=columns, num_warps=1, maxnreg=REGISTERS,
            )  # fmt: skip


def _depth(width: int) -> int:
    """Return the columns per product. Rows that fit in one are loaded once, not once per tile of centers."""
    return max(SHORTEST_PRODUCT, triton.next_power_of_2(width)) if width <= DEEPEST_TILE else CHUNK


def _whole_tiles(count: int) -> int:
    """Triton would compile anew for a slice that is not aligned."""
    return triton.cdiv(count, TILE_ROWS) * TILE_ROWS


def row_block(on_gpu: int) -> int:
    """Return the rows per program. The interpreter's time goes by the number of programs, not by their size."""
    return 256 if INTERPRETED else on_gpu


def column_block(width: int, most: int) -> int:
    return min(most, triton.next_power_of_2(width))


def loop_bound(count: int) -> int | tl.constexpr:
    """The interpreter cannot loop up to a run-time number under NumPy 2.4; a GPU would recompile for a constant."""
    return tl.constexpr(count) if INTERPRETED else count


def screen_tile(device: torch.device, columns: int | None) -> tuple[int, int, int]:
    """Return the centers, columns and pipeline stages of the largest tile that spills no registers.

    `columns` are those of rows that fit in one tile.
    """
    generation = 9 if INTERPRETED else torch.cuda.get_device_capability(device)[0]
    if columns:  # a small tile lets two programs share a multiprocessor. A large one spares wide rows half their loads.
        return 64, columns, 2 if generation == 12 else 3
    return {8: (128, 32, 4), 9: (128, 64, 3)}.get(generation, (64, 64, 3))

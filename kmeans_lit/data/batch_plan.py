"""Which rows make up each step. A plan is arithmetic, so it holds nothing per row and finds any step at once."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from kmeans_lit.core.schedule import STEPS_PER_WINDOW, window_rows
from kmeans_lit.parallel.distributed import World

BATCH_BYTES = 2**25  # on a CPU; enough work to hide Lightning's time per step
GPU_BATCH_BYTES = 2**28
STEP_WORK, GPU_STEP_WORK = 2**24, 2**36  # multiply-adds that take about as long as a step's own overhead
LEAST_STEPS = 16  # in a pass of mini-batches, however much that overhead is
ROWS_PER_CLUSTER = 2  # a step costs K x D whatever its rows, so a batch is not smaller than K
SHARED_ROWS = 8  # per cluster and share, so that a step's work outweighs its all-reduce
SMALLEST_BATCH = 1024
BLOCK_BYTES = 2**18  # the most that is read in one piece when mixing
PAGE = 2**14  # blocks whose order is worked out at once, since a call of `permute` costs as much as a small step
LANES, LANES_PER_CARD = 32, 8  # the larger applies. Each holds an open row group.
LANE_ROWS = 16  # the least that a lane gives to a batch


def permute(indices: np.ndarray, count: int, key: tuple[int, ...]) -> np.ndarray:
    """Return where `indices` go in a random order of range(count): a Feistel cipher, repeated until it lands inside."""
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.random.SeedSequence(key).generate_state(6, np.uint64)

    def encipher(values: np.ndarray) -> np.ndarray:
        left, right = values >> half, values & mask
        for round_key in round_keys:
            mixed = (right ^ round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        return (left << half) | right

    moved = encipher(indices.astype(np.uint64))
    outside = np.flatnonzero(moved >= count)
    while len(outside):
        moved[outside] = encipher(moved[outside])
        outside = outside[moved[outside] >= count]
    return moved.astype(np.int64)


@lru_cache(4)
def _page_of_order(page: int, blocks: int, seed: int) -> np.ndarray:
    return permute(np.arange(page * PAGE, min(blocks, (page + 1) * PAGE)), blocks, (seed, 0))


def _row_bytes(width: int) -> int:
    return 4 * width + 24  # beside its features, a row costs a label, a distance, a weight and a position


@dataclass(frozen=True)
class BatchPlan:
    """A pass is `rows` rows in steps of at most `batch_size`, whatever the number of processes."""

    rows: int
    batch_size: int
    block: int = 0  # a batch is blocks of this many rows from all over the input; 0 takes the rows in order
    seed: int = 0
    # For rows that can be decoded only from the start of their group: the rows in each group. The groups are shuffled
    # and lined up in lanes. A batch takes the next rows of every lane, and each process reads lanes of its own.
    groups: tuple[int, ...] = ()
    lanes: int = 0

    @classmethod
    def in_order(cls, rows: int, width: int, gpu: bool, world_size: int) -> "BatchPlan":
        """Return the plan of a pass that trains nothing."""
        return cls(rows, world_size * max(1, (GPU_BATCH_BYTES if gpu else BATCH_BYTES) // _row_bytes(width)))

    @classmethod
    def choose(
        cls,
        rows: int,
        width: int,
        k: int,
        batch_size: int | None,
        mixed: bool,
        gpu: bool,
        seed: int,
        world_size: int = 1,
        groups: tuple[int, ...] = (),
        least: int = 1,
        lloyd: bool = False,
    ) -> "BatchPlan":
        shares = world_size if gpu or lloyd else 1  # mini-batches decide the result, which on CPUs is always the same
        if batch_size is None:
            batch_size = shares * (GPU_BATCH_BYTES if gpu else BATCH_BYTES) // _row_bytes(width)
            if mixed:
                worth_a_step = (GPU_STEP_WORK if gpu else STEP_WORK) // (k * (width + 4))
                planned = max(int(window_rows(rows, k) / STEPS_PER_WINDOW), worth_a_step)
                batch_size = min(batch_size, planned, math.ceil(rows / LEAST_STEPS))
            per_cluster = ROWS_PER_CLUSTER if shares == 1 else SHARED_ROWS * shares
            batch_size = max(batch_size, k * per_cluster, SMALLEST_BATCH, least * shares)
        if groups and batch_size < rows and (mixed or world_size > 1):
            lanes = max(LANES, LANES_PER_CARD * shares, world_size) if mixed else world_size
            lanes = max(1, min(lanes, len(groups), batch_size // LANE_ROWS))
            return cls(rows, batch_size, 0, seed, groups, lanes)
        if not mixed or batch_size >= rows:
            return cls(rows, batch_size)
        # Even in a file sorted by cluster, a cluster should span many blocks and a batch should hold many.
        block = min(BLOCK_BYTES // (4 * width), rows // (32 * k), batch_size // 64)
        return cls(rows, batch_size, max(1, block), seed)

    def __len__(self) -> int:
        if self.lanes:  # each may round its share up
            return math.ceil(self.rows / (self.batch_size - self.lanes + 1))
        block = self.block or 1
        return math.ceil(math.ceil(self.rows / block) / (self.batch_size // block))

    def ranges(self, step: int, world: World, shuffled: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and stops of this process's rows in `step`. There may be none."""
        if self.lanes:  # even for whole passes, in which all processes would otherwise decode every group
            return self._lane_ranges(step, world)
        shuffled = shuffled and self.block > 0
        blocks = math.ceil(self.rows / self.block) if shuffled else self.rows
        turns = range(blocks * step // len(self), blocks * (step + 1) // len(self))
        mine = world.share(len(turns))
        if not shuffled:
            return np.array([turns[mine].start]), np.array([turns[mine].stop])
        pages = [_page_of_order(page, blocks, self.seed) for page in range(turns.start // PAGE, turns.stop // PAGE + 1)]
        order = np.concatenate(pages)[turns.start % PAGE :][: len(turns)]
        starts = np.sort(order)[mine] * self.block
        return starts, np.minimum(starts + self.block, self.rows)

    def in_lane_order(self, rows: np.ndarray) -> np.ndarray:
        """Return the order that sorts these row numbers by lane, as the processes' shares of a batch are."""
        turns = self._group_order.argsort()[np.cumsum(self.groups).searchsorted(rows, side="right")]
        return turns.argsort(kind="stable")

    @cached_property
    def _group_order(self) -> np.ndarray:
        return permute(np.arange(len(self.groups)), len(self.groups), (self.seed, 3))

    @cached_property
    def _line(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Line up the groups. Return their edges in the line, how far each is from its place, and the lanes' edges."""
        sizes, order = np.array(self.groups), self._group_order
        edges = np.append(0, sizes[order].cumsum())
        even = np.arange(self.lanes + 1) * self.rows // self.lanes
        return edges, sizes.cumsum()[order] - edges[1:], edges[np.searchsorted(edges[:-1] + edges[1:], 2 * even)]

    def _lane_ranges(self, step: int, world: World) -> tuple[np.ndarray, np.ndarray]:
        (edges, shifts, lanes), pieces = self._line, []
        for top, bottom in list(pairwise(lanes.tolist()))[world.share(self.lanes)]:
            start, stop = (top + (bottom - top) * at // len(self) for at in (step, step + 1))
            while start < stop:
                group = np.searchsorted(edges, start, side="right") - 1
                pieces.append((start + shifts[group], (start := min(stop, edges[group + 1])) + shifts[group]))
        starts, stops = np.array(sorted(pieces) or [(0, 0)]).T
        return starts, stops

"""What is learned about the input before training: one checking pass, and a uniform sample."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.data.moments import Moments
from kmeans_lit.data.plan import Plan, permute
from kmeans_lit.data.rows import Rows
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError
from kmeans_lit.progress import progress_bar


@dataclass(frozen=True)
class Survey:
    """Of the fitted rows."""

    count: int
    weight: float
    mean: Tensor
    deviation: Tensor
    seekable: bool  # in every process: one node may lack the space to cache a table

    def matches(self, other: "Survey") -> bool:
        """Tell whether both are of the same rows. Other processes add in another order, so the last digits differ."""
        if (self.count, len(self.mean)) != (other.count, len(other.mean)) or not math.isclose(
            self.weight, other.weight
        ):
            return False
        slack = 1e-11 * self.deviation + 1e-13 * self.mean.abs()
        gaps = torch.maximum((self.mean - other.mean).abs(), (self.deviation - other.deviation).abs())
        return bool((gaps <= slack).all())


def survey(rows: Rows, world: World, show_progress: bool) -> Survey:
    """Read every row once, each process its share, and refuse what cannot be clustered."""
    total, width = rows.source.features.shape
    plan = Plan.in_order(total, width, world.size)
    count, weight, moments = 0, 0.0, Moments.of(torch.empty(0, width))
    with world.failing_together(), progress_bar("Checking", total, show_progress and world.is_leader) as bar:
        for step in range(len(plan)):
            block = rows.read(*plan.ranges(step, world))
            moments += Moments.of(block.rows, gaps=rows.missing == "mean")
            count += len(block.rows)
            weight += len(block.rows) if block.weights is None else float(block.weights.sum())
            bar.update(total / len(plan))
    count, weight, moments = (
        reduce(add, parts) for parts in zip(*world.all_gather((count, weight, moments)), strict=True)
    )

    def name(columns: np.ndarray) -> str:
        column = int(columns.argmax())
        return str(column) if rows.source.columns is None else repr(rows.source.columns[column])

    if not count:
        raise UserError(f"No rows are left to fit: of {total} in the input, all are dropped or held out.")
    if not weight:
        raise UserError("All weights are zero. Give at least k rows a weight above zero.")
    if not moments.count.all():
        raise UserError(f"Column {name(moments.count == 0)} has no values. Leave it out with data.columns.")
    if not np.isfinite(moments.squares).all():
        raise UserError(f"Column {name(~np.isfinite(moments.squares))} has values too large to square. Rescale it.")
    mean, deviation = moments.mean_and_deviation(count)
    return Survey(count, weight, mean, deviation, all(world.all_gather(rows.source.seekable)))


def draw_sample(rows: Rows, size: int, seed: int, world: World, show_progress: bool) -> tuple[Tensor, Tensor]:
    """Return the values and weights of up to `size` fitted rows of some weight, in random order.

    Each process reads a share of them, and all get the same sample, however many they are.
    """
    total = rows.source.features.shape[0]
    parts: list[tuple[Tensor, Tensor]] = []
    found = 0
    with progress_bar("Sampling", min(size, total), show_progress and world.is_leader) as bar:
        for first in range(0, total, size):
            draws = np.arange(first, min(first + size, total))
            wanted = permute(draws[world.share(len(draws))], total, (seed, 2))
            with world.failing_together():
                mine = _read_in_this_order(rows, wanted)
            for values, weights in world.all_gather(mine):
                parts.append((values[: size - found], weights[: size - found]))
                found += len(parts[-1][0])
                bar.update(len(parts[-1][0]))
            if found == size:
                break
    value_parts, weight_parts = zip(*parts, strict=True)
    return torch.cat(value_parts), torch.cat(weight_parts)


def _read_in_this_order(rows: Rows, wanted: np.ndarray) -> tuple[Tensor, Tensor]:
    order = np.argsort(wanted)
    values, weights, kept = rows.read(wanted[order], wanted[order] + 1)
    order = order if kept is None else order[kept]
    weights = torch.ones(len(values), dtype=torch.float64) if weights is None else weights
    back = torch.from_numpy(np.argsort(order))
    back = back[weights[back] > 0]
    return values.index_select(0, back), weights[back]

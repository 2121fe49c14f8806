"""What is learned about the input before training: one checking pass, and a uniform sample."""

from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.fitter import Fitter, require_rows
from kmeans_lit.core.moments import Moments
from kmeans_lit.core.survey import Survey
from kmeans_lit.data.batch_plan import BatchPlan, permute
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError
from kmeans_lit.progress import progress_bar


def surveyed(dataset: Dataset, world: World, progress: bool = False) -> Dataset:
    """Read every row once, each process its share, and refuse what cannot be clustered."""
    (total, width), source, config = dataset.shape, dataset.source, dataset.config
    plan = BatchPlan.in_order(total, width, world.size)
    count, weight, moments = 0, 0.0, Moments.of(torch.empty(0, width))
    with world.failing_together(), progress_bar("Checking", total, progress) as bar:
        for step in range(len(plan)):
            batch = dataset.read(*plan.ranges(step, world))
            moments += Moments.of(batch.rows, gaps=config.missing == "mean")
            count += len(batch.rows)
            weight += len(batch.rows) if batch.weights is None else float(batch.weights.sum())
            bar.update(total / len(plan))
    shares = world.all_gather((count, weight, moments))
    count, weight, moments = (reduce(add, parts) for parts in zip(*shares, strict=True))

    def name(columns: np.ndarray) -> str:
        column = int(columns.argmax())
        return str(column) if source.columns is None else repr(source.columns[column])

    if not count:
        raise UserError(f"No rows are left to fit: of {total} in the input, all are dropped or held out.")
    if not weight:
        raise UserError("All weights are zero. Give at least k rows a weight above zero.")
    if not moments.count.all():
        raise UserError(f"Column {name(moments.count == 0)} has no values. Leave it out with data.columns.")
    if not np.isfinite(moments.squares).all():
        raise UserError(f"Column {name(~np.isfinite(moments.squares))} has values too large to square. Rescale it.")
    mean, deviation = moments.mean_and_deviation(count)
    seekable, standardize = all(world.all_gather(source.seekable)), config.scale == "standard"
    survey = Survey(count, weight, mean, deviation, seekable, standardize, source.columns, config.missing)
    return replace(dataset, survey=survey, fill=mean)


def draw_sample(dataset: Dataset, world: World, seed: int, progress: bool, size: int) -> tuple[Tensor, Tensor]:
    """Return the values and weights of up to `size` fitted rows of some weight, in random order.

    Each process reads a share of them, and all get the same sample, however many they are.
    """
    total, found = dataset.shape[0], 0
    parts: list[tuple[Tensor, Tensor]] = []
    with progress_bar("Sampling", min(size, total), progress) as bar:
        for first in range(0, total, size):
            draws = np.arange(first, min(first + size, total))
            with world.failing_together():
                mine = dataset.take(permute(draws[world.share(len(draws))], total, (seed, 2)))
                mine = mine if mine.weights is None else mine.select(mine.weights.nonzero()[:, 0])
            for values, weights in world.all_gather((mine.rows, mine.weights_or_ones())):
                parts.append((values[: size - found], weights[: size - found]))
                found += len(parts[-1][0])
                bar.update(len(parts[-1][0]))
            if found == size:
                break
    value_parts, weight_parts = zip(*parts, strict=True)
    return torch.cat(value_parts), torch.cat(weight_parts)


def start_fit(fitter: Fitter, dataset: Dataset, progress: bool = False) -> None:
    """Start from a uniform sample of a surveyed dataset."""
    assert dataset.survey is not None
    require_rows(fitter.params.k, dataset.survey.count)
    fitter.start(dataset.survey, partial(draw_sample, dataset, fitter.world, fitter.params.seed, progress))

"""What is learned about the input before training: one checking pass, and a uniform sample."""

import hashlib
import json
import zlib
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.fitter import Fitter, require_rows
from kmeans_lit.core.moments import Moments
from kmeans_lit.core.survey import Survey
from kmeans_lit.data.batch_plan import permute
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError
from kmeans_lit.progress import progress_bar, tracked

CHUNK_CELLS = 2**23  # stored digests rely on it


def surveyed(dataset: Dataset, world: World, progress: bool = False, identify: bool = True) -> Dataset:
    """Read every row once, each process its share: refuse what cannot be clustered, and `identify` the rest."""
    (total, width), source, config = dataset.shape, dataset.source, dataset.config
    firsts = range(0, total, chunk := max(1, CHUNK_CELLS // (width + 6)))
    count, weight, moments, checksums = 0, 0.0, Moments.of(torch.empty(0, width)), list[int]()
    with world.failing_together():
        for first in tracked("Checking", firsts[world.share(len(firsts))], progress):
            ends = np.array([first]), np.array([min(total, first + chunk)])
            batch = dataset.batch_of(stored := source.features.read(*ends), *ends)
            moments += Moments.of(batch.rows, batch.weights, gaps=config.missing == "mean")
            count += len(batch.rows)
            weight += len(batch.rows) if batch.weights is None else float(batch.weights.sum())
            if identify:
                beside = (matrix.read(*ends) for matrix in (source.weights, source.labels) if matrix is not None)
                checksums += (zlib.crc32(np.ascontiguousarray(part).data) for part in (stored, *beside))
    shares = world.all_gather((count, weight, moments, checksums))
    count, weight, moments, checksums = (reduce(add, parts) for parts in zip(*shares, strict=True))

    def name(columns: np.ndarray) -> str:
        column = int(columns.argmax())
        return str(column) if source.columns is None else repr(source.columns[column])

    if not count:
        reasons = "dropped or held out" if source.weights is None else "dropped, held out or of weight zero"
        raise UserError(f"No rows are left to fit: of {total} in the input, all are {reasons}.")
    if not moments.weight.all():
        raise UserError(f"Column {name(moments.weight == 0)} has no values. Leave it out with data.columns.")
    if not np.isfinite(moments.squares).all():
        raise UserError(f"Column {name(~np.isfinite(moments.squares))} has values too large to square. Rescale it.")
    mean, deviation = moments.mean_and_deviation(weight)
    seekable, standardize = all(world.all_gather(source.seekable)), config.scale == "standard"
    survey = Survey(count, weight, mean, deviation, seekable, standardize, source.columns, config.missing)
    digest = hashlib.sha256(json.dumps([total, width, checksums, source.classes]).encode()).hexdigest()[:32]
    return replace(dataset, survey=survey, digest=digest if identify else None, fill=mean)


def draw_sample(dataset: Dataset, world: World, seed: int, progress: bool, size: int) -> tuple[Tensor, Tensor]:
    """Return the values and weights of up to `size` fitted rows, in random order.

    Each process reads a share of them, and all get the same sample, however many they are.
    """
    total, found = dataset.shape[0], 0
    if total <= size:  # shuffled only now, so that the rows which are not fitted have no say in the order
        whole = dataset.read(np.array([0]), np.array([total]))
        whole = whole.select(torch.from_numpy(permute(np.arange(len(whole.rows)), len(whole.rows), (seed, 2))))
        return whole.rows, whole.weights_or_ones()
    parts: list[tuple[Tensor, Tensor]] = []
    with progress_bar("Sampling", min(size, total), progress) as bar:
        for first in range(0, total, size):
            draws = np.arange(first, min(first + size, total))
            with world.failing_together():
                mine = dataset.take(permute(draws[world.share(len(draws))], total, (seed, 2)))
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

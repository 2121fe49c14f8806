"""What is learned about the input before training: one checking pass, and a uniform sample."""

import hashlib
import json
import zlib
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.fitter import Fitter, require_rows
from kmeans_lit.core.init.start import SAMPLE_BYTES
from kmeans_lit.core.moments import Moments
from kmeans_lit.core.survey import DatasetStats
from kmeans_lit.data.batch_plan import permute
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.remembered import RememberedMatrix
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.sparse import as_csr, is_sparse
from kmeans_lit.parallel.distributed import World
from kmeans_lit.progress import progress_bar, tracked

CHUNK_CELLS = 2**23  # stored digests rely on it
REMEMBERED_ROWS, PICTURE_ROWS = 2**18, 10_000  # as many as a sample for K=1,024 and the picture's sample have
SPARE = 1.05  # draws for each that should be enough


def surveyed(dataset: Dataset, world: World, progress: bool = False, identify: bool = True) -> Dataset:
    """Read every row once, each process its share: refuse what cannot be clustered, and `identify` the rest."""
    (total, width), source, config = dataset.shape, dataset.source, dataset.config
    if (sparse := dataset.nonzeros is not None) and (config.scale != "none" or config.missing == "mean"):
        option = f"data.scale={config.scale}" if config.scale != "none" else "data.missing=mean"
        raise UserError(f"{option} is for dense rows, and these are sparse. Leave it out, and prepare them beforehand.")
    firsts = range(0, total, chunk := max(1, CHUNK_CELLS // (dataset.row_cells + 6)))
    count, weight, moments, checksums = 0, 0.0, Moments.of(torch.empty(0, width)), list[int]()
    # A process with a cache must follow the same plan as one without.
    orders = world.all_gather((source.seekable, source.groups))
    seekable, groups = all(seekable for seekable, _ in orders), max(groups for _, groups in orders)
    places, drawn = np.empty(0, int) if seekable or sparse else _likely_draws(dataset), []
    with world.failing_together():
        for first in tracked("Checking", firsts[world.share(len(firsts))], progress):
            ends = np.array([first]), np.array([min(total, first + chunk)])
            stored = given = dataset.readable.read(*ends)  # unlike a logarithm, it is the same on every machine
            if dataset.preparation is not None and dataset.preparation.changes_rows:
                stored = dataset.preparation.prepare(given)
            batch = dataset.batch_of(stored, *ends)
            moments += Moments.of(batch.rows, batch.weights, gaps=config.missing == "mean")
            count += len(batch.rows)
            drawn.append(stored[places[slice(*np.searchsorted(places, [first, first + chunk]))] - first])
            weight += len(batch.rows) if batch.weights is None else float(batch.weights.sum())
            if identify:
                beside = (matrix.read(*ends) for matrix in (source.weights, source.labels) if matrix is not None)
                checksums += (zlib.crc32(np.ascontiguousarray(part).data) for part in (*_arrays(given), *beside))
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
    if not (seekable or sparse):
        rows = np.concatenate([part for share in world.all_gather(drawn) for part in share])
        source = replace(source, features=RememberedMatrix(source.features, places, rows), groups=groups)
    shuffled, standardize = seekable or bool(groups), config.scale != "none"
    survey = DatasetStats(
        count, weight, mean, deviation, shuffled, standardize, source.columns, config.missing, dataset.nonzeros
    )
    digest = hashlib.sha256(json.dumps([total, width, checksums, source.classes]).encode()).hexdigest()[:32]
    return replace(dataset, source=source, survey=survey, digest=digest if identify else None, fill=mean)


def _arrays(stored: Any) -> tuple[np.ndarray, ...]:
    """Return what identifies dense or sparse rows, however the latter were stored."""
    if not is_sparse(stored):
        return (stored,)
    csr = as_csr(stored)
    return csr.data, csr.indices.astype(np.int64), csr.indptr.astype(np.int64)


def _likely_draws(dataset: Dataset) -> np.ndarray:
    """Return the positions that the default samples ask for. The split's seed is the run's, unless it is set."""
    (total, width), config = dataset.shape, dataset.config
    size = min(REMEMBERED_ROWS, SAMPLE_BYTES // (4 * width))
    draws = [
        permute(np.arange(min(total, _draws_for(rows, 0.9 * (1 - config.holdout)))), total, (seed, 2))
        for seed, rows in ((config.split_seed or 0, size), (0, min(size, PICTURE_ROWS)))
    ]
    return np.union1d(*draws)


def _draws_for(rows: int, fitted_share: float) -> int:
    return rows if fitted_share == 1 else int(SPARE * min(4, 1 / fitted_share) * rows) + 64


def draw_sample(dataset: Dataset, world: World, seed: int, progress: bool, size: int) -> tuple[Tensor, Tensor]:
    """Return the values and weights of up to `size` fitted rows, in random order.

    Each process reads a share of them, and all get the same sample, however many they are.
    """
    total, found = dataset.shape[0], 0
    if total <= size:  # shuffled only now, so that the rows which are not fitted have no say in the order
        whole = dataset.read(np.array([0]), np.array([total]))
        whole = whole.select(torch.from_numpy(permute(np.arange(len(whole.rows)), len(whole.rows), (seed, 2))))
        return whole.rows, whole.weights_or_ones()
    parts, first = list[tuple[Tensor, Tensor]](), 0
    fitted_share = dataset.survey.count / total if dataset.survey else 1 - dataset.config.holdout
    step = _draws_for(size, fitted_share)  # mostly, one round is enough
    with progress_bar("Sampling", size, progress) as bar:
        while first < total and found < size:
            places = permute(np.arange(first, first := min(first + step, total)), total, (seed, 2))
            turns = np.argsort(places)[world.share(len(places))]  # neighbors, so that no two decode the same rows
            with world.failing_together():
                mine = dataset.read(places[turns], places[turns] + 1)
            fitted = torch.from_numpy(turns if mine.kept is None else turns[mine.kept])
            shares = world.all_gather((fitted, mine.rows, mine.weights_or_ones()))
            fitted, values, weights = shares[0] if world.size == 1 else map(torch.cat, zip(*shares, strict=True))
            order = fitted.argsort()[: size - found]
            parts.append((values[order], weights[order]))
            found += len(order)
            bar.update(len(order))
    value_parts, weight_parts = zip(*parts, strict=True)
    return torch.cat(value_parts), torch.cat(weight_parts)


def start_fit(fitter: Fitter, dataset: Dataset, progress: bool = False) -> None:
    """Start from a uniform sample of a surveyed dataset."""
    assert dataset.survey is not None
    if dataset.nonzeros is not None:
        fitter.params.require_dense()
    require_rows(fitter.params.k, dataset.survey.count)
    fitter.start(dataset.survey, partial(draw_sample, dataset, fitter.world, fitter.params.seed, progress))

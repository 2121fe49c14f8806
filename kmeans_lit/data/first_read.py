"""What is learned about the input before training: one checking pass, and a uniform sample."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from zlib_ng import zlib_ng

from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.devices import CPU, picked, read_ahead
from kmeans_lit.core.fitter import Fitter, require_rows
from kmeans_lit.core.init.start import SAMPLE_BYTES
from kmeans_lit.core.stats import DatasetStats, Moments
from kmeans_lit.data.batch_plan import permute
from kmeans_lit.data.dataset import Dataset, read_matrix
from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import Matrix, positions
from kmeans_lit.kernels.sparse import as_csr, is_sparse
from kmeans_lit.parallel.distributed import World
from kmeans_lit.progress import progress_bar, tracked

CHUNK_CELLS = 2**23  # stored digests rely on it
REMEMBERED_ROWS, PICTURE_ROWS = 2**18, 10_000  # as many as a sample for K=1,024 and the picture's sample have
LEAST_STEPS = 1e4  # of float64, in the deviation of whole numbers that it has rounded
SPARE = 1.05  # draws for each that should be enough
RESIDENT_CHUNKS = 16  # that are checked at once if they are on a GPU already


class _Tally(NamedTuple):
    """Of the fitted rows among some that were read."""

    rows: int
    weight: float
    moments: Moments

    def plus(self, other: "_Tally") -> "_Tally":
        return _Tally(*map(add, self, other))


def _merge_in(merged: list[tuple[range, _Tally]], chunks: range, tally: _Tally) -> None:
    """Tallies are added in pairs, then pairs of pairs, and so on. So they round alike whichever process has which."""
    while merged and len(merged[-1][0]) == len(chunks) and chunks.stop % (2 * len(chunks)) == 0:
        earlier_chunks, earlier = merged.pop()
        chunks, tally = range(earlier_chunks.start, chunks.stop), earlier.plus(tally)
    merged.append((chunks, tally))


def surveyed(
    dataset: Dataset, world: World, progress: bool = False, identify: bool = True,
    device: torch.device = CPU, room: float = 0, earlier: dict[str, Any] | None = None,
) -> Dataset:  # fmt: skip
    """Read every row once, each process its share: refuse what cannot be clustered, and `identify` the rest.

    A GPU does the arithmetic, and keeps the rows if they take no more bytes than it has `room` for.
    Nothing is read if an `earlier` first read was of the same files, unchanged, under the same options.
    """
    source, config, sparse = dataset.source, dataset.config, dataset.nonzeros is not None
    if sparse and (config.scale != "none" or config.missing == "mean"):
        option = f"data.scale={config.scale}" if config.scale != "none" else "data.missing=mean"
        raise UserError(f"{option} is for dense rows, and these are sparse. Leave it out, and prepare them beforehand.")
    key = _key_of(dataset)
    known = earlier is not None and key is not None and earlier["key"] == key
    # A process with a cache must follow the same plan as one without.
    all_seekable, all_groups, all_known = zip(*world.all_gather((source.seekable, source.groups, known)), strict=True)
    seekable, groups = all(all_seekable), max(all_groups)
    if earlier is not None and seekable and all(all_known):
        found = earlier
    else:
        reader = _Reader(dataset, identify, device, room if world.size == 1 else 0, remember=not (seekable or sparse))
        found = reader.read(world, progress) | {"key": key}
        dataset = replace(dataset, resident=reader.resident)
        if reader.places is not None:
            rows = np.concatenate([part for share in world.all_gather(reader.drawn) for part in share])
            source = replace(source, features=RememberedMatrix(source.features, reader.places, rows), groups=groups)
    mean, deviation = found["mean"].cpu(), found["deviation"].cpu()
    shuffled, standardize = seekable or bool(groups), config.scale != "none"
    survey = DatasetStats(
        found["count"], found["weight"], mean, deviation, shuffled, standardize,
        source.columns, config.missing, dataset.nonzeros,
    )  # fmt: skip
    dataset = replace(dataset, source=source, survey=survey, fill=mean, finite=config.missing == "error")
    return replace(dataset, digest=found["digest"], first_read=found if key else None)


def _key_of(dataset: Dataset) -> str | None:
    """Hash all that decides what a first read finds. The options may hold credentials."""
    if dataset.stamps is None:
        return None
    preparation = dataset.preparation and dataset.preparation.stored()
    described = dataset.stamps, dataset.config, dataset.shape, dataset.source.columns, preparation
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


class _Reader:
    """Threads read and checksum the chunks. They also tally them, unless a GPU does."""

    def __init__(self, dataset: Dataset, identify: bool, device: torch.device, room: float, remember: bool) -> None:
        self.dataset, self.identify, self.device, self.resident = dataset, identify, device, dataset.resident
        self.on_gpu = device.type == "cuda" and dataset.nonzeros is None and dataset.config.missing == "error"
        self.room = room
        self.places = _likely_draws(dataset) if remember else None  # of the rows to keep in `drawn`
        self.drawn: list[np.ndarray] = []

    def read(self, world: World, progress: bool) -> dict[str, Any]:
        dataset, (total, width) = self.dataset, self.dataset.shape
        size = max(1, CHUNK_CELLS // (dataset.row_cells + 6)) * (1 if dataset.resident is None else RESIDENT_CHUNKS)
        spans = [slice(first, min(total, first + size)) for first in range(0, total, size)]
        spans = spans[world.share(len(spans))]
        threads = dataset.readers if len(spans) > 1 and dataset.resident is None else 0
        if threads == 1 and not self.on_gpu:  # this thread would only wait for it
            threads = 0
        tallies, checksums = list[tuple[range, _Tally]](), list[int]()
        with world.failing_together():
            chunks = read_ahead(self._read_chunk, spans, threads)
            for span in tracked("Checking", spans, progress):
                stored, sums, tally = next(chunks)
                tally = tally or self._tally(self._upload(stored, span), span)
                _merge_in(tallies, range(span.start // size, span.start // size + 1), tally)
                checksums += sums
                if self.places is not None:
                    wanted = self.places[slice(*np.searchsorted(self.places, [span.start, span.stop]))]
                    self.drawn.append(np.asarray(stored)[wanted - span.start])
        shares, tallies, checksums = world.all_gather((tallies, checksums)), [], []
        for their_tallies, their_checksums in shares:
            checksums += their_checksums
            for numbers, tally in their_tallies:
                _merge_in(tallies, numbers, tally)
        nothing = _Tally(0, 0.0, Moments.of(torch.empty(0, width)))
        count, weight, moments = reduce(_Tally.plus, (tally for _, tally in tallies), nothing)
        _refuse_unusable(dataset, count, moments)
        mean, deviation = moments.mean_and_deviation(weight)
        described = json.dumps([total, width, checksums, dataset.source.classes])
        digest = hashlib.sha256(described.encode()).hexdigest()[:32] if self.identify else None
        return {"count": count, "weight": weight, "mean": mean, "deviation": deviation, "digest": digest}

    def _read_chunk(self, span: slice) -> tuple[Any, list[int], _Tally | None]:
        dataset, ends, checksums = self.dataset, _ends(span), []
        if dataset.resident is not None:
            return dataset.resident[span], [], None
        stored = read_matrix(dataset.readable, *ends, pinned=self.on_gpu)
        given: Any = stored
        if isinstance(stored, Tensor):
            given = (stored.float() if stored.dtype == torch.bfloat16 else stored).numpy()
        if self.identify:  # by the values as given, which unlike their logarithms are the same on every machine
            beside = (dataset.source.weights, dataset.source.labels)
            parts = *_arrays(given), *(matrix.read(*ends) for matrix in beside if matrix is not None)
            checksums = [zlib_ng.crc32(np.ascontiguousarray(part).data) for part in parts]
        if dataset.preparation is not None and dataset.preparation.changes_rows:
            stored = dataset.preparation.prepare(given)
        return stored, checksums, None if self.on_gpu else self._tally(stored, span)

    def _upload(self, stored: Any, span: slice) -> Tensor:
        rows, shape = Batch(as_tensor(stored)).to(self.device).rows, self.dataset.shape
        if self.dataset.resident is not None or shape[0] * shape[1] * rows.element_size() > self.room:
            return rows
        if self.resident is None:
            self.resident = rows.new_empty(shape)
        return self.resident[span].copy_(rows)

    def _tally(self, stored: Any, span: slice) -> _Tally:
        dataset, missing = self.dataset, self.dataset.config.missing
        batch = replace(dataset, finite=missing == "error").batch_of(stored, *_ends(span))
        weight = len(batch.rows) if batch.weights is None else float(batch.weights.sum())
        moments = Moments.of(batch.rows, batch.weights, gaps=missing == "mean")
        # The moments show any value that is not finite, unless its row is left out of them.
        if missing == "error" and (batch.kept is not None or not np.isfinite(moments.squares).all()):
            dataset.batch_of(stored, *_ends(span))
        return _Tally(len(batch.rows), weight, moments)


@dataclass(frozen=True)
class RememberedMatrix:
    """The rows of `stored`, of which those at the ascending `places` are at hand.

    Where rows must be decoded in order, a uniform sample would cost a whole pass. So the first read keeps its rows.
    """

    stored: Matrix
    places: np.ndarray
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        firsts, ends = np.searchsorted(self.places, (starts, stops))
        if (ends - firsts == stops - starts).all():
            return self.rows[positions(firsts, ends)]
        return self.stored.read(starts, stops, out)


def _ends(span: slice) -> tuple[np.ndarray, np.ndarray]:
    return np.array([span.start]), np.array([span.stop])


def _refuse_unusable(dataset: Dataset, count: int, moments: Moments) -> None:
    source = dataset.source

    def name(columns: np.ndarray) -> str:
        column = int(columns.argmax())
        return str(column) if source.columns is None else repr(source.columns[column])

    if not count:
        reasons = "dropped or held out" if source.weights is None else "dropped, held out or of weight zero"
        raise UserError(f"No rows are left to fit: of {dataset.shape[0]} in the input, all are {reasons}.")
    if not moments.weight.all():
        raise UserError(f"Column {name(moments.weight == 0)} has no values. Leave it out with data.columns.")
    if not np.isfinite(moments.squares).all():
        raise UserError(f"Column {name(~np.isfinite(moments.squares))} has values too large to square. Rescale it.")
    size, deviation = abs(moments.mean), np.sqrt(moments.squares / moments.weight)
    blurred = (size > 2.0**53) & (size <= 2.0**64) & (deviation < LEAST_STEPS * np.spacing(size))
    if blurred.any() and (source.own is not None or dataset.readable.dtype.kind in "iu"):
        raise UserError(
            f"Column {name(blurred)} holds whole numbers beyond 2^53, whose differences float64 would blur. "
            "Subtract the least of them from all."
        )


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


class Drawn(NamedTuple):
    rows: Tensor
    weights: Tensor
    positions: Tensor  # in the input


def draw_sample(dataset: Dataset, world: World, seed: int, progress: bool, size: int) -> Drawn:
    """Return up to `size` fitted rows, in random order, on the host."""
    drawn = _draw(dataset, world, seed, progress, size)
    return drawn._replace(rows=drawn.rows.cpu())


def _draw(dataset: Dataset, world: World, seed: int, progress: bool, size: int) -> Drawn:
    """Each process reads a share of the rows, and all get the same sample. Resident rows stay on their device."""
    total, found = dataset.shape[0], 0
    if total <= size:  # shuffled only now, so that the rows which are not fitted have no say in the order
        whole = dataset.read(np.array([0]), np.array([total]))
        whole.span = range(total)
        order = torch.from_numpy(permute(np.arange(len(whole.rows)), len(whole.rows), (seed, 2)))
        return Drawn(picked(whole.rows, order), whole.weights_or_ones()[order], whole.positions()[order])
    parts, first = list[Drawn](), 0
    fitted_share = dataset.survey.count / total if dataset.survey else 1 - dataset.config.holdout
    step = _draws_for(size, fitted_share)  # mostly, one round is enough
    with progress_bar("Sampling", size, progress) as bar:
        while first < total and found < size:
            places = permute(np.arange(first, first := min(first + step, total)), total, (seed, 2))
            turns = np.argsort(places)[world.share(len(places))]  # neighbors, so that no two decode the same rows
            with world.failing_together():
                mine = dataset.read(places[turns], places[turns] + 1)
            fitted = torch.from_numpy(turns if mine.kept is None else turns[mine.kept])
            values, weights = mine.rows, mine.weights_or_ones()
            if world.size > 1:
                fitted, values, weights = map(torch.cat, zip(*world.all_gather((fitted, values, weights)), strict=True))
            order = fitted.argsort()[: size - found]
            parts.append(Drawn(picked(values, order), weights[order], torch.from_numpy(places)[fitted[order]]))
            found += len(order)
            bar.update(len(order))
    return parts[0] if len(parts) == 1 else Drawn(*map(torch.cat, zip(*parts, strict=True)))


def start_fit(fitter: Fitter, dataset: Dataset, progress: bool = False) -> None:
    """Start from a uniform sample of a surveyed dataset."""
    assert dataset.survey is not None
    if dataset.nonzeros is not None:
        fitter.params.require_dense()
    require_rows(fitter.params.k, dataset.survey.count)
    fitter.rows = dataset.survey.count
    fitter.start(dataset.survey, lambda size: _draw(dataset, fitter.world, fitter.params.seed, progress, size)[:2])

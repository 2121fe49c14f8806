"""K-means as a layer of a network. In training, each batch is one mini-batch step for each codebook."""

import math
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from kmeans_lit.core.balance import Balanced
from kmeans_lit.core.batch import without_autocast
from kmeans_lit.core.init.seeding import LEAST_SEEDING_ROWS, greedy_kmeans_plus_plus
from kmeans_lit.core.init.start import MOST_RELOCATED
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.precision import OVERFLOW
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.schedule import Budget, Schedule
from kmeans_lit.core.state import Balance, Purpose, TrainingState
from kmeans_lit.core.step import PointBatch
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.export import Buffers, decoded, nearest
from kmeans_lit.kernels import kernel_for
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT
from kmeans_lit.parallel.distributed import World

BATCHES, LEAST_ROWS = 8, 3  # an entry is the mean of its rows in about so many batches, and of at least so many
LEAST_BATCH = 128  # smaller ones count as this many rows, or they would leave only noise
UNUSED_ROWS = 1.5  # an entry with fewer in `Steady.memory` has no utility, whatever it had before the encoder moved on


class Steady(Schedule):
    """A schedule of constant rates, for rows that never stop changing. `sampled` is the size of the present batch."""

    @property
    def window(self) -> float:
        """The rows between two relocations are a fixed share of these."""
        return max(BATCHES * self.sampled, 2 * self.k)

    @property
    def memory(self) -> float:
        """The rows over which each entry's use, error and utility are averaged."""
        return BATCHES * max(self.sampled, self.k)

    pass_rows = memory

    def rate(self, rows: int, progress: float) -> float:
        """An entry forgets only in the steps that give it a row, so the rarer those are, the more each time."""
        steps_per_row = max(1, self.k / max(rows, LEAST_BATCH))
        return min(steps_per_row / BATCHES, 1 / LEAST_ROWS)


class SteadyResiduals(Steady):
    def rate(self, rows: int, progress: float) -> float:
        """Residuals stay near zero wherever the encoder goes, so a later level need not hurry, and has less noise."""
        return 1 / BATCHES


class RecentStats(RunningStats):
    def inherit(self, leavers: Tensor, heirs: Tensor, margins: Tensor) -> None:
        """Only new rows raise an entry's utility, since the encoder may have moved on from a neighbor's old ones."""


class VectorQuantizer(Buffers):
    """Replaces each vector with its nearest codebook entry. docs/vector-quantizer.md has the details.

    Args:
        k, width: The entries of each codebook, and the length of a vector.
        levels, parts, distance, balance, seed: As in `KMeansModule`.
        commitment: The loss is this times the mean squared difference between the input and its entries.
    """

    def __init__(
        self, k: int, width: int, levels: int | None = None, parts: int | None = None, distance: str = "euclidean",
        balance: bool = False, commitment: float = 0.25, seed: int = 0,
    ) -> None:  # fmt: skip
        super().__init__()
        params = Hyperparameters(k=k, levels=levels, parts=parts, distance=distance, balance=balance, seed=seed)
        if require_whole("width", width, 1) % (params.parts or 1):
            raise UserError(f"parts={parts} does not cut a width of {width} into equal slices.")
        if not 0 <= commitment < math.inf:
            raise UserError(f"commitment must be a number of 0 or more, not {commitment!r}.")
        params.require_room(width * (params.levels or 1))
        self.params, self.width, self.commitment = params, width, commitment
        self.spherical = distance == "cosine" and not params.books  # as in a fit, codebooks only normalize their rows
        entries = torch.zeros(params.books or 1, k, width // (params.parts or 1), dtype=torch.float32)
        self.codebooks = nn.Buffer(entries)  # they lie among the points, which are (x - offset) / scale
        self.offset, self.scale = nn.Buffer(entries.new_zeros(width)), nn.Buffer(entries.new_ones(width))
        # The rest is for learning: each book's `RunningStats` and prices, the entries seeded so far, and the clock.
        self.axes = nn.Buffer(entries.clone())
        self.counts = nn.Buffer(torch.zeros(len(entries), k, dtype=torch.float64))
        self.prices = nn.Buffer(self.counts.clone())
        self.averages = nn.Buffer(self.counts.new_zeros(len(entries), k, EXTRAS))
        self.seeded, self.steps = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(0))
        self.since_relocation = nn.Buffer(self.counts.new_zeros(len(entries)))

    @classmethod
    @torch.inference_mode(False)  # or the layer could never learn
    def from_fitted(cls, fitted: Any, commitment: float = 0.25) -> Self:
        """Return a layer in eval() mode with the codes of a `KMeansModule`, its checkpoint, or an estimator."""
        from kmeans_lit.lightning.module import KMeansModule

        if isinstance(fitted, str | PathLike):
            fitted = KMeansModule.load_from_checkpoint(fitted, "cpu", weights_only=True)
        if not isinstance(fitted, KMeansModule) and not hasattr(type(fitted), "module_"):
            raise UserError(f"from_fitted takes a KMeansModule, its checkpoint or an estimator, not {fitted!r:.80}.")
        module: Any = fitted if isinstance(fitted, KMeansModule) else fitted.module_
        params, scaler, entries = module.fitter.params, module.model.scaler, module.export().decoder.entries
        kind = params.levels, params.parts, params.distance, params.balance
        layer = cls(params.k, len(scaler.mean), *kind, commitment, params.seed)
        entries = entries.reshape(layer.codebooks.shape)
        if scaler.standardized:
            layer.offset, layer.scale = nn.Buffer(scaler.mean.clone()), nn.Buffer(scaler.scale.clone())
            if not (params.books and scaler.cosine):  # whose entries lie among the points already
                slices = params.parts or 1, 1, -1
                entries[: params.parts or 1] -= scaler.mean.view(slices)
                entries *= scaler.factor.view(slices)
        layer.codebooks, layer.axes = nn.Buffer(entries), nn.Buffer(torch.zeros_like(entries))
        layer.seeded.fill_(params.k)
        # Each entry is known to be good, so let it show its use before any is relocated.
        layer.counts.fill_(BATCHES)
        layer.since_relocation.fill_(-BATCHES)
        return layer.eval()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the quantized ... x width `x`, its codes and the commitment loss. `mask` is false for padding."""
        if x.shape[-1:] != (self.width,) or not x.is_floating_point():
            raise UserError(f"The layer takes floats of shape ... x {self.width}, not {x.dtype} of {tuple(x.shape)}.")
        if mask is not None and mask.shape != x.shape[:-1]:
            raise UserError(f"The mask must have the shape {tuple(x.shape[:-1])}, not {tuple(mask.shape)}.")
        points = (x.reshape(-1, self.width) - self.offset) / self.scale.where(self.scale > 0, torch.inf)
        points = _masked(points, mask, 0)
        if self.params.distance == "cosine":
            points = nn.functional.normalize(points.double())  # in which no length overflows
        points = points.to(self.codebooks.dtype)

        fixed = points.detach().contiguous()
        codes, entries = self._train(fixed, mask) if self.training else self._quantize(fixed)[:2]

        rows = max(1, len(points)) if mask is None else mask.count_nonzero().clamp(min=1)
        loss = self.commitment / self.width * _masked(points - entries, mask, 0).square().sum() / rows
        quantized = _masked(self._restored(entries + (points - fixed)), mask, 0)  # gradients pass straight through
        codes = codes.where(fixed.sum(1, keepdim=True).isfinite(), -1)
        codes = _masked(codes, mask, -1).view(*x.shape[:-1], codes.shape[1])
        return quantized.to(x.dtype).view(x.shape), codes if self.params.books else codes[..., 0], loss

    def decode(self, codes: Any) -> Tensor:
        """Return the vectors that `codes` stand for, and zeros for the -1 of padding."""
        codes = torch.as_tensor(codes, device=self.codebooks.device).long()
        codes = codes if self.params.books else codes[..., None]
        entries = decoded(self.codebooks, codes, residual=not self.params.parts)
        return self._restored(entries).where((codes >= 0).all(-1, keepdim=True), 0).to(entries.dtype)

    def extra_repr(self) -> str:
        params = self.params
        books = f", levels={params.levels}" if params.levels else f", parts={params.parts}" if params.parts else ""
        return f"{params.k}, {self.width}{books}, distance={params.distance!r}, balance={params.balance}"

    def _restored(self, points: Tensor) -> Tensor:
        return points * self.scale.clone() + self.offset  # DDP may write to a buffer before the backward pass

    def _quantize(self, points: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the N x M codes, what they decode to, and the points that each book was given."""
        labels: list[Tensor] = []
        inputs: list[Tensor] = []
        for number, book in enumerate(self.codebooks):
            if self.params.parts:
                inputs.append(points.chunk(self.params.parts, 1)[number].contiguous())
            else:
                inputs.append(inputs[-1] - self.codebooks[number - 1][labels[-1]] if number else points)
            labels.append(_nearest(inputs[-1], book))
        codes = torch.stack(labels, 1)
        if self.spherical:  # a zero row ties with every entry
            codes = codes * points.any(1, keepdim=True)
        return codes, decoded(self.codebooks, codes, residual=not self.params.parts), inputs

    @torch.compiler.disable
    @without_autocast()
    def _train(self, points: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Quantize, and then learn. Processes decide only by numbers that they have summed, and so all alike."""
        if ModuleTracker().is_bw:  # the codebooks have moved since the forward pass, so the gradients would be wrong
            raise UserError("In train() mode, call the VectorQuantizer outside of activation checkpointing.")
        world = World.current()
        taught = slice(None) if mask is None else mask.bool().flatten()
        if self.params.distance == "cosine":  # a zero row has no direction, and padding is zero too
            taught = points.any(1)
        sizes, mine = self.counts.new_zeros(world.size), points[taught]
        sizes[world.rank] = len(mine)
        sizes, squares = world.all_reduce(sizes, mine.square().sum())
        rows = int(sizes.sum()) if squares < OVERFLOW else 0  # a batch with NaN teaches nothing
        if rows and self.seeded < self.params.k:
            pooled = mine.new_zeros(rows, self.width)  # each process fills its own rows, so the sum has them all
            pooled[int(sizes[: world.rank].sum()) :][: len(mine)] = mine
            self._seed(world.all_reduce(pooled)[0])
        codes, entries, inputs = self._quantize(points)
        if rows and self.seeded == self.params.k:
            self._step([each[taught] for each in inputs], rows, world)
        return codes, entries

    def _seed(self, points: Tensor) -> None:
        """Take the next entries from a batch. Until later batches replace them, the rest are copies of these."""
        done, k, books = int(self.seeded), self.params.k, len(self.codebooks)
        # A point that becomes an entry leaves no residual for the later levels.
        count = min(k - done, math.ceil(len(points) / (1 + (self.params.levels or 1))))
        rng = np.random.default_rng([self.params.seed, Purpose.SEEDING, done])
        points = points[rng.permutation(len(points))[: max(LEAST_SEEDING_ROWS, (1 + books) * count)]]
        for number, book in enumerate(self.codebooks):
            mine = points.chunk(books, 1)[number] if self.params.parts else points
            seeds = greedy_kmeans_plus_plus(mine, self.counts.new_ones(len(mine)), count, rng)
            book[done:] = seeds[torch.arange(k - done) % count]
            if self.params.levels:
                points = points - book[_nearest(points, book)]
        self.seeded.add_(count)

    def _step(self, inputs: list[Tensor], rows: int, world: World) -> None:
        """Take one step for each book. Its `TrainingState` is made from the buffers, which stay the only state."""
        k, steps, clocks = self.params.k, int(self.steps), self.since_relocation.tolist()
        for number, points in enumerate(inputs):
            running = RecentStats(self.counts[number], self.axes[number], self.averages[number])
            kind = SteadyResiduals if number and self.params.levels else Steady
            schedule = kind(k, rows, searched=False, since_relocation=clocks[number])
            method = MiniBatch(running, schedule, drift=None)
            state = TrainingState(self.codebooks[number], method, self.spherical, self.params.seed, steps=steps)
            if self.params.balance:
                method = state.method = Balanced(running, schedule, drift=None, size_prices=self.prices[number])
                state.balance = Balance()
            state.max_relocations = 1 + int(MOST_RELOCATED * k) if k > 1 else 0
            batch = PointBatch(points, None, kernel_for("auto", points, k), world)
            found = method.measure(state, batch)
            if not steps:  # the search for outliers goes by these
                running.averages.copy_(found.extras / rows)
            running.averages[:, UTILITY] *= running.averages[:, WEIGHT] * schedule.memory >= UNUSED_ROWS
            state.inertia = float(running.averages[:, ERROR].sum()) * schedule.pass_rows
            method.update(state, batch, found, Budget())
            # Most of a step works in place, but outliers get their entries in a copy.
            self.codebooks[number], self.since_relocation[number] = state.centers, schedule.since_relocation
            if isinstance(method, Balanced):
                self.prices[number] = method.size_prices
        self.steps.add_(1)


def _masked(rows: Tensor, mask: Tensor | None, padding: int) -> Tensor:
    return rows if mask is None else rows.where(mask.bool().reshape(-1, 1), padding)


def _nearest(points: Tensor, book: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # a graph cannot hold a kernel
        return nearest(points, book)
    return kernel_for("auto", points, len(book))(book).assign(points, tally=False).labels.long()

"""A fit of codebooks: each batch goes to an ordinary `Fitter` per book."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.fitter import Draw, Fitter
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.stats import DatasetStats, Moments
from kmeans_lit.core.step import Measurement
from kmeans_lit.core.totals import residuals
from kmeans_lit.errors import TooFewDistinct, UserError
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.codebooks import Codebooks


class CodebookFitter(Fitter):
    """All books learn from every batch, so that one pass is enough. A level stops only after those before it."""

    model: Codebooks | None

    def begin(self, world: World, device: torch.device, resume: bool) -> None:
        super().begin(world, device, resume)
        self._book_params = replace(
            self.params, levels=None, parts=None, init="k-means++", distance="euclidean", tol=self.params.book_tol
        )

    @without_autocast()
    def start(self, stats: DatasetStats, draw: Draw) -> None:
        if self.started:
            return
        if stats.nonzeros is not None:
            self.params.require_dense()
        count, residual, width = self.params.books, self.params.levels is not None, len(stats.mean)
        if not residual and width % count:
            fitting = ", ".join(str(parts) for parts in range(1, width + 1) if width % parts == 0)
            raise UserError(f"model.parts={count} does not cut {width} columns into equal slices. These do: {fitting}.")
        self.params.require_room(width * count if residual else width)
        rows, weights = draw(self.sample_size(width))
        scaler, book_stats = None, replace(stats, columns=None, missing="error")
        if self.params.distance == "cosine":
            scaler = Scaler.around(rows, stats.mean, stats.deviation, stats.standardize, cosine=True)
            rows = scaler.transform(rows, rows.device, torch.float64)
            book_stats = _stats_of(rows, weights, book_stats)
        books = (self._start_levels if residual else self._start_parts)(book_stats, rows, weights)
        self.model, self.started = Codebooks(books, residual, stats.columns, stats.missing, scaler), True

    def finish(self, batches: Iterable | None = None) -> None:
        super().finish()  # an entry that no row has chosen does no harm

    def learn(self, batch: Batch, last: bool, budget: Budget) -> None:
        assert self.model is not None
        model, rows = self.model.to(self.device), self.model.points(batch.rows)
        # A later part must not refuse a batch that an earlier one has learnt from.
        if not model.residual and self.world.all_reduce(rows.isfinite().logical_not_().sum())[0]:
            raise UserError(f"Batch {model.state.steps} holds NaN or an infinity.")
        inertias, rows_are_changing = [], False
        for number, book in enumerate(model.books):
            fitter, found = self._fitter_of(book, self._book_params), None
            if model.residual and number and isinstance(method := book.state.method, MiniBatch):
                method.drift = None  # residuals change as earlier levels learn, so only the first can tell drift
                if model.books[0].state.method.rows_drift:
                    method.stop_forgetting(book.state)
            centers, has_next = book.state.centers, model.residual and book is not model.books[-1]
            before = centers.clone() if has_next else centers  # a mini-batch step moves them in place
            if not fitter.stopped:
                found = _learn(fitter, Batch(model.share(rows, number), batch.weights), last, budget)
                if rows_are_changing:
                    book.state.stopped = None
                rows_are_changing = model.residual
            inertias.append(fitter.pass_inertia if found else book.in_input_units(book.state.inertia))
            if has_next:
                # The end of a pass, an outlier or drifting rows may have moved the centers far from those measured.
                if found and not last and book.state.centers is centers and not book.state.method.rows_drift:
                    rows = residuals(book.points(rows), before, found.labels)
                else:
                    rows = _residuals(book, rows)
        model.follow_books()
        if last and None not in inertias:
            self.pass_inertia = float(model.error(torch.tensor(inertias, dtype=torch.float64)))

    def _start_parts(self, stats: DatasetStats, rows: Tensor, weights: Tensor) -> list[Model]:
        count = self.params.books
        slices = zip(stats.mean.chunk(count), stats.deviation.chunk(count), rows.chunk(count, 1), strict=True)
        return [
            self._start_book(number, replace(stats, mean=mean, deviation=deviation), part, weights)
            for number, (mean, deviation, part) in enumerate(slices)
        ]

    def _start_levels(self, stats: DatasetStats, rows: Tensor, weights: Tensor) -> list[Model]:
        books, factor = [self._start_book(0, stats, rows, weights)], torch.ones(())
        for number in range(1, self.params.books):
            book, factor = books[-1], factor * books[-1].scaler.factor
            rows = _residuals(book, rows)
            books.append(self._start_book(number, _stats_of(rows, weights, stats), rows, weights, factor))
        return books

    def _start_book(
        self, number: int, stats: DatasetStats, rows: Tensor, weights: Tensor, factor: Tensor | int = 1
    ) -> Model:
        """`factor` takes given centers from the input's units to those of this book's rows."""
        given = self.given_centers()
        init = self.params.init if given is None else given[number] * factor
        fitter = self._fitter_of(None, replace(self._book_params, init=init, seed=self.params.seed + number))
        fitter.start(stats, lambda size: (rows, weights))
        assert fitter.model is not None
        return fitter.model

    def _fitter_of(self, book: Model | None, params: Hyperparameters) -> Fitter:
        fitter = Fitter(params, book, self.requests)
        fitter.rows = self.rows
        fitter.begin(self.world, self.device, resume=True)
        return fitter


def _stats_of(rows: Tensor, weights: Tensor, stats: DatasetStats) -> DatasetStats:
    """Describe directions or residuals by a sample of them. They have been scaled already."""
    mean, deviation = Moments.of(rows, weights).mean_and_deviation(float(weights.sum()))
    return replace(stats, mean=mean, deviation=deviation, standardize=False)


def _learn(fitter: Fitter, batch: Batch, last: bool, budget: Budget) -> Measurement | None:
    assert fitter.model is not None
    try:
        return fitter.learn(batch, last, budget)
    except TooFewDistinct:  # constant columns, or levels that have left nothing over
        state = fitter.model.state
        state.begin_pass()
        state.passes, state.inertia, state.stopped = state.passes + 1, 0.0, "assignments unchanged"
        return None


def _residuals(book: Model, rows: Tensor) -> Tensor:
    points = book.points(rows)
    return residuals(points, book.state.centers, book.nearest(points)[0])

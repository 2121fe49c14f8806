"""A fit of codebooks: each batch goes to an ordinary `Fitter` per book."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.fitter import Draw, Fitter
from kmeans_lit.core.init.local_search import LocalSearch
from kmeans_lit.core.model import Model
from kmeans_lit.core.moments import Moments
from kmeans_lit.core.state import Phase
from kmeans_lit.core.survey import DatasetStats
from kmeans_lit.core.totals import residuals
from kmeans_lit.errors import TooFewDistinct, UserError
from kmeans_lit.parallel.distributed import Requests
from kmeans_lit.variants.codebooks.model import Codebooks

SETTLING_PASSES = 6  # over the sample


class CodebookFitter(Fitter):
    """All books learn from every batch, so that one pass is enough. A level stops only after those before it."""

    model: Codebooks | None

    def release(self) -> None:
        super().release()
        self._fitters: list[Fitter] = []

    @without_autocast()
    def start(self, survey: DatasetStats, draw: Draw) -> None:
        if self.started:
            return
        count, residual, width = self.params.books, self.params.levels is not None, len(survey.mean)
        if not residual and width % count:
            fitting = ", ".join(str(parts) for parts in range(1, width + 1) if width % parts == 0)
            raise UserError(f"model.parts={count} does not cut {width} columns into equal slices. These do: {fitting}.")
        self.params.require_room(width * count if residual else width)
        starts = self._start_levels if residual else self._start_parts
        books = starts(replace(survey, columns=None, missing="error"), *draw(self._sample_size(width)))
        self.model, self.started = Codebooks(books, residual, survey.columns, survey.missing), True

    def finish(self, batches: Iterable | None = None) -> None:
        """An entry that no row has chosen does no harm."""
        if self.held.parts:
            self._start_from_held(False, torch.inf)
        for fitter in self._fitters:
            fitter.finish()
        self.release()

    def _start_parts(self, survey: DatasetStats, rows: Tensor, weights: Tensor) -> list[Model]:
        wholes = survey.mean, survey.deviation, rows
        slices = zip(*(whole.chunk(self.params.books, -1) for whole in wholes), strict=True)
        return [
            self._start_book(number, replace(survey, mean=mean, deviation=deviation), part, weights)
            for number, (mean, deviation, part) in enumerate(slices)
        ]

    def _start_levels(self, survey: DatasetStats, rows: Tensor, weights: Tensor) -> list[Model]:
        books, factor = [self._start_book(0, survey, rows, weights)], torch.ones(())
        for number in range(1, self.params.books):
            book, factor = books[-1], factor * books[-1].scaler.factor
            rows = _left_over(book, rows).cpu()
            mean, deviation = Moments.of(rows, weights).mean_and_deviation(float(weights.sum()))
            survey = replace(survey, mean=mean, deviation=deviation, standardize=False)
            books.append(self._start_book(number, survey, rows, weights, factor))
        return books

    def _start_book(
        self, number: int, survey: DatasetStats, rows: Tensor, weights: Tensor, factor: Tensor | int = 1
    ) -> Model:
        """`factor` takes given centers from the input's units to those of this book's rows."""
        given = self._given_centers()
        init = self.params.init if given is None else given[number] * factor
        fitter = self._fitter_of(None, init=init, seed=self.params.seed + number)
        fitter.start(survey, lambda size: (rows, weights))
        assert fitter.model is not None
        book, state = fitter.model, fitter.model.state
        if given is None and self.params.levels and state.phase == Phase.EXPLORE and not state.searched:
            # Seeds soon move far, which would outdate what the next level has learnt.
            points, _, kernel = fitter.as_points(sample := Batch(rows, weights).to(self.device))
            search = LocalSearch(points, sample.weights_or_ones(), kernel, False, state.rng(7), SETTLING_PASSES, 0)
            state.centers, state.recent, state.seen = search.descend(state.centers, 0).centers, None, 0.0
        return book

    def _fitter_of(self, book: Model | None, **options: Any) -> Fitter:
        """Only a start needs `options`."""
        options = {"levels": None, "parts": None, "init": "k-means++"} | options
        fitter = Fitter(replace(self.params, **options), book)
        fitter.begin(self.world, self.device, resume=True)
        return fitter

    def _learn(self, batch: Batch, last: bool, passes_left: float) -> None:
        assert self.model is not None
        model, rows, moving = self.model.to(self.device), self.model.points(batch.rows), False
        self._fitters = self._fitters or list(map(self._fitter_of, model.books))
        for number, (book, fitter) in enumerate(zip(model.books, self._fitters, strict=True)):
            feeds = model.residual and book is not model.books[-1]
            if learns := not fitter.stopped:
                fitter.requests = Requests() if moving else self.requests  # they ride with one book only
                fitter.endless, fitter.passes_end = self.endless, self.passes_end
                fitter.pass_is_whole = self.pass_is_whole
                if feeds and last and passes_left < 1 and book.state.phase != Phase.STREAM:
                    book.state.most_moves = 0  # no pass is left in which later levels could adapt
                _step(fitter, Batch(model.share(rows, number), batch.weights), last, passes_left)
                book.state.stopped = None if moving and model.residual else book.state.stopped
                moving = True
            if feeds:
                rows = fitter.stepper.residuals(book.points(rows)) if learns else _left_over(book, rows)
        if last:
            known = list(map(_inertia, self._fitters))
            inertia = model.error(torch.tensor(known, dtype=torch.float64))
            self.pass_inertia, self.pass_is_whole = None if inertia.isnan() else float(inertia), True


def _inertia(fitter: Fitter) -> float:
    assert fitter.model is not None
    if fitter.stopped:  # perhaps before this fit was resumed
        return fitter.model.state.last_inertia * fitter.model.scaler.unit**2
    return torch.nan if fitter.pass_inertia is None else fitter.pass_inertia


def _left_over(book: Model, rows: Tensor) -> Tensor:
    return residuals(points := book.points(rows), book.state.centers, book.nearest(points)[0])


def _step(fitter: Fitter, batch: Batch, last: bool, passes_left: float) -> None:
    assert fitter.model is not None
    try:
        fitter.step(batch, last, passes_left)
    except TooFewDistinct:  # constant columns, or levels that have left nothing over
        state, fitter.pass_inertia = fitter.model.state, 0.0
        state.centers, state.trial, state.last_inertia = state.measured, None, 0.0
        state.passes, state.stopped = state.passes + 1, "assignments unchanged"

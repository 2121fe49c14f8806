"""One fit, from its start to its last step. The module, the commands and the estimator all drive this."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.empty_clusters import fill_empty_clusters
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.start import Sample, default_sample_size, initial_state
from kmeans_lit.core.state import Phase
from kmeans_lit.core.survey import Survey
from kmeans_lit.distributed import Requests, World
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import TINY_WORK, choose_kernel
from kmeans_lit.kernels.base import totals_device

PLACING_ROWS = 64  # with given centers, the sample only shows where the data lies
GPU_STEPS_PER_LOOK = 8  # looking at a result makes the host wait for the GPU


class Fitter:
    """Call `begin`, then `start` if the input can be sampled, `step` for each batch, and `finish`.

    Every process makes the same calls, each with its own share of the rows, and all hold the same model.
    """

    def __init__(self, params: Hyperparameters, model: Model | None = None) -> None:
        self.params, self.model, self.requests = params, model, Requests()
        self.begin(World(), torch.device("cpu"), resume=True)

    def begin(self, world: World, device: torch.device, resume: bool) -> None:
        """Unless it is resumed, a model that is already there only gives its centers to start from."""
        self.world, self.device, self.started = world, device, resume and self.model is not None
        self.pass_inertia: float | None = None  # that the last whole pass met, in the input's units
        self.pass_is_whole = True
        self._held, self._whole_input = HeldBatches(), list[Batch]()

    @property
    def stopped(self) -> bool:
        return self.started and self.model is not None and self.model.state.stopped is not None

    @without_autocast()
    def start(self, survey: Survey, draw: Callable[[int], tuple[Tensor, Tensor]]) -> None:
        """Choose the first centers. `draw(size)` gives all processes the same rows and weights, in random order."""
        params, k, width = self.params, self.params.k, len(survey.mean)
        init = params.init if self.model is None else self.model.centers
        params.require_room(width)
        rows, weights = draw(size := self._sample_size(width))
        scaler = Scaler.around(rows, survey.mean, survey.deviation, survey.standardize, params.distance == "cosine")
        points = scaler.transform(rows[: max(size, k)], self.device).float()
        weights = weights[: len(points)].to(totals_device(self.device))
        weights = weights * _has_direction(points) if scaler.cosine else weights
        counted = weights > 0
        sample = Sample(points[counted.to(self.device)], weights[counted], survey.count - int((~counted).sum()))
        if isinstance(init, Tensor):
            if init.shape[1] != width:
                raise UserError(f"model.init has {init.shape[1]} columns, but the data has {width}.")
            init = scaler.transform(init, self.device)
        elif sample.drawn_from < k or not len(sample.points):
            raise UserError(f"k={k} is more than the {len(sample.points)} rows that have a weight or direction.")
        state, work = None, len(sample.points) * k
        if self.world.is_leader:
            kernel, lloyd = choose_kernel(params.kernel, self.device, work), params.algorithm == "lloyd"
            with _threads_for(work):
                state = initial_state(sample, k, init, lloyd, scaler.cosine, kernel, params.seed)
            state.to(torch.device("cpu"))
        state = self.world.broadcast(state)
        assert state is not None
        if not survey.seekable and state.phase == Phase.EXPLORE:
            state.phase = Phase.FINISH  # batches come in the file's order, to which exact passes are blind
        self.model = Model(scaler, state.to(self.device), params.kernel, survey.columns, survey.missing)
        self.started = True

    @without_autocast()
    def step(self, batch: Batch, last: bool, passes_left: float = math.inf) -> None:
        """Learn from a batch, which may be the `last` of its pass. Without a start, hold it back for the sample."""
        if not self.started:
            if self._held.add(batch, self.world) >= self._sample_size(batch.rows.shape[1]) or last:
                self._start_from_held(last, passes_left)
            return
        assert self.model is not None
        state, scaler = self.model.to(self.device).state, self.model.scaler
        points, weights = self.model.points(batch.rows), batch.weights
        if scaler.cosine:
            weights = _has_direction(points) if weights is None else weights * _has_direction(points)
        kernel = choose_kernel(self.params.kernel, self.device, len(points) * self.params.k)
        votes = state.step(points, weights, kernel, self.world, self.requests.votes(totals_device(self.device)))
        if last or votes.is_cpu or state.steps % GPU_STEPS_PER_LOOK == 0:
            if not state.is_finite():
                raise UserError(f"Batch {state.steps - 1}, or one just before it, holds NaN or an infinity.")
            self.requests.grant(votes)
        if last and self.pass_is_whole:
            self.pass_inertia = state.end_pass(self.params.tol, passes_left) * scaler.unit**2
        elif last:
            self.pass_is_whole = True
            state.drop_pass()

    @without_autocast()
    def finish(self, batches: Iterable[Batch] | None = None) -> None:
        """Leave centers even if the sample never filled, and a row in every cluster if the rows can be read again."""
        if self._held.batches:
            self._start_from_held(False, math.inf)
        if self.model is not None and (batches := batches or self._whole_input):
            fill_empty_clusters(self.model, batches, self.world)
        self._whole_input = []

    def _sample_size(self, width: int) -> int:
        if self.model is not None or isinstance(self.params.init, Tensor):
            return PLACING_ROWS
        return self.params.sample_size or default_sample_size(self.params.k, width)

    def _start_from_held(self, last: bool, passes_left: float) -> None:
        held, self._held = self._held, HeldBatches()
        if self.model is None and not isinstance(self.params.init, Tensor):
            require_rows(self.params.k, held.count)
        survey, rows, weights = held.survey(self.world, self.params.seed, whole=last)
        if (before := self.model) is not None:  # a loader names no columns, and cannot ask for scaling
            survey = replace(survey, columns=before.columns, missing=before.missing)
            if before.scaler.standardized:
                survey = replace(survey, mean=before.scaler.mean, deviation=before.scaler.deviation, standardize=True)
        self.start(survey, lambda size: (rows, weights))
        self._whole_input = held.batches if last else []
        for batch in held.batches:
            self.step(batch.to(self.device), last and batch is held.batches[-1], passes_left)


def require_rows(k: int, rows: int) -> None:
    if rows < k:
        raise UserError(f"k={k} is more than the {rows} rows to fit. Choose a smaller k.")


@contextmanager
def _threads_for(work: int) -> Iterator[None]:
    """Keep tiny work on one thread: on a busy machine, each of its many calls would wait for the others."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if work > TINY_WORK else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _has_direction(points: Tensor) -> Tensor:
    """Return a weight of 0 for each zero row, which under cosine distance should pull no center, and else 1."""
    return points.any(1).to(totals_device(points.device)).double()

"""One fit, from its start to its last step. The module, the commands and the estimators all drive this."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.devices import threads_for
from kmeans_lit.core.evaluate.labelling import LabelRule
from kmeans_lit.core.evaluate.repair import fill_empty_clusters
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.init.start import Sample, choose_centers, choose_method, default_sample_size
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.precision import OVERFLOW, TOLERATED_ROUNDING, blur_bound, measured_blur, precision_lost
from kmeans_lit.core.scaler import Scaler, has_direction
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.stats import DatasetStats
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import kernel_for
from kmeans_lit.parallel.distributed import Requests, World

Draw = Callable[[int], tuple[Tensor, Tensor]]  # gives all processes the same sample: rows in random order, and weights


class Fitter:
    """Call `begin`, then `start` if the input can be sampled, `step` for each batch, and `finish`.

    It turns rows into points, guards their precision, and counts steps and passes. The state's `Method` does the rest.
    Every process makes the same calls, each with its own share of the rows, and all hold the same model.
    """

    rows: int | None = None  # of the input, if known. They choose the kernel, as a process's share of a batch must not.

    def __init__(self, params: Hyperparameters, model: Model | None = None, requests: Requests | None = None) -> None:
        self.params, self.model, self.requests, self.held = params, model, requests or Requests(), HeldBatches()
        self.begin(World(), torch.device("cpu"), resume=True)

    def begin(self, world: World, device: torch.device, resume: bool) -> None:
        """Unless it is resumed, a model that is already there only gives its centers to start from."""
        self.world, self.device, self.held = world, device, self.held if resume else HeldBatches()
        self.started = resume and self.model is not None and not self.held.parts
        self.pass_inertia: float | None = None  # that the last whole pass met, in the input's units

    @property
    def stopped(self) -> bool:
        return self.started and self.model is not None and self.model.state.stopped is not None

    @property
    def mid_pass(self) -> bool:
        return self.model.state.steps > 0 if self.started and self.model else bool(self.held.parts)

    @without_autocast()
    def start(self, stats: DatasetStats, draw: Draw) -> None:
        """Choose the first centers, unless the fit is resumed."""
        if self.started:
            return
        given, width = self.given_centers(), len(stats.mean)
        if given is not None and given.shape[1] != width:
            raise UserError(f"model.init has {given.shape[1]} columns, but the data has {width}.")
        self.params.require_room(width)
        size = self.sample_size(width, stats.nonzeros)
        drawn = Batch(*(part[:size] for part in draw(size))).to(self.device)
        cosine = self.params.distance == "cosine"
        scaler = Scaler.around(drawn.rows, stats.mean, stats.deviation, stats.standardize, cosine)
        # Weights are divided by a power of two, which is exact.
        weight_unit = 2.0 ** round(math.log2(drawn.weights_or_ones().cpu().median()))
        for dtype in (torch.float32, torch.float64):
            batch = self.as_points(drawn, scaler, dtype, weight_unit)
            sample = Sample.of(batch, stats.count, dtype)
            if given is None and sample.drawn_from < (k := self.params.k):
                raise UserError(f"k={k} is more than the {sample.drawn_from} rows that have a weight and a direction.")
            centers = None if given is None else scaler.transform(given, self.device, dtype).to(dtype)
            with threads_for(len(sample.points) * self.params.k):
                state, found = self.first_state(sample, batch, centers, stats)
            state.weight_unit = weight_unit
            mine = self.world.share(len(batch.points))
            blur = self._blur(drawn.rows[mine], scaler, batch.share(), found)
            if not precision_lost(blur, found.inertia, stats.count if scaler.rounds(drawn.rows) else math.inf):
                break
        self.model = Model(scaler, state, self.params.kernel, stats.columns, stats.missing)
        self.started = True

    @without_autocast()
    def step(self, batch: Batch, last: bool = False, budget: Budget = Budget()) -> None:  # noqa: B008
        """Learn from a batch, which may be the `last` of its pass. Without a start, hold it back for the sample."""
        self.requests.granted = set()
        if self.started:
            self.learn(batch, last, budget)
        elif self.held.add(batch, self.world) >= self.sample_size(batch.rows.shape[1], self.held.nonzeros) or last:
            self._start_from_held(last, budget)

    @without_autocast()
    def finish(self, batches: Iterable | None = None) -> None:
        """Leave centers even if the sample never filled, and a row in every cluster if the rows can be read again."""
        if self.held.parts:
            self._start_from_held(False, Budget())
        if self.model is not None and batches is not None:
            fill_empty_clusters(self.model, batches, self.world)

    def label_rule(self, batches: Iterable[Batch]) -> LabelRule | None:
        """Return how the fitted rows, which are in these `batches`, get their labels, unless by the nearest center."""
        return None

    def learn(self, batch: Batch, last: bool, budget: Budget) -> Measurement | None:
        """Take one step of a fit that has started. A batch that is refused leaves the model as it was."""
        assert self.model is not None
        state, points, found = self._measure(self.model.to(self.device), batch)
        self.model.state = state
        self.requests.grant(found.votes)
        state.steps, state.pass_inertia = state.steps + 1, state.pass_inertia + found.inertia
        state.method.update(state, points, found, budget)
        # A stretch of a stream can stand for all of it only while its rows do not drift.
        stream_goes_on = budget.pass_is_stretch and state.method.rows_drift
        if last and not stream_goes_on:
            if budget.pass_is_whole:
                self._end_pass(state, budget)
            else:
                state.method.drop_pass(state)
            state.begin_pass()
        return found

    def as_points(self, batch: Batch, scaler: Scaler, dtype: torch.dtype, weight_unit: float) -> PointBatch:
        points, weights = scaler.transform(batch.rows, self.device, dtype), batch.weights
        if weights is not None and weight_unit != 1:
            weights = weights / weight_unit
        if scaler.cosine:  # a zero row should pull no center
            directed = has_direction(points).double()
            weights = directed if weights is None else weights * directed
        kernel = kernel_for(self.params.kernel, points, self.params.k, self.rows)
        return PointBatch(points, weights, kernel, self.world, self.requests.votes(), scaler.cosine)

    def given_centers(self) -> Tensor | None:
        if self.model is not None:
            return self.model.centers
        return self.params.init if isinstance(self.params.init, Tensor) else None

    def sample_size(self, width: int, nonzeros: float | None = None) -> int:
        return self.params.sample_size or default_sample_size(self.params.k, width)

    def first_centers(self, sample: Sample) -> tuple[Tensor, bool]:
        """Return them, and whether they have been searched for."""
        return choose_centers(sample, self.params)

    def first_state(
        self, sample: Sample, batch: PointBatch, given: Tensor | None, stats: DatasetStats
    ) -> tuple[TrainingState, Measurement]:
        """Return the state that has learnt from the sample, and what was measured on that."""
        centers, searched = self.first_centers(sample) if given is None else (given, False)
        state = choose_method(centers, searched, given is not None, batch, stats, self.params)
        found = state.method.measure(state, batch.share())
        state.inertia = found.inertia * max(1, stats.count / found.rows)
        state.method.warm_up(state, batch.share(), found)
        return state, found

    def _measure(self, model: Model, batch: Batch) -> tuple[TrainingState, PointBatch, Measurement]:
        """Measure a batch in the state's precision or, if that is too little, against a copy of it in float64."""
        filled, state = Batch(model.filled(batch.rows), batch.weights), model.state
        own_rows = filled.rows[self.world.share(len(filled.rows))] if batch.whole else filled.rows

        def measured(state: TrainingState) -> tuple[PointBatch, Measurement]:
            points = self.as_points(filled, model.scaler, state.centers.dtype, state.weight_unit)
            points = replace(points.share(), whole=points) if batch.whole else points
            return points, state.method.measure(state, points)

        points, found = measured(state)
        if state.centers.dtype == torch.float32:
            blur = state.pass_blur + self._blur(own_rows, model.scaler, points, found)
            if precision_lost(blur, state.inertia):
                points, found = measured(state := copy(state).use_float64())
        else:
            blur = state.pass_blur
        if not math.isfinite(found.inertia):
            raise UserError(f"Batch {state.steps} holds NaN or an infinity, or a value too large to square.")
        state.pass_blur = blur
        return state, points, found

    def _blur(self, rows: Tensor, scaler: Scaler, points: PointBatch, found: Measurement) -> float:
        """Return the most of a batch's error that may come from rounding to float32."""
        if found.centers.dtype == torch.float64:
            return 0.0
        if not found.inertia + found.weight < OVERFLOW:
            return math.inf
        if (bound := blur_bound(found)) <= TOLERATED_ROUNDING * found.inertia / 100:
            return bound
        return self.measured_blur(rows, scaler, points, found)

    def measured_blur(self, rows: Tensor, scaler: Scaler, points: PointBatch, found: Measurement) -> float:
        return measured_blur(scaler.transform(rows, self.device, torch.float64), points, found)

    def _end_pass(self, state: TrainingState, budget: Budget) -> None:
        assert self.model is not None
        self.conclude_pass(state, budget)
        if precision_lost(state.pass_blur, state.inertia):  # then what this pass concluded does not count
            state.use_float64().stopped = None
        state.passes += 1
        self.pass_inertia = self.model.in_input_units(state.pass_inertia)

    def conclude_pass(self, state: TrainingState, budget: Budget) -> None:
        state.method.end_pass(state, budget)

    def _start_from_held(self, last: bool, budget: Budget) -> None:
        """Start from the rows that were held back, and then take the steps that they missed, in random order."""
        held = self.held
        require_rows(1 if self.given_centers() is not None and held.count else self.params.k, held.count)
        stats, drawn = held.survey(self.params.seed, whole=last)
        ends = budget.pass_ends and not budget.pass_is_stretch and budget.steps_left >= budget.pass_steps
        stats = replace(stats, whole_pass=ends)
        if (before := self.model) is not None:  # a loader names no columns, and cannot ask for scaling
            stats = replace(stats, columns=before.columns, missing=before.missing)
            if before.scaler.standardized:
                stats = replace(stats, mean=before.scaler.mean, deviation=before.scaler.deviation, standardize=True)
        self.start(stats, lambda size: (drawn.rows, drawn.weights_or_ones()))
        self.held = HeldBatches()
        steps = torch.arange(held.count).tensor_split(math.ceil(len(held.parts) / self.world.size))
        for left, rows in zip(reversed(range(len(steps))), steps, strict=True):
            batch = drawn.select(rows[self.world.share(len(rows))]).to(self.device)
            self.learn(batch, last and not left, replace(budget, steps_left=budget.steps_left + left))


def require_rows(k: int, rows: int) -> None:
    if rows < k:
        raise UserError(f"k={k} is more than the {rows} rows to fit. Choose a smaller k.")

"""One fit, from its start to its last step. The module, the commands and the estimator all drive this."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.evaluate.labelling import LabelRule
from kmeans_lit.core.evaluate.repair import fill_empty_clusters
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.init.start import SAMPLE_BYTES, Sample, default_sample_size, initial_state
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.passes import end_pass
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.sizes import least_step_rows, row_cells
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.step import Stepper, follow
from kmeans_lit.core.survey import DatasetStats
from kmeans_lit.core.threads import threads_for
from kmeans_lit.core.totals import needs_float64
from kmeans_lit.core.transfers import AsyncHostCopy
from kmeans_lit.core.window import widen_for_last_pass
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import kernel_for
from kmeans_lit.kernels.base import ERROR, Assigner, totals_device
from kmeans_lit.kernels.sparse import is_sparse
from kmeans_lit.parallel.distributed import Requests, World
from kmeans_lit.variants.sparse.narrowing import Narrowing

STEPS_AHEAD = 2  # that are queued on a GPU behind the one whose outcome the host reads, so that it never runs dry
Draw = Callable[[int], tuple[Tensor, Tensor]]  # gives all processes the same sample: rows in random order, and weights
Job = tuple[Tensor, Tensor | None, type[Assigner]]  # a batch's points and weights, and the kernel for them


class Fitter:
    """Call `begin`, then `start` if the input can be sampled, `step` for each batch, and `finish`.

    Every process makes the same calls, each with its own share of the rows, and all hold the same model.
    """

    _narrowing = Narrowing()  # of the last step

    def __init__(self, params: Hyperparameters, model: Model | None = None) -> None:
        self.params, self.model, self.requests, self.held = params, model, Requests(), HeldBatches()
        self.begin(World(), torch.device("cpu"), resume=True)

    def begin(self, world: World, device: torch.device, resume: bool) -> None:
        """Unless it is resumed, a model that is already there only gives its centers to start from."""
        self.world, self.device, self.held = world, device, self.held if resume else HeldBatches()
        self.started = resume and self.model is not None and not self.held.parts
        self.pass_inertia: float | None = None  # that the last whole pass met, in the input's units
        self.pass_is_whole = True
        self.endless = False  # whether a pass is only a stretch of a stream, which stands for it unless rows drift
        self.passes_end = False  # whether a pass over a user's loader can be counted on to end
        self.release()

    def release(self) -> None:
        """Let go of the buffers that steps keep on the device."""
        self.stepper, self._outcomes = Stepper(self.world), deque[AsyncHostCopy]()

    def __getstate__(self) -> dict:
        return vars(self) | {"stepper": Stepper(self.world), "_outcomes": deque()}

    @property
    def stopped(self) -> bool:
        return self.started and self.model is not None and self.model.state.stopped is not None

    @property
    def mid_pass(self) -> bool:
        return self.model.state.steps > 0 if self.started and self.model else bool(self.held.parts)

    @without_autocast()
    def start(self, survey: DatasetStats, draw: Draw) -> None:
        """Choose the first centers, unless the fit is resumed."""
        if self.started:
            return
        params, k, width = self.params, self.params.k, len(survey.mean)
        given = self._given_centers()
        if given is not None and given.shape[1] != width:
            raise UserError(f"model.init has {given.shape[1]} columns, but the data has {width}.")
        params.require_room(width)
        size = self._rows_to_sample(width, survey.nonzeros)
        rows, weights = (part[:size] for part in draw(size))
        scaler = Scaler.around(rows, survey.mean, survey.deviation, survey.standardize, params.distance == "cosine")
        for device, dtype in ((self.device, torch.float32), (totals_device(self.device), torch.float64)):
            sample = _as_sample(scaler.transform(rows, device, dtype).to(dtype), weights, survey.count, scaler.cosine)
            if given is None and sample.drawn_from < k:
                raise UserError(f"k={k} is more than the {sample.drawn_from} rows that have a weight and a direction.")
            kernel = kernel_for(params.kernel, sample.points, k)
            with threads_for(len(sample.points) * k):
                centers = None if given is None else scaler.transform(given, device, dtype)
                narrowing = self._narrowing = Narrowing.of_start(sample.points, centers, k)
                sample = sample._replace(points=narrowing.points(sample.points))
                centers = None if centers is None else narrowing.points(centers)
                state = _starter_for(sample)(sample, params, centers, kernel, self.world)
                totals = Stepper(self.world).try_on(state, sample.points, sample.weights, kernel)
            if not needs_float64(totals, state.centers, scaler.rounds(rows), max(1, survey.count)):
                break
        state.shuffled, state.pass_weight = survey.shuffled and state.phase != Phase.FINISH, survey.weight
        if state.phase == Phase.EXPLORE and survey.weight < math.inf:  # a stream's sample is also its first batch
            follow(state, totals)
        narrowing.widen(state)
        self.model = Model(scaler, state, params.kernel, survey.columns, survey.missing)
        self.started = True

    @without_autocast()
    def step(self, batch: Batch, last: bool, passes_left: float = math.inf) -> None:
        """Learn from a batch, which may be the `last` of its pass. Without a start, hold it back for the sample."""
        if is_sparse(batch.rows):
            self.params.require_dense()
        if self.started:
            self._learn(batch, last, passes_left)
        elif self.held.add(batch, self.world) >= self._rows_to_sample(batch.rows.shape[1], self.held.nonzeros) or last:
            self._start_from_held(last, passes_left)

    @without_autocast()
    def finish(self, batches: Iterable | None = None) -> None:
        """Leave centers even if the sample never filled, and a row in every cluster if the rows can be read again."""
        if self.held.parts:
            self._start_from_held(False, math.inf)
        if self.model is not None and self._outcomes and self._latest_outcome()[1]:
            self.model.state.use_float64()
        self.release()
        if self.model is not None and batches is not None:
            fill_empty_clusters(self.model, batches, self.world)

    def label_rule(self, batches: Iterable[Batch]) -> LabelRule | None:
        """Return how the fitted rows, which are in these `batches`, get their labels, unless by the nearest center."""
        return None

    def _learn(self, batch: Batch, last: bool, passes_left: float) -> None:
        assert self.model is not None
        state, (points, weights, kernel) = self.model.to(self.device).state, self.as_points(batch)
        narrowing = self._narrowing = self._narrowing.next(points, state, self.world)
        with narrowing.applied_to(state):
            self._take_step(state, batch, (narrowing.points(points), weights, kernel), last, passes_left)

    def _take_step(self, state: TrainingState, batch: Batch, job: Job, last: bool, passes_left: float) -> None:
        assert self.model is not None
        rounded = self.model.scaler.rounds(batch.rows)
        if passes_left < 1 and not state.steps:
            widen_for_last_pass(state)
        if state.starts_refining and not state.steps and (self.passes_end or state.pass_weight < math.inf):
            # Following the first few rows would shake good centers out of their optimum. So would a dropped pass.
            state.trial = state.measured
        past, votes = state.recent, self.requests.votes(totals_device(self.device))
        votes = self.stepper.step(state, *job, votes)
        assert state.totals is not None
        measured = state.recent if state.phase == Phase.STREAM else state.totals if last else None
        blurred = votes.new_zeros((), dtype=torch.bool)
        if measured is not None:
            blurred = needs_float64(measured, state.measured, rounded, math.inf)
        self._outcomes.append(AsyncHostCopy(votes, blurred, ~state.totals[..., ERROR].sum().isfinite()))
        drifting = state.phase == Phase.STREAM and state.most_moves
        # An earlier step tells whether this one is worth waiting for. It tells all processes the same.
        if not (last or drifting or votes.is_cpu) and (
            len(self._outcomes) <= STEPS_AHEAD or not any(map(torch.any, self._outcomes.popleft().wait()))
        ):
            return
        votes, blurred = self._latest_outcome()
        self.requests.grant(votes)
        if blurred and drifting:  # these rows will not come again
            state.use_float64()
            points, weights, kernel = self.as_points(batch)
            self.stepper.relocate(state, past, self._narrowing.points(points), weights, kernel)
        if last:
            totals, before = state.totals, state.measured
            self._end_pass(passes_left)
            if state.stopped:
                blurred |= needs_float64(totals, before, rounded, math.inf, state.centers).cpu()
        if blurred:  # what this pass concluded does not count
            state.use_float64()
            state.last_inertia, state.stopped = math.inf, None

    def _latest_outcome(self) -> tuple[Tensor, Tensor]:
        """Wait for the last step. Return its votes, and whether float32 blurs it."""
        assert self.model is not None
        votes, blurred, broken = self._outcomes.pop().wait()
        self._outcomes.clear()
        if broken:
            raise UserError(f"Batch {self.model.state.steps - 1}, or one just before it, holds NaN or an infinity.")
        return votes, blurred

    def _end_pass(self, passes_left: float) -> None:
        assert self.model is not None
        state = self.model.state
        if self.pass_is_whole and not (self.endless and state.phase == Phase.STREAM and state.most_moves):
            self.pass_inertia = self._conclude_pass(state, passes_left) * self.model.scaler.unit**2
        state.drop_pass()
        self.pass_is_whole, state.pass_weight = True, math.inf if self.endless else state.pass_weight

    def _conclude_pass(self, state: TrainingState, passes_left: float) -> float:
        return end_pass(state, self.params.tol, passes_left)

    def as_points(self, batch: Batch) -> Job:
        assert self.model is not None
        points, weights = self.model.points(batch.rows), batch.weights
        if self.model.scaler.cosine:  # a zero row has no direction, and should pull no center
            directed = points.any(1).to(totals_device(points.device)).double()
            weights = directed if weights is None else weights * directed
        return points, weights, kernel_for(self.params.kernel, points, self.params.k)

    def _given_centers(self) -> Tensor | None:
        return self.model.centers if self.model else self.params.init if isinstance(self.params.init, Tensor) else None

    def _sample_size(self, width: int) -> int:
        return self.params.sample_size or default_sample_size(self.params.k, width)

    def _rows_to_sample(self, width: int, nonzeros: float | None) -> int:
        """A search on sparse rows has little K x D work, so it may as well have the rows of a step."""
        size = self._sample_size(cells := row_cells(width, nonzeros))
        step = min(least_step_rows(self.params.k, width, nonzeros), SAMPLE_BYTES // (4 * cells))
        return self.params.sample_size or max(size, step)

    def _start_from_held(self, last: bool, passes_left: float) -> None:
        held, self.held = self.held, HeldBatches()
        given = self._given_centers() is not None
        require_rows(1 if given and held.count else self.params.k, held.count)
        survey, drawn = held.survey(self.params.seed, whole=last)
        if (before := self.model) is not None:  # a loader names no columns, and cannot ask for scaling
            survey = replace(survey, columns=before.columns, missing=before.missing)
            if before.scaler.standardized:
                survey = replace(survey, mean=before.scaler.mean, deviation=before.scaler.deviation, standardize=True)
        self.start(survey, lambda size: (drawn.rows, drawn.weights_or_ones()))
        self.step(
            drawn.select(torch.arange(held.count)[self.world.share(held.count)]).to(self.device), last, passes_left
        )


def _starter_for(sample: Sample) -> Callable[..., TrainingState]:
    if not is_sparse(sample.points):
        return initial_state
    from kmeans_lit.variants.sparse.start import sparse_state  # imports Numba, which a tiny fit does without

    return sparse_state


def _as_sample(points: Tensor, weights: Tensor, drawn_from: int, cosine: bool) -> Sample:
    weights = weights.to(totals_device(points.device))
    if not cosine or (directed := points.any(1)).all():
        return Sample(points, weights, drawn_from)
    drawn_from -= int((~directed).sum())
    if not directed.any():  # any direction will do: centers that get no rows are moved to those that the passes find
        return Sample(torch.eye(1, points.shape[1]).to(points), weights[:1], drawn_from)
    return Sample(points[directed], weights[directed.to(weights.device)], drawn_from)


def require_rows(k: int, rows: int) -> None:
    if rows < k:
        raise UserError(f"k={k} is more than the {rows} rows to fit. Choose a smaller k.")

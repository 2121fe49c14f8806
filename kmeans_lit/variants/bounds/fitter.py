"""A fit within bounds: whole passes by prices, each followed by a flow on the sample, which stands in for all rows."""

import math
from collections.abc import Iterable
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from torch import Tensor

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.evaluate.labelling import LabelRule
from kmeans_lit.core.fitter import Draw, Fitter
from kmeans_lit.core.init.local_search import LocalSearch
from kmeans_lit.core.passes import EXPLORING_TOL
from kmeans_lit.core.routing import regroup, routes_of
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.core.survey import DatasetStats
from kmeans_lit.core.totals import means, squared_shifts
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import choose_kernel
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT, Assigner, totals_device
from kmeans_lit.kernels.priced import ROWS, PricedAssigner
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.bounds.flow import Bounds, Flow, cheapest_flow
from kmeans_lit.variants.bounds.labels import BoundedLabels, Moves
from kmeans_lit.variants.bounds.start import Balancer

# Rows of the sample per cluster. With fewer, one is too large a share of it. More slow the flows down.
LEAST_SAMPLED, USUALLY_SAMPLED, MOST_SAMPLED = 64, 128, 512
# The rows that a sampled one stands for may lose more than it, by this share of their cluster's mean squared distance.
SLACK = 0.03  # 0: 4% more inertia on sorted, well separated groups; 0.05: 0.16% more on overlapping ones


class StandIns(NamedTuple):
    """The sample, standing for the rows of each cluster that the prices make, and its flow to within the bounds."""

    points: np.ndarray
    weights: np.ndarray
    labels: np.ndarray  # by the prices
    masses: np.ndarray
    flow: Flow


class Update(NamedTuple):
    inertia: float  # within the bounds
    gain: float  # from moving the centers
    centers: Tensor
    prices: np.ndarray
    seats: np.ndarray


class BoundedFitter(Fitter):
    """The leader holds the sample and solves the flows. A resumed fit draws the same sample again."""

    def begin(self, world: World, device: torch.device, resume: bool) -> None:
        super().begin(world, device, resume)
        self._sample: Batch | None = None

    def __getstate__(self) -> dict:
        return super().__getstate__() | {"_sample": None}

    @without_autocast()
    def start(self, survey: DatasetStats, draw: Draw) -> None:
        params, (k, rows) = self.params, (self.params.k, survey.count)
        bounds = self._bounds = Bounds(max(1, params.min_size or 1), min(rows, params.max_size or rows))
        if not k * bounds.least <= rows <= k * bounds.most:
            option, size = ("min_size", bounds.least) if k * bounds.least > rows else ("max_size", bounds.most)
            mend = f"at most {rows // k:,}" if option == "min_size" else f"at least {-(-rows // k):,}"
            raise UserError(
                f"k={k:,} clusters of model.{option}={size:,} hold {k * size:,} rows, and there are {rows:,} to fit. "
                f"Set it to {mend}, or change k."
            )
        self._rows = rows
        sample = self._sample = Batch(*draw(self._sample_size(len(survey.mean))))
        if self.started:
            return
        given = self._given_centers() is not None
        super().start(survey, lambda size: (sample.rows, sample.weights_or_ones()))
        assert self.model is not None
        state, found = self.model.to(self.device).state, None
        if self.world.is_leader:
            points, weights, kernel = self._sample_points()
            routed = partial(_routed, copy(state), points, weights, kernel)
            search = LocalSearch(points, weights, routed, state.cosine, state.rng(6), 0, max(params.tol, 1e-6))
            balancer, relocate = Balancer(search, bounds.scaled(len(points), rows)), state.most_moves > 0
            held = given and not relocate and len(points) < rows  # a sample would shake them out of their optimum
            best = balancer.price(state.centers) if held else balancer.balance(state.centers, relocate)
            found = best.centers.cpu(), best.flow.prices, best.flow.seats(len(points))
        self.model.state = TrainingState(state.centers, Phase.BOUNDED, state.cosine, params.seed, shuffled=False)
        self._adopt(*self.world.broadcast(found))  # type: ignore[misc]

    def step(self, batch: Batch, last: bool, passes_left: float = math.inf) -> None:
        if self._sample is None:
            raise UserError("Size bounds need to know the rows' number, and to sample them. Use a KMeansDataModule.")
        super().step(batch, last, passes_left)

    def finish(self, batches: Iterable | None = None) -> None:
        super().finish()  # the bounds leave no cluster empty

    @without_autocast()
    def label_rule(self, batches: Iterable[Batch]) -> LabelRule:
        """Count the rows by prices, and plan the moves that bring every cluster within bounds."""
        assert self.model is not None
        model, priced = self.model, self._priced()
        sizes = np.zeros(model.k, np.int64)
        for batch in batches:
            found = priced.assign(model.points(batch.to(model.device).rows), tally=False).labels.cpu()
            sizes += found[batch.fitted()].bincount(minlength=model.k).numpy()
        sizes, moves = np.sum(self.world.all_gather(sizes), 0), None
        if self.world.is_leader:
            _, _, labels, _, flow = self._stand_in_for(sizes)
            sources, staying = labels[flow.rows], flow.squares - flow.losses
            usual = np.bincount(sources, staying, model.k) / np.bincount(sources, minlength=model.k).clip(1)
            slack = SLACK * usual[sources] * (flow.masses > 1)
            moves = Moves.merged(sources, flow.clusters, flow.masses, flow.losses + slack)
        return BoundedLabels(model, priced, sizes, self.world.broadcast(moves), self.world)  # type: ignore[arg-type]

    def _conclude_pass(self, state: TrainingState, passes_left: float) -> float:
        assert state.totals is not None
        totals = state.totals[:, 0].cpu()
        (update,) = self.world.broadcast([self._update(totals)] if self.world.is_leader else [])
        inertia, gain, centers, prices, seats = update
        # The sample has had the slow end of the descent. Passes correct it for the other rows.
        if min(2 * gain, state.last_inertia - inertia) <= EXPLORING_TOL * self.params.tol * inertia:
            state.stopped, centers = "a pass gains less than tol", state.centers  # which the prices are for
        self._adopt(centers, prices, seats)
        state.last_inertia, state.passes = inertia, state.passes + 1
        return inertia

    def _update(self, totals: Tensor) -> Update:
        assert self.model is not None
        state, k = self.model.state, len(totals)
        assert state.seats is not None
        # Counted in the sample's rows, few of which are then split, the flow is several times quicker.
        ends = totals[:, ROWS].long().cumsum(0).numpy()
        sizes = np.diff(ends * min(ends[-1], len(state.seats)) // max(1, ends[-1]), prepend=0)
        points, weights, labels, masses, flow = self._stand_in_for(sizes)
        # The rows of a cluster's sample are weighted and shifted so that they have its true totals.
        true_weights, origins = totals[:, WEIGHT].numpy(), labels[flow.rows]
        weights = np.where(np.bincount(labels, masses * weights, k)[labels] > 0, weights, 1)  # zero rows under cosine
        sampled = np.bincount(labels, masses * weights, k)
        weights = weights * np.divide(true_weights, sampled, out=np.zeros(k), where=sampled > 0)[labels]
        before = coo_array((masses * weights, (labels, np.arange(len(labels)))), (k, len(labels))).tocsr()
        moved = flow.masses * weights[flow.rows]
        shares = coo_array((moved / true_weights[origins].clip(1e-300), (flow.clusters, origins)), (k, k))
        after, bounded = flow.matrix(moved, len(labels)), torch.zeros_like(totals)
        sums = after @ points + shares @ (totals[:, :-EXTRAS].numpy() - before @ points)
        bounded[:, :-EXTRAS], bounded[:, WEIGHT] = torch.from_numpy(sums), torch.from_numpy(after.sum(1))
        centers = means(bounded, old := state.centers.cpu(), state.cosine)
        inertia = float(totals[:, ERROR].sum()) + moved @ flow.losses
        gain = float(bounded[:, WEIGHT] @ squared_shifts(old, centers, bounded))
        return Update(max(0.0, float(inertia)), gain, centers, flow.prices, flow.seats(len(labels))[:-k])

    def _stand_in_for(self, sizes: np.ndarray) -> StandIns:
        assert self.model is not None
        state, k, (points, weights, _) = self.model.state, len(sizes), self._sample_points()
        assert state.prices is not None and state.seats is not None
        labels = self._priced().assign(points, tally=False).labels.cpu().numpy()
        # Each cluster's rows are dealt to its sample. Where it has none, its center stands in.
        counts, order = np.bincount(labels, minlength=k), labels.argsort(kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(len(order)) - (counts.cumsum() - counts)[labels[order]]
        masses = np.append((sizes[labels] + places) // counts[labels], sizes * (counts == 0))
        seats = state.seats.numpy() if len(state.seats) == len(labels) else labels  # unless this is another sample
        labels, seats = (np.append(part, np.arange(k)) for part in (labels, seats))
        host = torch.cat([points, state.centers]).cpu()
        bounds = self._bounds.scaled(int(sizes.sum()), self._rows)  # a limit on the batches shortens a pass
        flow = cheapest_flow(host, masses, state.centers, state.prices.cpu().numpy(), [labels, seats], bounds)
        return StandIns(host.numpy(), np.append(weights.cpu().numpy(), np.ones(k)), labels, masses, flow)

    def _adopt(self, centers: Tensor, prices: np.ndarray, seats: np.ndarray) -> None:
        assert self.model is not None
        state = self.model.state
        state.centers, state.seats = centers.to(state.centers.device), torch.from_numpy(seats).int()
        state.prices = torch.from_numpy(prices).to(totals_device(state.centers.device))

    def _priced(self) -> Assigner:
        assert self.model is not None and self.model.state.prices is not None
        centers, prices = self.model.state.centers, self.model.state.prices
        kernel = choose_kernel(self.params.kernel, centers.device, self._rows * len(centers), centers.dtype)
        return PricedAssigner(kernel, centers, prices)

    def _sample_points(self) -> tuple[Tensor, Tensor, type[Assigner]]:
        assert self.model is not None and self._sample is not None
        points, weights, kernel = self.as_points(copy(self._sample).to(self.model.device))
        return points.to(self.model.state.centers), weights, kernel  # type: ignore[return-value]

    def _sample_size(self, width: int) -> int:
        k = self.params.k
        wanted = min(super()._sample_size(width), MOST_SAMPLED * k, max(2**16, USUALLY_SAMPLED * k))
        return self.params.sample_size or max(LEAST_SAMPLED * k, wanted)


def _routed(state: TrainingState, points: Tensor, weights: Tensor, kernel: type[Assigner], centers: Tensor) -> Assigner:
    """Prepare the kernel for these centers, with routes for as long as they pay. The `state` keeps them."""
    state.centers = centers
    if state.probes:
        regroup(state, points, weights, kernel, World())
    return kernel(centers, None, routes_of(state))

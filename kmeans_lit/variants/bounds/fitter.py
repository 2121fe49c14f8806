"""A fit within bounds: whole passes by prices, each followed by a flow on the sample, which stands in for all rows."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array

from kmeans_lit.core.batch import Batch, without_autocast
from kmeans_lit.core.evaluate.labelling import LabelRule
from kmeans_lit.core.fitter import Draw, Fitter
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.routing import places_in_clusters
from kmeans_lit.core.schedule import Budget
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.stats import DatasetStats
from kmeans_lit.core.step import PointBatch
from kmeans_lit.core.totals import means, squared_shifts
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import choose_kernel
from kmeans_lit.kernels.base import ERROR, EXTRAS, WEIGHT, Assigner
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.bounds import Bounded
from kmeans_lit.variants.bounds.flow import Bounds, Flow, cheapest_flow
from kmeans_lit.variants.bounds.labels import BoundedLabels, Quotas
from kmeans_lit.variants.bounds.start import Placement, SampleSearch

TOL_FACTOR = 10  # the sample has had the slow end of the descent, and passes only correct it for the other rows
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


class BoundedFitter(Fitter):
    """The leader holds the sample and solves the flows. A resumed fit draws the same sample again."""

    def begin(self, world: World, device: torch.device, resume: bool) -> None:
        super().begin(world, device, resume)
        self._sample: Batch | None = None

    def __getstate__(self) -> dict:
        return vars(self) | {"_sample": None}

    @without_autocast()
    def start(self, stats: DatasetStats, draw: Draw) -> None:
        self._rows, self._bounds = stats.count, _checked_bounds(self.params, stats.count)
        sample = self._sample = Batch(*draw(self.sample_size(len(stats.mean))))
        if self.started:
            return
        given = self.given_centers() is not None
        super().start(stats, lambda size: (sample.rows, sample.weights_or_ones()))
        assert self.model is not None
        state = self.model.to(self.device).state
        (best,) = self.world.broadcast([self._search(state, given)] if self.world.is_leader else [])
        state.router, state.shuffled = None, False
        _adopt(state, best)

    def step(self, batch: Batch, last: bool = False, budget: Budget = Budget()) -> None:  # noqa: B008
        if self._sample is None:
            raise UserError("Size bounds need to know the rows' number, and to sample them. Use a KMeansDataModule.")
        super().step(batch, last, budget)

    def finish(self, batches: Iterable | None = None) -> None:
        super().finish()  # the bounds leave no cluster empty

    @without_autocast()
    def label_rule(self, batches: Iterable[Batch]) -> LabelRule:
        """Count the rows by prices, and set the quotas that bring every cluster within bounds."""
        assert self.model is not None
        model, priced = self.model, self._priced()
        sizes = np.zeros(model.k, np.int64)
        for batch in batches:
            found = priced.assign(model.points(batch.to(model.device).rows), tally=False).labels.cpu()
            sizes += found[batch.fitted()].bincount(minlength=model.k).numpy()
        sizes = np.sum(self.world.all_gather(sizes), 0)
        (quotas,) = self.world.broadcast([self._quotas(sizes)] if self.world.is_leader else [])
        return BoundedLabels(model, priced, sizes, quotas, self.world)

    def sample_size(self, width: int, nonzeros: float | None = None) -> int:
        k = self.params.k
        wanted = min(super().sample_size(width), MOST_SAMPLED * k, max(2**16, USUALLY_SAMPLED * k))
        return self.params.sample_size or max(LEAST_SAMPLED * k, wanted)

    def _search(self, state: TrainingState, given: bool) -> Placement:
        """Return what the unbounded first centers become on the sample."""
        sample = self._sample_points()
        search = SampleSearch(state, sample, self._bounds.scaled(len(sample.points), self._rows))
        # A sample would shake given centers out of their optimum.
        stay = given and not state.max_relocations and len(sample.points) < self._rows
        best = search.priced() if stay else search.best()
        return best._replace(centers=best.centers.cpu())

    @property
    def _method(self) -> Bounded:
        assert self.model is not None and isinstance(self.model.state.method, Bounded)
        return self.model.state.method

    def conclude_pass(self, state: TrainingState, budget: Budget) -> None:
        ((found, gain),) = self.world.broadcast([self._update()] if self.world.is_leader else [])
        inertia = found.inertia
        if min(2 * gain, self._method.last_inertia - inertia, inertia) <= TOL_FACTOR * self.params.tol * inertia:
            state.stopped = "a pass gains less than tol"
            found = found._replace(centers=state.centers)  # which the prices are for
        _adopt(state, found)
        self._method.last_inertia = state.pass_inertia = state.inertia = inertia

    def _update(self) -> tuple[Placement, float]:
        """Return the means of this pass's rows once a flow has brought them within bounds, and what they gain."""
        assert self.model is not None and self._method.totals is not None and self._method.sizes is not None
        state, totals, k = self.model.state, self._method.totals.cpu(), self.params.k
        # Counted in the sample's rows, few of which are then split, the flow is several times quicker.
        ends = self._method.sizes.cpu().long().cumsum(0).numpy()
        sizes = np.diff(ends * min(ends[-1], len(self._method.sample_labels)) // max(1, ends[-1]), prepend=0)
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
        gain = float(bounded[:, WEIGHT] @ squared_shifts(old, centers))
        return Placement(max(0.0, float(inertia)), centers, flow.prices, flow.labels(len(labels))[:-k]), gain

    def _quotas(self, sizes: np.ndarray) -> Quotas:
        k, (_, _, labels, _, flow) = len(sizes), self._stand_in_for(sizes)
        sources, staying = labels[flow.rows], flow.squares - flow.losses
        mean_squares = np.bincount(sources, staying, k) / np.bincount(sources, minlength=k).clip(1)
        slack = SLACK * mean_squares[sources] * (flow.masses > 1)
        return Quotas.merged(sources, flow.clusters, flow.masses, flow.losses + slack)

    def _stand_in_for(self, sizes: np.ndarray) -> StandIns:
        assert self.model is not None
        state, k, method, batch = self.model.state, len(sizes), self._method, self._sample_points()
        points, weights = batch.points, batch.weights
        assert weights is not None
        labels = self._priced().assign(points, tally=False).labels.cpu().numpy()
        # Each cluster's rows are dealt to its sample. Where it has none, its center stands in.
        counts = np.bincount(labels, minlength=k)
        masses = np.append((sizes[labels] + places_in_clusters(labels)) // counts[labels], sizes * (counts == 0))
        same_sample = len(method.sample_labels) == len(labels)
        last_labels = np.append(method.sample_labels.numpy() if same_sample else labels, np.arange(k))
        labels = np.append(labels, np.arange(k))
        host = torch.cat([points, state.centers]).cpu()
        bounds = self._bounds.scaled(int(sizes.sum()), self._rows)  # a limit on the batches shortens a pass
        flow = cheapest_flow(host, masses, state.centers, method.prices.cpu().numpy(), [labels, last_labels], bounds)
        return StandIns(host.numpy(), np.append(weights.cpu().numpy(), np.ones(k)), labels, masses, flow)

    def _priced(self) -> Assigner:
        assert self.model is not None
        centers = self.model.state.centers
        kernel = choose_kernel(self.params.kernel, centers.device, self._rows * len(centers), centers.dtype)
        return self._method.assigner(kernel, centers)

    def _sample_points(self) -> PointBatch:
        """Return all of the sample, for the leader to work on alone."""
        assert self.model is not None and self._sample is not None
        state, sample = self.model.state, self._sample.to(self.model.device)
        batch = self.as_points(sample, self.model.scaler, state.centers.dtype, state.weight_unit)
        return replace(batch, points=batch.points.to(state.centers), world=World())


def _checked_bounds(params: Hyperparameters, rows: int) -> Bounds:
    k, bounds = params.k, Bounds(max(1, params.min_size or 1), min(rows, params.max_size or rows))
    if k * bounds.least > rows:
        option, size, mend = "min_size", bounds.least, f"at most {rows // k:,}"
    elif k * bounds.most < rows:
        option, size, mend = "max_size", bounds.most, f"at least {math.ceil(rows / k):,}"
    else:
        return bounds
    raise UserError(
        f"k={k:,} clusters of model.{option}={size:,} hold {k * size:,} rows, and there are {rows:,} to fit. "
        f"Set it to {mend}, or change k."
    )


def _adopt(state: TrainingState, found: Placement) -> None:
    device = state.centers.device
    state.centers = found.centers.to(device)
    state.method = Bounded(torch.from_numpy(found.prices).to(device), torch.from_numpy(found.labels).int())

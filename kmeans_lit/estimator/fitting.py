"""Drive fits of rows in memory, up to centers in the rows' own type and what those make of the rows."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing import ProcessRaisedException

from kmeans_lit.core.devices import CPU
from kmeans_lit.core.evaluate.labelling import LabelRule, labelling
from kmeans_lit.core.evaluate.repair import KnownLabels, fill_empty_clusters
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.schedule import Budget
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.first_read import start_fit, surveyed
from kmeans_lit.data.loader import Batches, Loader, plan_training, room_for_rows
from kmeans_lit.errors import TooFewDistinct
from kmeans_lit.estimator.inputs import float_type, on_host
from kmeans_lit.estimator.labeller import Description, Labeller, batches_of
from kmeans_lit.gpus import reporting_full_gpu
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants import fitter_for

MEMORY_ARGUMENTS = "batch_size, sample_size or n_clusters"


class Fit(NamedTuple):
    params: Hyperparameters
    model: Model | None  # on the CPU; None where the rows were too few to train on
    centers: np.ndarray
    found: Description
    passes: int
    steps: int


@dataclass
class Problem:
    """Checked rows, and how to train on them. The fits of one problem share their first read."""

    rows: Any  # as `check_rows` returns them
    weights: np.ndarray | None
    devices: list[torch.device]
    passes: int
    batch_size: int | None = None
    verbose: bool = False
    dataset: Dataset = field(init=False)

    def __post_init__(self) -> None:
        if isinstance(self.rows, Tensor) and len(self.devices) > 1:  # each process reads its own share
            self.rows = on_host(self.rows)
        self.dataset = Dataset.of_checked(self.rows, self.weights, self.batch_size)

    @reporting_full_gpu(MEMORY_ARGUMENTS)
    def fit(self, params: Hyperparameters) -> Fit:
        """Every cluster gets a row, unless there are fewer distinct rows than clusters."""
        self._survey(params)
        with torch.accelerator.device_index(self.devices[0].index):
            if not params.bounded and 0 < len(few := self._rows_that_count(params)) < params.k:
                model, passes = None, 1
                centers = on_host(self.rows[np.resize(few, params.k)]).astype(dtype := float_type(self.rows))
                centers = self._labeller(centers, params).exact.centers.numpy().astype(dtype)
                found = self._labeller(centers, params).describe(self.rows, self.weights)
            else:
                centers, found = self._conclude(model := self.train(params), params)
                if params.algorithm == "minibatch":
                    model.forget_training()
                passes = max(1, model.to(CPU).state.passes)  # one that finds too few distinct rows is not counted
        plan = plan_training(self.dataset, params, World(0, len(self.devices)), self.devices[0])
        self._say(f"Fitted with seed {params.seed}: inertia {found.inertia:g} after {passes} passes")
        return Fit(params, model, centers, found, passes, passes * len(plan))

    @reporting_full_gpu(MEMORY_ARGUMENTS)
    def train(self, params: Hyperparameters) -> Model:
        self._survey(params)
        if len(self.devices) > 1:
            from kmeans_lit.lightning.spawning import fit_under_trainer

            first = self.devices[0]
            devices = len(self.devices) if first == CPU else [device.index for device in self.devices]
            try:
                return fit_under_trainer(params, self.dataset, self.passes, first.type, devices).to(first)
            except ProcessRaisedException as error:
                if TooFewDistinct.__name__ not in str(error):  # or else one process finds them all in a few passes
                    raise
        return self._train_here(params)

    def _survey(self, params: Hyperparameters) -> None:
        if self.dataset.survey is None:
            device = self.devices[0] if len(self.devices) == 1 else CPU
            room = room_for_rows(device, params, self.dataset.shape[1])
            self.dataset = surveyed(self.dataset, World(), identify=False, device=device, room=room)

    def _train_here(self, params: Hyperparameters) -> Model:
        """Make the module's steps without a Trainer, whose import and start cost more than a small fit."""
        fitter, device = fitter_for(params), self.devices[0]
        fitter.begin(World(), device, resume=False)
        start_fit(fitter, self.dataset)
        assert fitter.model is not None
        plan = plan_training(self.dataset, params, World(), device)
        loader = Loader(Batches(self.dataset, plan, World(), "fitted"), device, fitter.model)
        with suppress(TooFewDistinct):  # by then every row lies on a center
            for done in range(1, self.passes + 1):
                budget = Budget(len(plan), self.passes - done, pass_ends=True)
                for batch in loader:
                    fitter.step(batch.to(device), bool(batch.last), budget)
                self._say(f"Pass {done}: inertia {fitter.pass_inertia:g}")
                if fitter.stopped:
                    break
        return fitter.model

    def _conclude(self, model: Model, params: Hyperparameters) -> tuple[np.ndarray, Description]:
        """Return the centers that users get, with a row in every cluster.

        A repair puts centers on rows. Only a direction is rounded after that, and stays float64 if it must.
        """
        device, dtype = self.devices[0], getattr(torch, float_type(self.rows).__name__)
        trained = model.scaler.inverse_transform(model.state.centers, device)
        centers = trained.to(dtype)
        if not torch.equal(centers.double(), trained):  # the module must have the centers that users get
            model.state.centers = model.points(centers)
        labeller, batches = self._labeller(centers, params), batches_of(self.dataset, device)
        if params.bounded:
            rule = self._bounded_rule(labeller, model, params)
            return on_host(centers), labeller.describe_batches(batches, rule)
        exact, fillable = labeller.exact, True
        known = KnownLabels(exact, {}, labeller.rule)
        found = labeller.describe_batches(batches, known)
        for kept_type in (dtype, dtype, torch.float64):
            if found.weights.all() or not fillable:
                break
            before = exact.state.centers
            try:
                fill_empty_clusters(exact, batches, World(), known, int((found.weights == 0).sum()))
            except TooFewDistinct:
                fillable = False
            moved = (exact.state.centers != before).any(1, keepdim=True)
            centers = torch.where(moved, exact.state.centers, centers).to(kept_type)
            exact.state.centers = exact.points(centers.double())
            found = labeller.describe_batches(batches, known)
            if model.scaler.rounds(centers):  # float32 may not tell the new centers from others
                model.state.use_float64()
            model.state.centers = model.points(centers)
        return on_host(centers), found

    def _bounded_rule(self, labeller: Labeller, model: Model, params: Hyperparameters) -> LabelRule:
        fitter, loader = fitter_for(params, model), Loader.in_order(self.dataset, World(), model.device)
        fitter.begin(World(), model.device, resume=True)
        start_fit(fitter, self.dataset)
        labels = torch.cat([part.labels.cpu() for part in labelling(model, loader, fitter.label_rule(loader))])
        return lambda batch, points: labeller.rule(batch, points, labels[batch.positions()])

    def _rows_that_count(self, params: Hyperparameters) -> np.ndarray:
        """Return the positions of the first K rows that have a weight and, under cosine, a direction."""
        counts = on_host(self.rows.any(1)) if params.distance == "cosine" else np.ones(len(self.rows), bool)
        counts = counts if self.weights is None else counts & (self.weights > 0)
        return np.arange(params.k) if counts[: params.k].all() else np.flatnonzero(counts)[: params.k]

    def _labeller(self, centers: np.ndarray | Tensor, params: Hyperparameters) -> Labeller:
        return Labeller(centers, params.distance, params.kernel, self.devices[0])

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line, flush=True)

"""Drive fits of rows in memory, up to centers in the rows' own type and what those make of the rows."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing import ProcessRaisedException

from kmeans_lit.core.batch import as_tensor
from kmeans_lit.core.evaluate.labelling import LabelRule, labelling
from kmeans_lit.core.evaluate.repair import fill_empty_clusters
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.dataset import Dataset, read_options
from kmeans_lit.data.first_read import start_fit, surveyed
from kmeans_lit.data.loader import Batches, Loader, plan_training
from kmeans_lit.errors import TooFewDistinct
from kmeans_lit.estimator.devices import CPU
from kmeans_lit.estimator.inputs import float_type
from kmeans_lit.estimator.labeller import Description, Labeller
from kmeans_lit.io.matrix import ArrayMatrix, Matrix
from kmeans_lit.io.source import Source
from kmeans_lit.kernels.sparse import SparseRows, dense
from kmeans_lit.parallel.distributed import World
from kmeans_lit.variants.fitters import fitter_for


class Fit(NamedTuple):
    params: Hyperparameters
    model: Model | None  # on the CPU; None where the rows were too few to train on
    centers: np.ndarray
    found: Description
    passes: int
    steps: int


def _as_matrix(rows: np.ndarray) -> Matrix:
    if not isinstance(rows, SparseRows):
        return ArrayMatrix(rows)
    from kmeans_lit.io.formats.sparse import SparseMatrix

    return SparseMatrix(rows.csr)


@dataclass
class Problem:
    """Checked rows, and how to train on them. The fits of one problem share their first read."""

    rows: np.ndarray
    weights: np.ndarray | None
    devices: list[torch.device]
    passes: int
    batch_size: int | None = None
    verbose: bool = False

    @cached_property
    def dataset(self) -> Dataset:
        weights = None if self.weights is None else ArrayMatrix(self.weights[:, None])
        source = Source(_as_matrix(self.rows), weights=weights)
        return surveyed(Dataset.open(*read_options(source, {"batch_size": self.batch_size})), World(), identify=False)

    def fit(self, params: Hyperparameters) -> Fit:
        """Every cluster gets a row, unless there are fewer distinct rows than clusters."""
        with torch.accelerator.device_index(self.devices[0].index):
            if not params.bounded and 0 < len(few := self._rows_that_count(params)[: params.k]) < params.k:
                model, passes = None, 1
                centers: np.ndarray = (
                    dense(as_tensor(self.rows[np.resize(few, params.k)])).numpy().astype(float_type(self.rows))
                )
                centers = self._labeller(centers, params).exact.centers.numpy().astype(centers.dtype)
                found = self._labeller(centers, params).describe(self.rows, self.weights)
            else:
                centers, found = self._conclude(model := self.train(params), params)
                passes = max(1, model.to(CPU).state.passes)  # one that finds too few distinct rows is not counted
        plan = plan_training(self.dataset, params, World(0, len(self.devices)), self.devices[0])
        self._say(f"Fitted with seed {params.seed}: inertia {found.inertia:g} after {passes} passes")
        return Fit(params, model, centers, found, passes, passes * len(plan))

    def train(self, params: Hyperparameters) -> Model:
        if len(self.devices) > 1:
            from kmeans_lit.lightning.spawning import fit_under_trainer

            first = self.devices[0]
            devices = len(self.devices) if first == CPU else [device.index for device in self.devices]
            try:
                model = fit_under_trainer(params, self.dataset, self.passes, first.type, devices).model
                assert model is not None
                return model.to(first)
            except ProcessRaisedException as error:
                if TooFewDistinct.__name__ not in str(error):  # or else one process finds them all in a few passes
                    raise
        return self._train_here(params)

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
                for batch in loader:
                    fitter.step(batch.to(device), bool(batch.last), self.passes - done)
                self._say(f"Pass {done}: inertia {fitter.pass_inertia:g}")
                if fitter.stopped:
                    break
        return fitter.model

    def _conclude(self, model: Model, params: Hyperparameters) -> tuple[np.ndarray, Description]:
        """Return the centers that users get, with a row in every cluster.

        Empty ones are first filled as the module fills them. Rounding the centers may empty one again, so then it is
        filled among the rounded ones. Only a direction is rounded after that, and stays float64 if it must.
        """
        filled, fillable = model, True
        for attempt, dtype in enumerate([float_type(self.rows)] * 3 + [np.float64]):
            centers: np.ndarray = (exact := filled.centers.numpy()).astype(dtype, copy=False)
            if filled is not model or (centers != exact).any():  # the module must have the centers that users get
                model.state.centers = model.points(as_tensor(centers))
            labeller = self._labeller(centers, params)
            found = labeller.describe(self.rows, self.weights, self._bounded_labels(model, params))
            if found.weights.all() or not fillable or params.bounded:
                break
            if attempt:
                model.state.use_float64()
            filled = labeller.exact if attempt else model
            fillable = self._fill(filled, self._as_predicted(filled, params) if attempt else None)
        return centers, found

    def _bounded_labels(self, model: Model, params: Hyperparameters) -> Tensor | None:
        if not params.bounded:
            return None
        fitter, loader = fitter_for(params, model), Loader.in_order(self.dataset, World(), model.device)
        fitter.begin(World(), model.device, resume=True)
        start_fit(fitter, self.dataset)
        return torch.cat([part.labels.cpu() for part in labelling(model, loader, fitter.label_rule(loader))])

    def _as_predicted(self, exact: Model, params: Hyperparameters) -> LabelRule:
        """Return the rule that `predict` would follow for the centers that this model has at each call."""
        return lambda batch, points: self._labeller(exact.centers.numpy(), params).rule(batch, points)

    def _fill(self, model: Model, rule: LabelRule | None) -> bool:
        try:
            fill_empty_clusters(model, Loader.in_order(self.dataset, World(), model.device), World(), rule)
        except TooFewDistinct:
            return False
        return True

    def _rows_that_count(self, params: Hyperparameters) -> np.ndarray:
        counts = np.asarray(self.rows.any(1)) if params.distance == "cosine" else np.ones(len(self.rows), bool)
        return np.flatnonzero(counts if self.weights is None else counts & (self.weights > 0))

    def _labeller(self, centers: np.ndarray, params: Hyperparameters) -> Labeller:
        return Labeller(centers, params.distance, params.kernel, self.devices[0])

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line, flush=True)

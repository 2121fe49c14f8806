"""All that a fit knows between two steps, and the interface of the methods that change it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.farthest import too_few_distinct
from kmeans_lit.core.routing import Router, regroup
from kmeans_lit.core.schedule import DEFAULT_TOL, Budget
from kmeans_lit.core.step import Measurement, PointBatch
from kmeans_lit.kernels.base import Assigner, Routes

# Fields, of the state and of its parts, by what they hold.
POINTS = ("centers", "given", "axes", "coarse_centers", "mean")  # D columns, in float32 or float64
TOTALS = ("totals", "farthest")  # D + EXTRAS columns, in float64
ON_HOST = ("groups", "sample_labels")


class Purpose(IntEnum):
    """Each has a random generator of its own, so that drawing more for one changes nothing for the others."""

    SEEDING = 1
    AXES = 2
    SHUFFLING = 3
    ROUTING = 4
    VARIANT = 6


@dataclass(frozen=True)
class Balance:
    """The sizes that a fit aims at, and how firmly. A cluster's *share* is its weight over the mean cluster's."""

    least: float = 1
    most: float = 1
    weight: float = 3  # 1% more imbalance is as bad as so many percent more inertia
    # Labels ignore the prices in the end, so these are kept too small to do the work of a relocation.
    price_step: float = 0.1  # in a window of rows, for each share too many, over the cluster's mean squared distance
    fading: float = 0.02  # the part of a price that is lost in a window


class Method(ABC):
    """A way to move the centers: a dataclass with its own state. It may hand the fit on by setting `state.method`.

    A default fit goes from `MiniBatch` to `Lloyd`, by way of `Stream` if its rows drift. From given centers it goes
    from `Refit` to `Lloyd`. `Textbook` stays to the end.
    """

    labels_by_nearest: ClassVar[bool] = True  # whether the fitted rows' labels are their nearest centers
    rows_drift: ClassVar[bool] = False

    @abstractmethod
    def measure(self, state: "TrainingState", batch: PointBatch) -> Measurement:
        """Total a batch by cluster. This changes nothing, so the caller can still refuse the batch."""

    def warm_up(self, state: "TrainingState", sample: PointBatch, found: Measurement) -> None:  # noqa: B027
        """Learn from the sample that the first centers came from."""

    @abstractmethod
    def update(self, state: "TrainingState", batch: PointBatch, found: Measurement, budget: Budget) -> None:
        """Learn from a batch that was measured."""

    def end_pass(self, state: "TrainingState", budget: Budget) -> None:  # noqa: B027
        """Conclude a whole pass, and set `state.stopped` if the fit is over."""

    def drop_pass(self, state: "TrainingState") -> None:  # noqa: B027
        """Forget what was collected for the end of this pass."""


@dataclass
class TrainingState:
    """The same in every process after every step, so that any one of them can save it."""

    centers: Tensor  # K x D, float32 or float64
    method: Method
    cosine: bool
    seed: int = 0
    tol: float = DEFAULT_TOL
    max_relocations: int = 0  # centers that may be relocated at once; 0 keeps the clusters' numbers
    balance: Balance | None = None
    router: Router | None = None
    weight_unit: float = 1.0  # a typical row's weight. Weights are divided by it, so that they count rows.
    shuffled: bool = False  # asks the loader for fair draws. Lloyd's passes read faster in order.
    passes: int = 0
    steps: int = 0  # into this pass
    pass_inertia: float = 0.0  # that this pass has met so far
    pass_blur: float = 0.0  # the most of that which may come from rounding to float32
    inertia: float = math.inf  # the best estimate for all rows, with the present centers
    stopped: str | None = None
    _assigner: Assigner | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict:
        return vars(self) | {"_assigner": None}

    @property
    def routes(self) -> Routes | None:
        return None if self.router is None else self.router.routes

    def assigner(self, kernel: type[Assigner], centers: Tensor, routed: bool = True) -> Assigner:
        """Return the kernel, prepared for these centers and any routes. Whole passes prepare it only once."""
        known, routes = self._assigner, self.routes if routed else None
        if type(known) is not kernel or known.centers is not centers or known.routes is not routes:
            known = self._assigner = kernel(centers, routes)
        return known

    def forget_assigner(self) -> None:
        """Call this after moving the centers in place."""
        self._assigner = None

    def regroup(self, batch: PointBatch, may_probe_fewer: bool = True) -> None:
        """Let the routes, if there are any, follow centers that have moved."""
        if self.router is not None:
            self.router = regroup(self.router, self.centers, batch, may_probe_fewer)

    def begin_pass(self) -> None:
        self.steps, self.pass_inertia, self.pass_blur, self._assigner = 0, 0.0, 0.0, None

    def to(self, device: torch.device) -> Self:
        return self.convert(lambda name, tensor: tensor if name in ON_HOST else tensor.to(device))

    def use_float64(self) -> Self:
        return self.convert(lambda name, tensor: tensor.double() if name in POINTS else tensor)

    def tell_rows_apart(self, empty: int) -> None:
        """So many clusters are `empty`, though all rows lie on centers. They may differ by less than float32 shows."""
        if self.centers.dtype == torch.float64:
            raise too_few_distinct(len(self.centers), len(self.centers) - empty, self.cosine)
        self.use_float64()

    def convert(self, change: Callable[[str, Tensor], Tensor]) -> Self:
        """Replace every tensor with what `change` makes of its field's name and of it. A copy keeps the old ones."""
        vars(self).update(vars(_converted(self, change)), _assigner=None)
        return self

    def rng(self, purpose: Purpose) -> np.random.Generator:
        """Return a generator that a resumed fit finds again."""
        return np.random.default_rng([self.seed, purpose, self.passes, self.steps])


def _converted(part: Any, change: Callable[[str, Tensor], Tensor]) -> Any:
    values = {each.name: getattr(part, each.name) for each in fields(part)}
    for name, value in values.items():
        if isinstance(value, Tensor):
            values[name] = change(name, value)
        elif is_dataclass(value):
            values[name] = _converted(value, change)
    return replace(part, **values)

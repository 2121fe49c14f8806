"""A fitted clustering, which takes rows in the input's units."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kmeans_lit.core.devices import computing_device, send
from kmeans_lit.core.lloyd import Lloyd
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.state import TrainingState
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import kernel_for
from kmeans_lit.kernels.base import Assigner
from kmeans_lit.kernels.sparse import is_sparse

KERNEL_HOMES = {"numba": "cpu", "triton": "cuda", "triton-tf32": "cuda"}


@dataclass
class Model:
    """*Rows* are in the input's units. The scaler turns them into *points*, among which the centers lie."""

    scaler: Scaler
    state: TrainingState
    kernel: str
    columns: list[str] | None = None
    missing: str = "error"
    cluster_names: list[str | None] | None = None
    sizes: list[int] | None = None  # the fitted rows of each cluster, once a run has labelled them
    tree: dict[int, Tensor] = field(default_factory=dict)  # by each higher level's size: where the K clusters belong
    preparation: Any = None  # the `Preparation` that made the rows from a table, which the core only carries
    reading: dict[str, Any] = field(default_factory=dict)  # likewise: how the input was read
    origin: "Model | None" = None  # the model that `model.init` named. It has the same columns and scaling.
    job_rows: int | None = None  # to be labelled, if known. They choose the kernel, as a process's share must not.

    def __getstate__(self) -> dict:
        """Steps change the state in place, and multiprocessing would share any tensor that it is handed."""
        return vars(self) | {"state": copy(self.state).convert(lambda _, tensor: tensor.to("cpu", copy=True))}

    @torch.inference_mode(False)
    def __setstate__(self, stored: dict) -> None:
        vars(self).update(stored)
        self.state.convert(lambda _, tensor: tensor.clone() if tensor.is_inference() else tensor)

    @property
    def k(self) -> int:
        return len(self.state.centers)

    @property
    def device(self) -> torch.device:
        return self.state.centers.device

    @property
    def centers(self) -> Tensor:
        """K x D, in the input's units, as float64 on the CPU."""
        return self.scaler.inverse_transform(self.state.centers)

    def to(self, device: torch.device) -> "Model":
        if (device := computing_device(device)) != self.device:
            self.state.to(device)
            self.scaler = copy(self.scaler)  # a copy has nothing on the old device
        return self

    def forget_training(self) -> None:
        """Free what only more training would need, which is up to several times K x D."""
        if self.state.method.labels_by_nearest:  # or else labelling needs it
            self.state.method = Lloyd()

    def points(self, rows: Tensor) -> Tensor:
        return self.scaler.transform(self.filled(rows), self.device, self.state.centers.dtype)

    def filled(self, rows: Tensor) -> Tensor:
        if rows.shape[1] != (width := len(self.scaler.mean)):
            raise UserError(f"The model has {width} columns, but these rows have {rows.shape[1]}.")
        if self.missing == "mean" and not is_sparse(rows) and rows.is_floating_point():
            rows = torch.where(rows.isnan(), send(self.scaler.mean.to(rows.dtype), rows.device), rows)
        return rows

    def assigner_for(self, points: Tensor) -> Assigner:
        # A fitted model moves between devices, and its kernel may not be able to follow.
        name = self.kernel if KERNEL_HOMES.get(self.kernel) in (None, points.device.type) else "auto"
        return self.state.assigner(kernel_for(name, points, self.k, self.job_rows), self.state.centers, routed=False)

    def nearest(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return each point's exact label, and its squared distance: in float64, if float32 cannot hold them all."""
        labels, squares, _ = self.assigner_for(points).assign(points, tally=False)
        if len(squares) and not squares.max().isfinite():
            far = (~squares.isfinite()).nonzero()[:, 0]
            wide = points[far].double()
            found = kernel_for("auto", wide, self.k)(self.state.centers.double()).assign(wide, tally=False)
            if len(lost := far[~found.distances.isfinite()]):
                raise UserError(f"Row {int(lost[0])} holds NaN, an infinity or a value far too large for this model.")
            squares = squares.double()
            labels[far], squares[far] = found.labels, found.distances
        self.scaler.settle_zero_rows(points, squares, labels)
        return labels, squares

    def predict(self, rows: Tensor) -> Tensor:
        return self.nearest(self.points(rows))[0].long()

    def in_input_units(self, inertia: float) -> float:
        """Return an inertia that training has measured as users are told it."""
        return inertia * self.scaler.unit**2 * self.state.weight_unit

    def distances(self, squares: Tensor) -> Tensor:
        """Return the distances that users are told, from squared ones between points."""
        if self.scaler.cosine:
            return squares / 2
        if self.scaler.unit == 1:
            return squares.sqrt().to(self.state.centers.dtype)
        return squares.double().sqrt() * self.scaler.unit

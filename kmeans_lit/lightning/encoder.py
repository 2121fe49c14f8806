"""The user's way from a batch to rows, such as a network."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from lightning.pytorch.utilities import move_data_to_device

from kmeans_lit.core.batch import Batch
from kmeans_lit.errors import UserError


class Encoder:
    """Holds the user's encoder. It is no `nn.Module`, so a network stays out of checkpoints, DDP and training mode."""

    def __init__(self, encode: Callable[[Any], Any]) -> None:
        if not callable(encode):
            raise UserError(f"encoder must be a function or a torch.nn.Module, not {type(encode).__name__}.")
        owner = getattr(encode, "__self__", encode)  # `net.embed` will do
        self._is_network = isinstance(owner, torch.nn.Module)
        self.encode, self.network = encode, cast(torch.nn.Module, owner) if self._is_network else torch.nn.Identity()
        self._home = next(self.network.parameters(), torch.empty(0)).device

    @torch.no_grad()
    def __call__(self, batch: Any, device: torch.device) -> Batch:
        if self._is_network and isinstance(batch, tuple | list):  # (x, y), of which a function gets both
            batch = batch[0]
        self.network.to(device)
        training = [part for part in self.network.modules() if part.training]
        self.network.eval()
        try:
            features = self.encode(move_data_to_device(batch, device))
        finally:
            for part in training:
                part.training = True
        parts = features if isinstance(features, Mapping) else {"rows": features}
        rows: Any = parts.get("rows")
        rows = rows[0] if isinstance(rows, tuple | list) and rows else rows  # as a recurrent network gives them
        if rows is None or not hasattr(rows, "ndim") or rows.ndim > 3:
            raise UserError(
                f"The encoder must give N x D rows or B x T x D frames, not {getattr(rows, 'shape', type(features))}. "
                "`.flatten(1)` makes a row of each sample, and `.movedim(1, -1).flatten(0, -2)` one of each position."
            )
        return Batch.of({**parts, "rows": rows.reshape(-1, rows.shape[2]) if rows.ndim == 3 else rows}).to(device)

    def go_home(self) -> None:
        self.network.to(self._home)

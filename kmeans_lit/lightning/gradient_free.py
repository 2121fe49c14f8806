"""What Lightning asks of a module that learns without gradients."""

import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from kmeans_lit.lightning.processes import begin_voting_on_sigterm, end_voting_on_sigterm
from kmeans_lit.lightning.trainer import check_trainer
from kmeans_lit.parallel.distributed import object_group

# Validation is optional here, only whole passes are logged, and no sampler repeats a row.
NEEDLESS_WARNINGS = (
    "You defined a `validation_step`|Total length of `list`|The number of training batches .* logging"
    "|Using `DistributedSampler`"
)


class GradientFreeModule(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        # DDP and the optimizer need a parameter. The centers stay out of their hands, and out of reach of casts.
        self.anchor = torch.nn.Parameter(torch.zeros(()))

    def configure_callbacks(self) -> list[lightning.Callback]:
        warnings.filterwarnings("ignore", NEEDLESS_WARNINGS)  # this is the last hook before Lightning's checks
        return []

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        if self.trainer.world_size > 1:
            object_group()  # now, while all processes are known to be here
            if stage == "fit":
                begin_voting_on_sigterm(self.trainer)

    def teardown(self, stage: str) -> None:
        kept = [entry for entry in warnings.filters if getattr(entry[1], "pattern", "") != NEEDLESS_WARNINGS]
        warnings.filters[:] = kept  # type: ignore[index]
        if self.trainer.world_size > 1 and stage == "fit":
            end_voting_on_sigterm(self.trainer)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self._trainer and isinstance(wrapper := self.trainer.strategy.model, DistributedDataParallel):
            wrapper.require_backward_grad_sync = False  # as under `no_sync`, or it prepares and times every step
        return _CountingOptimizer([self.anchor], {"lr": 0.0})  # which a LearningRateMonitor asks for

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """There are no gradients, but a GradScaler raises unless it finds one."""
        if self.trainer.precision == "16-mixed":
            self.anchor.grad = torch.zeros_like(self.anchor)


class _CountingOptimizer(torch.optim.Optimizer):
    """Lightning counts steps, and so times its checkpoints and limits, by an optimizer's."""

    _step_supports_amp_scaling = True  # or a GradScaler would wait for the device, to look for infinities

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        return closure and closure()

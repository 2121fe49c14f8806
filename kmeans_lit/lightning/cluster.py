"""Who starts a Trainer's processes (it, torchrun or srun), and how they meet."""

import os
import signal

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from kmeans_lit.errors import UserError
from kmeans_lit.parallel import slurm
from kmeans_lit.parallel.distributed import meet


class Srun(SLURMEnvironment):
    """The tasks of one `srun`, which may be fewer than its job's, and on fewer nodes."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1  # the command requeues, once it has saved

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("MASTER_ADDR") or os.environ.get("SLURM_STEP_NODELIST")
        return self.resolve_root_node_address(nodes) if nodes else super().main_address

    def world_size(self) -> int:
        return slurm.tasks()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if self.world_size() != num_devices * num_nodes or self.local_rank() >= num_devices:
            raise UserError(
                f"srun started {self.world_size()} tasks, which do not match trainer.devices={num_devices} and "
                f"trainer.num_nodes={num_nodes}. Make these equal to its --ntasks-per-node and --nodes."
            )


def cluster_environment() -> ClusterEnvironment | None:
    """Lightning takes every process with SLURM's variables for a task of `srun`. None leaves the choice to it."""
    if TorchElasticEnvironment.detect():
        return None
    if slurm.tasks() > 1:
        return Srun()
    return LightningEnvironment() if "SLURM_NTASKS" in os.environ else None


def setup_distributed(strategy: DDPStrategy) -> None:
    """Stands in for the strategy's own, which is deaf to signals for as long as another process is late."""

    def set_up() -> None:
        if strategy.accelerator is not None:
            strategy.accelerator.setup_device(strategy.root_device)  # each thread has its own current GPU
        type(strategy).setup_distributed(strategy)

    meet(set_up)

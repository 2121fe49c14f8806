"""How a Trainer's processes are started (by it, torchrun or srun), how they meet, and how they stop together."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.parallel import lifeline, ranks, stopping
from kmeans_lit.parallel.distributed import World, meet, patient_group


class Srun(SLURMEnvironment):
    """The tasks of one `srun`, which may be fewer than its job's, and on fewer nodes."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1  # the command requeues, once it has saved

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("MASTER_ADDR") or os.environ.get("SLURM_STEP_NODELIST")
        return self.resolve_root_node_address(nodes) if nodes else super().main_address

    def world_size(self) -> int:
        return ranks.slurm_tasks()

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
    if ranks.slurm_tasks() > 1:
        return Srun()
    return LightningEnvironment() if "SLURM_NTASKS" in os.environ else None


def setup_distributed(strategy: DDPStrategy) -> None:
    """Replaces the strategy's own method, which ignores signals for as long as another process is late."""

    def set_up() -> None:
        if strategy.accelerator is not None:
            strategy.accelerator.setup_device(strategy.root_device)  # each thread has its own current GPU
        type(strategy).setup_distributed(strategy)

    meet(set_up)


class _Signalled(BaseException):
    """Raised by a signal, anywhere. It is no `Exception`, so that no handler on its way mistakes it for a failure."""


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Outside the training loop nothing is unsaved, so a signal raises `Interrupted` at once."""
    try:
        with stopping.raising(_Signalled):
            yield
    except _Signalled:
        names = sorted(signal.Signals(number).name for number in stopping.received)
        raise Interrupted(f"Stopped by {' and '.join(names)}.") from None


def share_signals(trainer: lightning.Trainer) -> bool:
    """Let all processes know of the signals that any has had. Return whether there are some."""
    stopping.received.update(*World.of(trainer).all_gather(set(stopping.received)))
    return bool(stopping.received)


class Signals(lightning.Callback):
    """Replaces Lightning's SIGTERM handler, which exits with status 0 and upsets the other processes."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if trainer.world_size > 1:
            meet(lambda: lifeline.hold(lambda: patient_group(trainer.strategy._timeout)))

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        stopping.call_on_signals(lambda: module.fitter.requests.pending.add("stop"))
        if stopping.received:  # a SIGUSR1 that was left to the first process
            signal.alarm(0)
            module.fitter.requests.pending.add("stop")

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        stopping.raise_on_signals(_Signalled)
        if share_signals(trainer):  # one during the very last step came too late for its all-reduce
            raise Interrupted("Stopped by a signal after the last step, which is saved.")

    def on_test_start(self, trainer: lightning.Trainer, module: Any) -> None:
        stopping.raise_on_signals(_Signalled)


class VotingTimer(Timer):
    """Its verdict rides in the step's all-reduce. Lightning's Timer would make a GPU's host wait at every step."""

    state_key = "Timer"  # in checkpoints

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, *args: Any) -> None:
        if trainer.world_size == 1:
            super().on_train_batch_end(trainer, module, *args)
        elif "end" in module.fitter.requests.granted:
            trainer.should_stop = True
        elif trainer.is_global_zero and (self.time_remaining() or 0) <= 0:  # clocks differ, so the leader's decides
            module.fitter.requests.pending.add("end")


def begin_voting_on_sigterm(trainer: Any) -> None:
    """SIGTERM in any process then ends all at one step, with Lightning's exception. It has no public hook for this."""
    trainer._signal_connector._sigterm_notifier_fn = partial(_vote, trainer)
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = partial(_obey, trainer)


def end_voting_on_sigterm(trainer: Any) -> None:
    vars(trainer._signal_connector).pop("_sigterm_notifier_fn", None)
    vars(trainer.fit_loop.epoch_loop).pop("_broadcast_sigterm_tensor", None)
    requests = trainer.lightning_module.fitter.requests
    if any(World.of(trainer).all_gather("stop" in requests.pending | requests.granted)):  # during the last step
        _raise_sigterm(trainer)


def _vote(trainer: Any, number: int, frame: Any) -> None:
    trainer.lightning_module.fitter.requests.pending.add("stop")


def _obey(trainer: Any) -> None:
    if "stop" in trainer.lightning_module.fitter.requests.granted:
        _raise_sigterm(trainer)


def _raise_sigterm(trainer: Any) -> None:
    requests = trainer.lightning_module.fitter.requests
    requests.pending, requests.granted = set(), set()
    trainer._signal_connector.received_sigterm = True
    raise SIGTERMException

"""Keep the processes in step by the step's own all-reduce.

Lightning broadcasts at every step whether SIGTERM has come, and whether time is up. On a GPU the host waits for each.
"""

from functools import partial
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from kmeans_lit.parallel.distributed import World


class VotingTimer(Timer):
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
        _stop(trainer)


def _vote(trainer: Any, number: int, frame: Any) -> None:
    trainer.lightning_module.fitter.requests.pending.add("stop")


def _obey(trainer: Any) -> None:
    if "stop" in trainer.lightning_module.fitter.requests.granted:
        _stop(trainer)


def _stop(trainer: Any) -> None:
    requests = trainer.lightning_module.fitter.requests
    requests.pending, requests.granted = set(), set()
    trainer._signal_connector.received_sigterm = True
    raise SIGTERMException

"""Turn a signal into a saved run and a failing exit status."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning

from kmeans_lit.errors import Interrupted
from kmeans_lit.parallel import lifeline, stopping
from kmeans_lit.parallel.distributed import World, meet, patient_group


class _Signalled(BaseException):
    """It can be raised anywhere, and no `except Exception` on its way may take it for a failure of its own."""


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

"""Turn SIGTERM and Ctrl-C into a saved run and a failing exit status."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning

from kmeans_lit.distributed import World
from kmeans_lit.errors import Interrupted

SIGNALS = (signal.SIGTERM, signal.SIGINT)


def _handle_with(handler: Callable[[int, Any], None]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            signal.signal(number, handler)


def _stop_now(number: int, frame: Any) -> None:
    raise Interrupted(f"Stopped by {signal.Signals(number).name}.")


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Outside the training loop nothing is unsaved, so a signal raises `Interrupted` at once."""
    before = [signal.getsignal(number) for number in SIGNALS]
    _handle_with(_stop_now)
    try:
        yield
    finally:
        for number, handler in zip(SIGNALS, before, strict=True):
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


class Signals(lightning.Callback):
    """Replaces Lightning's SIGTERM handler, which exits with status 0 and upsets the other processes."""

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        _handle_with(lambda number, frame: module.fitter.requests.pending.add("stop"))

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        # A signal during the very last step came too late for its all-reduce.
        if any(World.of(trainer).all_gather("stop" in module.fitter.requests.pending)):
            raise Interrupted("Stopped by a signal after the last step, which is saved.")

    def on_test_start(self, trainer: lightning.Trainer, module: Any) -> None:
        _handle_with(_stop_now)

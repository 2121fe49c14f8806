"""The signals that stop a command. SIGUSR1 also asks for its SLURM job to be requeued."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from kmeans_lit.parallel import ranks

SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGUSR1")]  # Windows has two
REQUEUE_SECONDS = 30  # the others wait so long for the first process, since `srun` kills it as soon as they fail
WAKE_SECONDS = 0.2  # a signal that comes just before a wait, or to another thread, is seen only when the wait ends
WAITER = "kmeans-lit-waiter"

received: set[int] = set()  # since the outermost `raising` began
has_saved = False  # whether this command has saved a checkpoint or results
requeues = True  # whether this is the process that requeues the job


def wants_requeue() -> bool:
    """Only after SIGUSR1 alone: `scancel` sends SIGTERM, and a requeue would bring a cancelled job back."""
    return received == {signal.SIGUSR1} and ranks.slurm_job() is not None


def call_on_signals(act: Callable[[], None]) -> None:
    def handle(number: int, frame: Any) -> None:
        if os.getpid() == owner:  # a forked loader worker must live until the run has saved
            received.add(number)
            act()

    owner = os.getpid()
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            signal.signal(number, handle)


def raise_on_signals(error: type[BaseException]) -> None:
    def stop() -> None:
        if requeues or not wants_requeue():
            raise error
        # The first process has the signal too, and may be unable to act on it until this one joins its all-reduce.
        signal.alarm(REQUEUE_SECONDS)

    call_on_signals(stop)


@contextmanager
def raising(error: type[BaseException]) -> Iterator[None]:
    before = [signal.getsignal(number) for number in SIGNALS]
    if getattr(before[0], "__module__", None) != __name__:  # a job must not forget what its command received
        received.clear()
    raise_on_signals(error)
    try:
        yield
    finally:
        for number, handler in zip(SIGNALS, before, strict=True):
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def wait_interruptibly(wait: Callable[[], Any]) -> None:
    """Wait in another thread, since Python cannot act on a signal while its main one is inside torch.distributed."""

    def run() -> None:
        try:
            done.set_result(wait())
        except BaseException as error:
            done.set_exception(error)

    done: Future = Future()
    (thread := threading.Thread(target=run, name=WAITER, daemon=True)).start()
    while thread.is_alive():
        thread.join(WAKE_SECONDS)
    done.result()


def left_waiting() -> bool:
    """Whether a signal has left a waiting thread behind. It would abort the process if it woke while Python exits."""
    return any(thread.name == WAITER for thread in threading.enumerate())

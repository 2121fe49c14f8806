"""Progress bars for the long stages that run outside Lightning's loops. Only a terminal gets them."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def progress_bar(stage: str, total: int | None, show: bool, unit: str = "rows") -> tqdm:
    """Return a bar that appears only if the stage takes over a second, and leaves nothing behind."""
    hidden = not (show and on_terminal())
    return tqdm(desc=stage, total=total, unit=f" {unit}", unit_scale=True, delay=1, leave=False, disable=hidden)


def tracked(stage: str, batches: Iterable[T], show: bool) -> Iterable[T]:
    return tqdm(batches, stage, unit=" batches", delay=1, leave=False, disable=not (show and on_terminal()))

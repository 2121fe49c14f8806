"""Progress bars for the long stages that run outside Lightning's loops."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress_bar(stage: str, total: int | None, show: bool, unit: str = "rows") -> tqdm:
    """Return a bar that appears only if the stage takes over a second, and leaves nothing behind."""
    return tqdm(desc=stage, total=total, unit=f" {unit}", unit_scale=True, delay=1, leave=False, disable=not show)


def tracked(stage: str, batches: Iterable[T], show: bool) -> Iterable[T]:
    return tqdm(batches, stage, unit=" batches", delay=1, leave=False, disable=not show)

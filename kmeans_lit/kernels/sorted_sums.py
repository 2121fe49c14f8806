"""Sums by label without atomics: sort the rows, total short pieces, then total each label's pieces.

The order of every addition follows from the labels alone, so the sums have the same bits on every run.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST_PIECE = 256


class Runs(NamedTuple):
    order: Tensor  # the row numbers, sorted by slot
    cuts: Tensor  # piece i is order[cuts[i] : cuts[i + 1]], and lies within one slot
    first_pieces: Tensor  # slot s has the pieces from first_pieces[s] up to first_pieces[s + 1]


def sort_into_runs(slots: Tensor, count: int) -> Runs:
    """Group rows by their slot, 0 to `count` - 1. No shape depends on the values, so the host never waits."""
    ranked, order = slots.sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, dtype=slots.dtype, device=slots.device))
    # At most sqrt(N) terms at either level, even when one slot has every row.
    piece = max(SHORTEST_PIECE, math.isqrt(len(slots)))
    cuts = torch.cat([bounds, torch.arange(0, len(slots), piece, device=slots.device)]).sort().values
    return Runs(order, cuts, torch.searchsorted(cuts, bounds))


def sum_between(terms: Tensor, bounds: Tensor) -> Tensor:
    """Return the sums of terms[bounds[i] : bounds[i + 1]]."""
    return torch.segment_reduce(terms, "sum", offsets=bounds, unsafe=True)  # its checks would wait for the device


def add_by_slot(totals: Tensor, slots: Tensor, terms: Tensor) -> None:
    """Add each of `terms` to its slot of `totals`."""
    if terms.is_cuda:  # where `index_add_` adds atomically, in an order that changes from run to run
        runs = sort_into_runs(slots, len(totals))
        totals += sum_between(sum_between(terms.index_select(0, runs.order), runs.cuts), runs.first_pieces)
    else:
        totals.index_add_(0, slots, terms)

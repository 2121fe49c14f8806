"""The search for near copies, among more rows than memory holds. docs/near-duplicates.md explains it.

The rows lie in a file, the best first. The first half is thinned out, the second half loses the near copies of what
the first has kept, and what remains of it is thinned out in turn. So a row is only dropped for one that is kept for
good. Kept rows are unlike each other, so k-means can part them however many copies there were.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.core.batch import as_tensor
from kmeans_lit.core.evaluate.nearest import nearest_centers
from kmeans_lit.core.lloyd import Lloyd
from kmeans_lit.core.model import Model
from kmeans_lit.core.scaler import Scaler, directions
from kmeans_lit.core.state import TrainingState
from kmeans_lit.core.totals import centers_after, lloyd_iterations
from kmeans_lit.runs.results.record_file import GONE, RecordFile

FEW_ROWS = 512  # are all compared with each other
MANY_KEPT = 2**16  # comparing a row with so many takes about as long as sorting it into clusters
PROBES = 2  # the clusters that each row joins
SAMPLE_ROWS, ITERATIONS = 32, 2  # per cluster, and of Lloyd's algorithm
LEAST_GAIN, MOST_ROUNDS = 0.003, 32  # clusters are drawn anew until a round adds no more than this share of the finds
ROUGH, EXACT = 1e-4, 1e-12  # more than rounding takes off a cosine, in float32 and in float64


@dataclass
class CopySearch:
    records: RecordFile
    count: int  # of the records. The file beyond them is scratch space, for one cluster at a time.
    threshold: float
    fitted: Model  # which lends only its device and its kernel
    scratch: Path
    settle: Callable[[np.ndarray, np.ndarray], None]  # is told once of each row: the kept row that it copies, or -1

    def thin(self, start: int, stop: int) -> int:
        """Drop the copies among the records from `start` to `stop`, close the gaps, and return the new `stop`."""
        if stop - start <= min(FEW_ROWS, self.records.block_rows):
            return self.records.move(start, map(self._thinned, self.records.read(range(start, stop))))
        middle = (start + stop) // 2
        kept, later = range(start, self.thin(start, middle)), range(middle, stop)
        if len(kept) <= MANY_KEPT:
            self._compare(kept, later)
        else:
            found = self._compare_in_clusters(kept, later, seed=0)
            for seed in range(1, MOST_ROUNDS):
                found += (gain := self._compare_in_clusters(kept, later, seed))
                if gain <= LEAST_GAIN * found:
                    break
        return self.thin(kept.stop, self.records.move(kept.stop, self.records.read(later)))

    def _thinned(self, block: np.ndarray) -> np.ndarray:
        units, originals = self._units(block, torch.float64), np.full(len(block), -1)
        near = np.triu((units @ units.T >= self.threshold - EXACT).cpu().numpy(), 1)
        for at in np.flatnonzero(near.any(1)):
            if originals[at] < 0:
                originals[near[at] & (originals < 0)] = block["row"][at]
        self.settle(block["row"], originals)
        return block[originals < 0]

    def _compare(self, kept: range, later: range) -> int:
        """Drop the `later` rows that are near a `kept` one. Return about how many kept rows had a copy."""
        found = 0
        for originals in self.records.read(kept):
            model = self._model(self._units(originals))
            for block in self.records.read(later):
                labels, squares = (part.cpu().numpy() for part in model.nearest(self._units(block)))
                close = np.flatnonzero(1 - squares / 2 >= self.threshold - ROUGH)
                pairs = (self._units(side, torch.float64) for side in (block[close], originals[labels[close]]))
                near = close[(torch.linalg.vecdot(*pairs) >= self.threshold - EXACT).cpu().numpy()]
                self.settle(block["row"][near], originals["row"][labels[near]])
                for place in block["place"][near].tolist():
                    self.records.write(place, GONE)
                found += len(np.unique(labels[near]))
        return found

    def _compare_in_clusters(self, kept: range, later: range, seed: int) -> int:
        """Like `_compare`, but only for rows that share one of their nearest centers."""
        found = 0
        for _, pieces in groupby(self._by_cluster(kept, later, seed), lambda piece: piece[0] // 2):
            middle = stop = self.count  # the cluster's kept rows come first, and end at `middle`
            for key, block in pieces:
                stop = self.records.write(stop, block)
                middle = middle if key % 2 else stop
            found += self._compare(range(self.count, middle), range(middle, stop))
        return found

    def _by_cluster(self, kept: range, later: range, seed: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield blocks in order of their key, which is twice the cluster for kept rows and one more for later ones."""
        size = min(SAMPLE_ROWS * (k := max(PROBES, math.isqrt(len(kept)) // 2)), self.records.block_rows)
        drawn = np.random.default_rng(seed).integers(len(kept), size=size)
        sample = self._units(np.concatenate([next(self.records.read(kept[at : at + 1])) for at in drawn]))
        iterations = lloyd_iterations(sample, None, sample[:k], lambda it: self._model(it).assigner_for(sample), True)
        model = self._model(centers_after(iterations, ITERATIONS))
        keyed = (
            (2 * clusters + is_later, block)
            for is_later, places in enumerate((kept, later))
            for block in self.records.read(places)
            for clusters in nearest_centers(model, self._units(block), PROBES)[0].cpu().numpy().T
        )
        for keys, block in self.records.sort(keyed, self.scratch):
            distinct, starts = np.unique(keys, return_index=True)
            yield from zip(distinct.tolist(), np.split(block, starts[1:]), strict=True)

    def _units(self, block: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        vectors = as_tensor(block["vector"]).to(self.fitted.device)
        return directions(vectors.to(torch.promote_types(vectors.dtype, dtype))).to(dtype)

    def _model(self, centers: Tensor) -> Model:
        zeros = torch.zeros(centers.shape[1], dtype=torch.float64)
        scaler = Scaler(zeros, zeros, zeros, unit=1.0, standardized=False, cosine=False)
        return Model(scaler, TrainingState(centers, Lloyd(), cosine=True), self.fitted.kernel)

"""The passes that follow a fit: one to label and score every row, and one for Davies-Bouldin and the profiles."""

import os
import pickle
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import torch
from torch import Tensor

from kmeans_lit.core.evaluate.labelling import evaluate, labelling
from kmeans_lit.core.evaluate.repair import KnownLabels, fill_empty_clusters
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.data.loader import Loader
from kmeans_lit.parallel.distributed import World
from kmeans_lit.progress import tracked
from kmeans_lit.runs.results.column_totals import ColumnTotals, needs_totals
from kmeans_lit.runs.results.outputs import Results, Stage
from kmeans_lit.runs.results.profiling import changes_since
from kmeans_lit.runs.summary import CodeScores, Scores
from kmeans_lit.variants.codebooks import Codebooks

SPOOLED_BYTES = 2**24


def label_and_score(fitter: Fitter, stage: Stage, results: Results) -> dict[str, Any]:
    """Feed the observers of `results`, and return the scores. If the model needs a repair, feed new ones."""
    model, dataset, world, progress = stage.model, stage.dataset, stage.world, stage.progress
    loader = Loader.in_order(dataset, world, model.device, more_cells=fitter.params.code_cells)
    if isinstance(model, Codebooks):
        errors = CodeScores(model, dataset.source, world)
        evaluate(model, tracked("Encoding", loader, progress), [*results.observers(stage), errors])
        return errors.of_labelling()
    with SpooledTemporaryFile(SPOOLED_BYTES, dir=str(stage.folder)) as spool:
        store = _SpooledLabels(spool, world)
        known = KnownLabels(model, store, rule := fitter.label_rule(loader))
        while True:
            scores = Scores(model, dataset.source, world)
            evaluate(model, tracked("Labelling", loader, progress), [*results.observers(stage), scores], known)
            if scores.inertia.lost_precision():
                model.state.use_float64()
                store.clear()
                known = KnownLabels(model, store, rule := fitter.label_rule(loader))
            elif rule is None and (scores.representatives.compute() < 0).any():
                fill_empty_clusters(model, loader, world, known)
            else:
                break
        summary, totals = scores.of_labelling(), ColumnTotals(model, world) if needs_totals(model, dataset) else None
        if model.missing == "mean":  # the summary must see the gaps, which the model then fills
            loader = Loader.in_order(replace(dataset, fill=None), world, model.device)
        entries, stage.measures = scores.of_clusters(
            labelling(model, tracked("Scoring", loader, progress), known), totals
        )
    summary |= entries
    model.sizes = summary["sizes"]
    if model.origin is not None:
        summary["changes"] = changes_since(model.origin, model, stage.measures.radii)
    if dataset.source.labels is not None:
        model.cluster_names = scores.name_clusters()
        summary |= scores.of_agreement(held_out=summary["rows_held_out"] > 0)
    return summary


class _SpooledLabels:
    """A store for `KnownLabels` in a file, so that memory does not grow with the rows."""

    def __init__(self, file: IO[bytes], world: World) -> None:
        self.file, self.world, self.offsets = file, world, dict[int, int]()

    def __contains__(self, place: int) -> bool:
        return place in self.offsets

    def __setitem__(self, place: int, parts: tuple[Tensor, ...]) -> None:
        with self.world.failing_together():
            self.offsets[place] = self.file.seek(0, os.SEEK_END)
            pickle.dump([part.cpu().numpy() for part in parts], self.file)

    def __getitem__(self, place: int) -> list[Tensor]:
        self.file.seek(self.offsets[place])
        return [torch.from_numpy(part) for part in pickle.load(self.file)]

    def clear(self) -> None:
        self.offsets.clear()
        self.file.truncate(0)

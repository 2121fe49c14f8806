"""The passes that follow a fit: one to label and score every row, and one for Davies-Bouldin and the profiles."""

from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any

from kmeans_lit.core.evaluate.labelling import evaluate
from kmeans_lit.core.evaluate.repair import repair
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.data.loader import Loader
from kmeans_lit.progress import tracked
from kmeans_lit.runs.results.column_totals import ColumnTotals, needs_totals
from kmeans_lit.runs.results.outputs import Results, Stage
from kmeans_lit.runs.results.profiling import changes_since
from kmeans_lit.runs.summary import CodeScores, Scores
from kmeans_lit.variants.codebooks.model import Codebooks

SPOOLED_BYTES = 2**24


def label_and_score(fitter: Fitter, stage: Stage, results: Results) -> dict[str, Any]:
    """Feed the observers of `results`, and return the scores. If the model needs a repair, begin again."""
    model, dataset, world, progress = stage.model, stage.dataset, stage.world, stage.progress
    loader = Loader.in_order(dataset, world, model.device)
    if isinstance(model, Codebooks):
        errors = CodeScores(model, dataset.source, world)
        evaluate(model, tracked("Encoding", loader, progress), [*results.observers(stage), errors])
        return errors.of_labelling()
    rule = fitter.label_rule(loader)
    with SpooledTemporaryFile(SPOOLED_BYTES, dir=str(stage.folder)) as spool:
        scores = Scores(model, dataset.source, world, spool)
        evaluate(model, tracked("Labelling", loader, progress), [*results.observers(stage), scores], rule)
        if repair(model, scores.inertia, scores.representatives, loader, world):
            return label_and_score(fitter, stage, results)
        summary, totals = scores.of_labelling(), ColumnTotals(model, world) if needs_totals(model, dataset) else None
        if totals is not None and model.missing == "mean":  # the totals must see the gaps, which the model then fills
            loader = Loader.in_order(replace(dataset, fill=None), world, model.device)
        entries, stage.measures = scores.of_clusters(tracked("Scoring", loader, progress), totals)
    summary |= entries
    model.sizes = summary["sizes"]
    if model.origin is not None:
        summary["changes"] = changes_since(model.origin, model, stage.measures.radii)
    if dataset.source.labels is not None:
        model.cluster_names = scores.name_clusters()
        summary |= scores.of_agreement(held_out=summary["rows_held_out"] > 0)
    return summary

"""The passes that follow a fit: one to label and score every row, and one for Davies-Bouldin."""

from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from kmeans_lit.core.evaluation import evaluate
from kmeans_lit.core.model import Model
from kmeans_lit.core.repair import repair
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.loader import Loader
from kmeans_lit.distributed import World
from kmeans_lit.progress import tracked
from kmeans_lit.runs.label_files import LabelFiles
from kmeans_lit.runs.summary import Scores

SPOOLED_BYTES = 2**24


def label_and_score(model: Model, dataset: Dataset, folder: Path, world: World, progress: bool) -> dict[str, Any]:
    """Write the labels to `folder` and return the scores. If the model needs a repair, begin again."""
    loader = Loader.in_order(dataset, world, model.device)
    with SpooledTemporaryFile(SPOOLED_BYTES, dir=str(folder)) as spool:
        scores, files = Scores(model, dataset.source, world, spool), LabelFiles(folder, model, dataset.shape[0], world)
        evaluate(model, tracked("Labelling", loader, progress), [files, scores])
        if repair(model, scores.inertia, scores.representatives, loader, world):
            return label_and_score(model, dataset, folder, world, progress)
        summary = scores.of_labelling() | scores.of_clusters(tracked("Scoring", loader, progress))
    if dataset.source.labels is not None:
        model.cluster_names = scores.name_clusters()
        summary |= scores.of_agreement(held_out=summary["rows_held_out"] > 0)
    return summary

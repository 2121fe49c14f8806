"""From a fitted model to a run's results. Every process of a job runs this."""

import time
from typing import Any

import lightning

from kmeans_lit.core.model import Model
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.first_read import draw_sample
from kmeans_lit.distributed import World
from kmeans_lit.lightning.trainer import shows_progress
from kmeans_lit.runs import results
from kmeans_lit.runs.checkpointer import Checkpointer
from kmeans_lit.runs.folder import writing_to
from kmeans_lit.runs.labelling import label_and_score


def finish(
    trainer: lightning.Trainer, checkpointer: Checkpointer, model: Model, dataset: Dataset,
    facts: dict[str, Any], began: float, wanted: list[str],
) -> dict[str, Any]:  # fmt: skip
    """Make all results, and publish the `wanted` ones. Return the summary: the scores, and the `facts` of the fit."""
    folder, source, world, progress = checkpointer.folder, dataset.source, World.of(trainer), shows_progress(trainer)
    with folder.staging(world.is_leader) as staging:
        with world.failing_together():
            if world.is_leader:
                folder.stage(results.result_names(source))
        summary = label_and_score(model, dataset, staging, world, progress)
        summary |= facts | {"notes": summary["notes"] + facts["notes"]}
        saved = checkpointer.files.serialize(trainer)
        # The picture's rows depend on the data alone, not on K or the seed.
        sample = draw_sample(dataset, world, 0, progress, results.view_size(dataset.shape[1]))
        with world.failing_together(), writing_to(folder.path):
            if world.is_leader:
                (staging / results.MODEL).write_bytes(saved)
                results.write_centers(staging, model, source)
                results.write_picture(staging, model, dataset, sample, summary)
                summary["seconds"] = round(time.monotonic() - began, 3)
                results.write_summary(staging, model, source, summary, progress)
                folder.publish(wanted)
    return world.broadcast(summary)

"""From a fitted model to a command's results. Every process of a job runs this."""

import json
import time
from dataclasses import replace
from typing import Any

import lightning

from kmeans_lit.core.evaluate.labelling import evaluate
from kmeans_lit.core.model import Model
from kmeans_lit.core.tree import build_tree
from kmeans_lit.data.first_read import draw_sample
from kmeans_lit.io.source import Source
from kmeans_lit.lightning.datamodule import KMeansDataModule
from kmeans_lit.lightning.module import KMeansModule
from kmeans_lit.lightning.trainer import shows_progress
from kmeans_lit.parallel import stopping
from kmeans_lit.parallel.distributed import World
from kmeans_lit.runs.encoding import EncodedData
from kmeans_lit.runs.folder import Folder, writing_to
from kmeans_lit.runs.labelling import label_and_score
from kmeans_lit.runs.results.duplicates import DUPLICATES
from kmeans_lit.runs.results.outputs import SUMMARY, Results, RowIds, Stage
from kmeans_lit.runs.results.plan import omitted_for, remove_earlier, view_size
from kmeans_lit.runs.summary import CodeScores, Scores
from kmeans_lit.runs.training import serialize
from kmeans_lit.variants.codebooks import Codebooks, books_of

NEAREST_NOTE = "The model has size bounds, which hold only for its fit. Each row here has its nearest center."


def finish(
    trainer: lightning.Trainer, module: KMeansModule, data: KMeansDataModule, folder: Folder,
    facts: dict[str, Any], began: float, results: Results,
) -> dict[str, Any]:  # fmt: skip
    """Make and publish the `results` of a fit. Return the summary: the scores, and the `facts` of the fit."""
    world, model = World.of(trainer), module.model.to(trainer.strategy.root_device)
    dataset = data.dataset().as_fitted(model)
    if not isinstance(model, Codebooks) and (omitted := omitted_for(model)):
        results, facts = results.without(omitted), facts | {"omitted": omitted}
    with folder.staging(world.is_leader) as staging:
        with world.failing_together():
            if world.is_leader:
                folder.stage(results.staged)
        stage = Stage(staging, model, dataset, world, shows_progress(trainer))
        scores = label_and_score(module.fitter, stage, results)
        if isinstance(data, EncodedData) and data.held_out:
            apart = _scores_for(model, data.held_out.dataset().source, world)
            evaluate(model, data.val_dataloader(), [apart])
            found = apart.of_labelling()
            scores |= {"rows_held_out": found["rows"], "holdout_inertia": found["inertia"]}
            if isinstance(apart, Scores) and "accuracy" in scores:
                scores |= apart.of_agreement(held_out=False)  # its own rows are not marked as such
        stage.summary = scores | facts | {"notes": scores["notes"] + facts["notes"]}
        if world.is_leader and not (results.finished and list(model.tree) == results.tree):
            model.tree = build_tree(model.state.centers, results.tree, module.fitter.params.seed)
        stage.checkpoint = serialize(trainer)
        for book in books_of(model):  # only more training would need these, and they are several times K x D
            book.forget_training()
        # The picture's rows depend on the data alone, not on K or the seed.
        stage.sample = draw_sample(dataset, world, 0, stage.progress, view_size(dataset.row_cells))
        stage.ids = RowIds.of(dataset.source, scores["representatives"]) if "representatives" in scores else None
        if stage.ids is not None:
            stage.dataset = replace(dataset, source=stage.ids.watching(dataset.source))
        return _deliver(stage, results, folder, began)


def finish_prediction(
    trainer: lightning.Trainer, module: KMeansModule, data: KMeansDataModule, folder: Folder, results: Results
) -> dict[str, Any]:
    """Label `data`, and publish the `results`. Return the summary."""
    model, world = module.model, World.of(trainer)
    dataset = data.dataset(model).as_fitted(model)
    with folder.staging(world.is_leader) as staging:
        if world.is_leader:  # the others may not have been started yet
            folder.stage(results.staged)
        stage = Stage(staging, model, dataset, world, shows_progress(trainer))
        source = dataset.source
        scores = _scores_for(model, source, world)
        module.observers = [*results.observers(stage), scores]
        trainer.test(module, datamodule=data, verbose=False)
        stage.summary = scores.of_labelling()
        notes = (results.finished or stage.summary)["notes"]
        if module.fitter.params.bounded and NEAREST_NOTE not in notes:
            notes.append(NEAREST_NOTE)
            if world.is_leader:
                print(NEAREST_NOTE, flush=True)
        if isinstance(scores, Scores) and "describe" in results.options:
            nearest = scores.representatives.compute().tolist()
            stage.summary["representatives"] = [None if row < 0 else row for row in nearest]
        if isinstance(scores, Scores) and source.labels is not None:
            stage.summary |= scores.of_agreement(held_out=False)
        return _deliver(stage, results, folder)


def _scores_for(model: Model, source: Source, world: World) -> CodeScores | Scores:
    return CodeScores(model, source, world) if isinstance(model, Codebooks) else Scores(model, source, world)


def _deliver(stage: Stage, results: Results, folder: Folder, began: float | None = None) -> dict[str, Any]:
    """Have the leader write and publish, and return the summary."""
    with stage.world.failing_together(), writing_to(folder.path):
        if stage.world.is_leader:
            _write(stage, results, folder, began)
    return stage.world.broadcast(stage.summary)


def _write(stage: Stage, results: Results, folder: Folder, began: float | None) -> None:
    stage.finished = results.finished
    if DUPLICATES in results.kept and folder.is_ours(DUPLICATES):
        stage.marks = folder.path / DUPLICATES
    notes = [note for output in results.made if output.write and (note := output.write(stage))]
    if began is not None:
        stage.summary["seconds"] = round(time.monotonic() - began, 3)
    if results.finished is None:
        notes += remove_earlier(folder, results.names)
    gained = {key: stage.summary[key] for output in results.made for key in output.keys if key in stage.summary}
    summary = (results.finished or stage.summary) | gained
    # A writer's note begins with the name of its file, and goes when that is made again.
    before = [note for note in summary["notes"] if not (results.finished and note.startswith(tuple(results.staged)))]
    stage.summary = summary | {"notes": before + notes, "results": results.settings}
    text = json.dumps(stage.summary, indent=2, ensure_ascii=False, allow_nan=False)
    (stage.folder / SUMMARY).write_text(text + "\n", encoding="utf-8")
    folder.publish(results.names)
    stopping.has_saved = True
    for note in notes:
        if note not in results.told:
            print(note, flush=True)

"""The two commands, from their options to the files in `out`. Every process of a job runs them."""

import math
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import numpy as np

from kmeans_lit.checkpoint import HYPERPARAMETERS, format_1, load_plan
from kmeans_lit.config import PredictConfig, TrainConfig
from kmeans_lit.core.init.start import SEEDINGS
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.tree import tree_counts
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.loader import reporting_lost_workers
from kmeans_lit.data.user_values import checkpoint_named
from kmeans_lit.errors import UserError
from kmeans_lit.gpus import reporting_full_gpu
from kmeans_lit.io.paths import input_stamps
from kmeans_lit.io.remote import locate
from kmeans_lit.io.source import Source
from kmeans_lit.kernels import choose_kernel
from kmeans_lit.lightning.datamodule import KMeansDataModule
from kmeans_lit.lightning.module import KMeansModule
from kmeans_lit.lightning.origin import check_data_options
from kmeans_lit.lightning.processes import Signals, stopping_on_signals
from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning
from kmeans_lit.report.notes import describe_input, dominance_notes, unused_notes
from kmeans_lit.runs import resuming
from kmeans_lit.runs.encoding import EncodedData, open_data
from kmeans_lit.runs.finishing import finish, finish_prediction
from kmeans_lit.runs.folder import removing_if_empty
from kmeans_lit.runs.folder.bucket import folder_at
from kmeans_lit.runs.results.outputs import SUMMARY, Output
from kmeans_lit.runs.results.plan import MODEL, check_results, plan_results, with_earlier_results
from kmeans_lit.runs.results.result_table import own_column
from kmeans_lit.runs.results.sampling import TREE
from kmeans_lit.runs.results.unique_codes import taken_files
from kmeans_lit.runs.summary import check_classes
from kmeans_lit.runs.tracking import CONFIG, log_results, write_config
from kmeans_lit.runs.training import (
    Checkpointer,
    Limits,
    fitting_trainer,
    limit_reached,
    read_checkpoint,
    wants_validation,
)
from kmeans_lit.wording import printable

PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy", "timeout", "precision", "enable_progress_bar")
BYTES_PER_CELL = 190  # of K x D: a command's peak, which comes as it writes the checkpoint and the picture
INHERITED = ("k", "model.distance", "model.levels", "model.parts", "model.balance", "model.min_size", "model.max_size")
NO_STEPS = {"max_steps": 0, "max_epochs": -1}


@quiet_lightning()
@stopping_on_signals()
@reporting_lost_workers()
@reporting_full_gpu("data.batch_size, model.sample_size or k")
def train(config: TrainConfig, opened: dict[str, KMeansDataModule] | None = None) -> dict[str, Any]:
    """Fit, label, score and write a run. Return its summary. A sweep's jobs share their input through `opened`."""
    began, folder = time.monotonic(), folder_at(locate(config.out))
    module = _new_module(config)
    params = module.fitter.params
    config, start = replace(config, k=params.k), module.fitter.model
    module.fills_empty_clusters = False  # our own labelling shows them
    module._needs_encoder = config.encoder is not None  # so that Python refuses raw batches for this model too
    if not config.resume:
        resuming.refuse_used(folder.path, "Add resume=true to go on with it, or choose another out.")
    if config.data.split_seed is None:
        config = replace(config, data=replace(config.data, split_seed=config.seed))
    checkpointer = Checkpointer(folder, config.checkpoint)
    trainer, limits = fitting_trainer(config, checkpointer)
    choose_kernel(config.model.kernel, trainer.strategy.root_device, work=0)
    options = checkpointer.options = resuming.binding_options(config, params)
    finished = resuming.finished_summary(folder.path, options, limits)
    recorded = finished.get("results", {}) if finished else {}
    config = replace(config, results=with_earlier_results(config.results, recorded))
    inherited = list(start.tree) if start and not config.gives("model.tree") else None
    tree = tree_counts(config.model.tree, params.k) or recorded.get(TREE) or inherited or []
    check_results(config.results, params, tree)

    in_sweep, opened = opened is not None, {} if opened is None else opened
    data = _open(config, start, trainer, opened)
    source = data.dataset().source
    held_out, to_label = (data.held_out, data.to_label) if isinstance(data, EncodedData) else (None, None)
    for stopper in trainer.early_stopping_callbacks:
        stopper.monitor = stopper.monitor or ("val_inertia" if held_out or data.config.holdout else "inertia")
    if not (held_out or wants_validation(config, trainer, math.prod(source.features.shape))):
        trainer.limit_val_batches = 0
    check_classes(params, source.classes)
    params.require_room(source.features.shape[1], BYTES_PER_CELL)
    given = [] if config.model.init in SEEDINGS else [locate(config.model.init)]
    folder.protect([*source.files, *given, *taken_files(config.results)])
    plan = partial(plan_results, config.results, params, tree, in_sweep=in_sweep, recorded=recorded)
    results = plan(source)
    checkpoint, missing = resuming.work_left(folder, results.names, bool(finished), options, limits)
    if checkpoint and start is None and (own := _model_of_other_columns(checkpoint, source)):
        _tell("The run goes on with the columns that it began with.", trainer)
        data = _open(config, own, trainer, opened)
        results = plan(data.dataset().source)
    results = results.adding_to(finished, missing)
    if finished and checkpoint and not (results.names or to_label):
        data.trainer = None  # no other process has been started
        stored, dataset = read_checkpoint(checkpoint), data.dataset(checked=True)
        load_plan(stored[type(data).__qualname__], dataset)
        basis = resuming.basis(options, dataset, _saved_module(stored, "auto").model)
        return format_1.upgrade_summary(folder.path, finished) | {"basis": basis}
    if finished:  # a fit of no steps starts the other processes and loads the model
        folder.require_free(results.names)
        unrecorded = replace(config, logger=None, callbacks=None, composed={}, trainer=config.trainer | NO_STEPS)
        trainer, _ = fitting_trainer(unrecorded, checkpointer)
    elif checkpoint:
        _tell(f"Resuming from {checkpoint.name}.", trainer)
    # Lightning makes the logs' folder before the input is checked. A refused input must not leave it behind.
    with folder.keeping_logs(), removing_if_empty(folder.local / "logs" / "version_0"):
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    facts = _facts(trainer, module, data, limits, options)
    results = replace(results, told=data.told)
    if to_label:  # the results of each row are for these other rows
        per_row = plan_results(config.results, params, tree, to_label.dataset().source, fitted=False)
        of_the_fit = results.without([output.names[0] for output in results.outputs if output.optional])
        of_the_fit = replace(of_the_fit, kept=(results.kept | set(per_row.names)) - {SUMMARY})
        summary = finished
        if summary is None or MODEL in of_the_fit.names:
            summary = finish(trainer, module, data, folder, facts, began, of_the_fit)
        summary = finish_prediction(trainer, module, to_label, folder, replace(per_row, finished=summary))
    else:
        summary = finish(trainer, module, data, folder, facts, began, results)
    log_results(trainer, summary, config.score, folder)
    data.told.update(summary["notes"])
    return format_1.upgrade_summary(folder.path, summary) | {"basis": facts["basis"]}


def _facts(
    trainer: lightning.Trainer, module: KMeansModule, data: KMeansDataModule, limits: Limits, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the summary's entries on the fit itself, and print its notes."""
    model, source = module.model, data.dataset().source
    notes = [] if model.scaler.standardized else dominance_notes(model.scaler.deviation.numpy(), source.columns)
    notes = unused_notes(source) + notes
    _tell("\n".join(printable(note) for note in notes if note not in data.told), trainer)
    return {
        **({} if model.preparation is None else {"preparation": model.preparation.stored()}),
        "notes": notes,
        "seed": options["seed"],
        "epochs": model.state.passes,
        "stopped": model.state.stopped or limit_reached(trainer, model.state.passes, limits),
        "limits": limits,
        "options": options,
        "basis": resuming.basis(options, data.dataset(checked=True), model),
    }


@quiet_lightning()
@stopping_on_signals()
@reporting_lost_workers()
@reporting_full_gpu("results.nearest")
def predict(config: PredictConfig) -> dict[str, Any]:
    """Label new rows with a saved model. Return the summary."""
    folder = folder_at(locate(config.out))
    if config.ckpt is None:
        raise UserError("Name the model to predict with, as in ckpt=runs/a/model.ckpt.")
    if config.data.scale != "none" or config.data.holdout or config.data.categories or config.data.log:
        raise UserError(
            "predict takes the scaling from the checkpoint, with data.categories and data.log, and holds no rows out. "
            "Leave those options out."
        )
    resuming.refuse_used(folder.path, "Choose another out.")
    trainer = make_trainer({name: config.trainer[name] for name in PLACEMENT if name in config.trainer}, [Signals()])
    choose_kernel(config.kernel, device := trainer.strategy.root_device, work=0)
    module = _earlier_module(saved := locate(config.ckpt), config, config.kernel)
    params, tree = module.fitter.params, list(module.model.tree)
    check_results(config.results, params, tree)
    model, data = module.model.to(device), open_data(config, trainer)
    data.trainer = trainer
    source = data.dataset(model).as_fitted(model).source
    check_classes(params, source.classes)
    _tell(describe_input(source, model.preparation), trainer)
    folder.protect([*source.files, saved, *taken_files(config.results)])
    results = plan_results(config.results, params, tree, source, fitted=False)
    if config.composed:
        results.outputs.append(Output([CONFIG], write=partial(write_config, config)))
    folder.require_free(results.names)
    return finish_prediction(trainer, module, data, folder, results)


def _new_module(config: TrainConfig) -> KMeansModule:
    """An earlier model in `model.init` settles the options that were not given."""
    arguments: dict[str, Any] = asdict(config.model) | {"k": config.k, "seed": config.seed}
    if (path := checkpoint_named(config.model.init)) is not None:
        arguments["init"] = _earlier_module(path, config, "auto")
        before = arguments["init"].fitter.params
        for key in INHERITED:
            name = key.removeprefix("model.")
            if not config.gives(key) and arguments[name] == getattr(Hyperparameters, name):
                arguments[name] = getattr(before, name)
            elif name in ("levels", "parts") and arguments[name] is None and getattr(before, name):
                raise UserError(f"The model in model.init has {key}={getattr(before, name)}. Leave {key}=null out.")
        before.min_size = before.max_size = None  # or the module would put them in place of a null that was given
    del arguments["tree"]  # which is built after the fit
    return KMeansModule(**arguments)


def _earlier_module(path: Path, config: TrainConfig | PredictConfig, kernel: str) -> KMeansModule:
    """Load a model that will take the command's rows. What the command says of them is obeyed, or refused."""
    checkpoint = read_checkpoint(path)
    module = _saved_module(checkpoint, kernel)
    if (encoder := checkpoint.get("options", {}).get("model.encoder")) and not config.encoder:
        raise UserError(
            f"{path} was fitted to the features of {encoder}, which it does not hold. Give model.encoder again, "
            "or model.encoder._target_=torch.nn.Identity for rows that are such features already."
        )
    if config.gives("data.scale") and config.data.scale == "none" and module.model.scaler.standardized:
        raise UserError(f"{path} was fitted to scaled rows, and keeps its scaling. Leave data.scale=none out.")
    if config.gives("data.missing"):
        module.model.missing = config.data.missing
    return module


def _saved_module(checkpoint: dict[str, Any], kernel: str) -> KMeansModule:
    stored = {name: value for name, value in checkpoint["hyper_parameters"].items() if name in HYPERPARAMETERS}
    stored["kernel"] = kernel
    module = KMeansModule(**stored)
    module.load_state_dict(checkpoint["state_dict"])
    return module


def _model_of_other_columns(checkpoint: Path, source: Source) -> Model | None:
    """Return the saved model if it has other columns than `source`, as after a new release or results.describe."""
    model = _saved_module(read_checkpoint(checkpoint), "auto").fitter.model if source.own else None
    return model if model and model.columns not in (None, source.columns) else None


def _open(
    config: TrainConfig, start: Model | None, trainer: lightning.Trainer, opened: dict[str, KMeansDataModule]
) -> KMeansDataModule:
    """Open the input, for the model that the fit may `start` from, or return that of the job before."""
    rows = config.data, config.datamodule, config.encoder, input_stamps(config.data)
    key = repr((rows, config.results.describe, config.results.keep_by, start and (config.model.init, start.columns)))
    if key not in opened:
        opened.clear()
        data = open_data(config, trainer)
        data.trainer, data.default_model, data.keeps_rows = trainer, start, True
        if start is not None and start.origin is not None:
            check_data_options(start, config.data)
            _tell(f"Starting from the {start.k} clusters, the columns and the scaling of model.init.", trainer)
        if start is None and (others := _other_features(config, data.dataset())):
            data = open_data(replace(config, data=replace(config.data, columns=others)), trainer)
            data.trainer, data.keeps_rows = trainer, True
        dataset = data.dataset()
        _tell(describe_input(dataset.source, dataset.preparation), trainer)
        opened[key] = data
    return opened[key]


def _other_features(config: TrainConfig, dataset: Dataset) -> list[str] | None:
    """Return the other features, if the column of results.describe or of results.keep_by became one unasked."""
    options = {"results.describe": config.results.describe, "results.keep_by": config.results.keep_by}
    taken = {own_column(name, given, dataset.source) for name, given in options.items() if given is not None}
    names = dataset.preparation.names if dataset.preparation else dataset.source.columns or []
    others = [name for name in names if name not in taken or name in np.atleast_1d(config.data.categories)]
    return others if others != names and not config.data.columns else None


def _tell(text: str, trainer: lightning.Trainer) -> None:
    if text and trainer.is_global_zero:
        print(text, flush=True)

"""The two commands, from their options to the files in `out`. Every process of a job runs them."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import lightning

from kmeans_lit.checkpoint import format_1, load_plan
from kmeans_lit.config import PredictConfig, TrainConfig
from kmeans_lit.core.init.start import SEEDINGS
from kmeans_lit.core.model import Model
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
from kmeans_lit.runs.finishing import finish, finish_prediction
from kmeans_lit.runs.folder import Folder
from kmeans_lit.runs.folder.bucket import folder_at
from kmeans_lit.runs.results.plan import check_results, plan_results
from kmeans_lit.runs.summary import check_classes
from kmeans_lit.runs.training import Checkpointer, fitting_trainer, limit_reached, read_checkpoint, tidy_logs
from kmeans_lit.wording import printable

PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy", "timeout", "enable_progress_bar")
BYTES_PER_CELL = 190  # of K x D: a command's peak, which comes as it writes the checkpoint and the picture
NO_STEPS = {"max_steps": 0, "max_epochs": -1}


@quiet_lightning()
@stopping_on_signals()
@reporting_lost_workers()
@reporting_full_gpu("data.batch_size, model.sample_size or k")
def train(config: TrainConfig, opened: dict[str, KMeansDataModule] | None = None) -> dict[str, Any]:
    """Fit, label, score and write a run. Return its summary. A sweep's jobs share their input through `opened`."""
    began, folder = time.monotonic(), _folder(config.out)
    arguments = asdict(config.model)
    if (earlier := checkpoint_named(config.model.init)) is not None:
        arguments["init"] = _saved_module(earlier, "auto")
    # The default cannot be told from a k that was given, so it yields to an earlier model's. A sweep names jobs by it.
    k = None if config.k == TrainConfig.k and opened is None else config.k
    module = KMeansModule(k, seed=config.seed, **arguments)
    check_results(config.results, params := module.fitter.params)
    config, start = replace(config, k=params.k), module.fitter.model
    module.fills_empty_clusters = False  # our own labelling shows them
    if not config.resume:
        resuming.refuse_used(folder.path, "Add resume=true to go on with it, or choose another out.")
    if config.data.split_seed is None:
        config = replace(config, data=replace(config.data, split_seed=config.seed))
    checkpointer = Checkpointer(folder, config.checkpoint)
    trainer, limits = fitting_trainer(config, checkpointer)
    choose_kernel(config.model.kernel, trainer.strategy.root_device, work=0)

    opened = {} if opened is None else opened
    data = _open(config, start, trainer, opened)
    source = data.dataset().source
    check_classes(params, source.classes)
    params.require_room(source.features.shape[1], BYTES_PER_CELL)
    options = checkpointer.options = resuming.binding_options(config, params)
    folder.protect([*source.files, *([] if config.model.init in SEEDINGS else [locate(config.model.init)])])
    results = plan_results(config.results, params, source)
    finished, checkpoint, missing = resuming.work_left(folder, results.names, options, limits)
    results = results.adding_to(finished, missing)
    if checkpoint and start is None and (own := _model_of_other_columns(checkpoint, source)):
        _tell("The run goes on with the columns that it began with.", trainer)
        data = _open(config, own, trainer, opened)
        source = data.dataset().source
    if finished and checkpoint and not results.names:
        data.trainer = None  # no other process has been started
        load_plan(read_checkpoint(checkpoint)[type(data).__qualname__], data.dataset(checked=True))
        return format_1.upgrade_summary(folder.path, finished) | {"basis": resuming.basis(options, data.dataset())}
    if finished:  # a fit of no steps starts the other processes and loads the model
        folder.require_free(results.names)
        trainer, _ = fitting_trainer(replace(config, logger="none", trainer=config.trainer | NO_STEPS), checkpointer)
    with tidy_logs(trainer), folder.keeping_logs():
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)

    model = module.model.to(trainer.strategy.root_device)
    dataset = data.dataset().as_fitted(model)
    notes = [] if model.scaler.standardized else dominance_notes(model.scaler.deviation.numpy(), source.columns)
    notes = unused_notes(source) + notes
    _tell("\n".join(printable(note) for note in notes if note not in data.told), trainer)
    facts = {
        **({} if model.preparation is None else {"preparation": model.preparation.stored()}),
        "notes": notes,
        "seed": config.seed,
        "epochs": model.state.passes,
        "stopped": model.state.stopped or limit_reached(trainer, model.state.passes, limits),
        "limits": limits,
        "options": options,
        "basis": resuming.basis(options, dataset),
    }
    summary = finish(trainer, checkpointer, module.fitter, dataset, facts, began, replace(results, told=data.told))
    data.told.update(summary["notes"])
    return format_1.upgrade_summary(folder.path, summary) | {"basis": facts["basis"]}


@quiet_lightning()
@stopping_on_signals()
@reporting_lost_workers()
@reporting_full_gpu("results.nearest")
def predict(config: PredictConfig) -> dict[str, Any]:
    """Label new rows with a saved model. Return the summary."""
    folder = _folder(config.out)
    if config.ckpt is None:
        raise UserError("Name the model to predict with, as in ckpt=runs/a/model.ckpt.")
    if config.data.scale != "none" or config.data.holdout or config.data.categories or config.data.log:
        raise UserError(
            "predict takes the scaling from the checkpoint, with data.categories and data.log, and holds no rows out. "
            "Leave those options out."
        )
    resuming.refuse_used(folder.path, "Choose another out.")
    trainer = make_trainer({name: config.trainer[name] for name in PLACEMENT if name in config.trainer}, [Signals()])
    device = trainer.strategy.root_device
    choose_kernel(config.kernel, device, work=0)
    module = _saved_module(saved := locate(config.ckpt), config.kernel)
    model, data = module.model.to(device), KMeansDataModule(**asdict(config.data))
    check_results(config.results, params := module.fitter.params)
    data.trainer = trainer
    source = data.dataset(model).as_fitted(model).source
    check_classes(params, source.classes)
    _tell(describe_input(source, model.preparation), trainer)
    folder.protect([*source.files, saved])
    results = plan_results(config.results, params, source, fitted=False)
    folder.require_free(results.names)
    return finish_prediction(trainer, module, data, folder, results)


def _saved_module(path: Path, kernel: str) -> KMeansModule:
    checkpoint = read_checkpoint(path)
    module = KMeansModule(**checkpoint["hyper_parameters"] | {"kernel": kernel})
    module.load_state_dict(checkpoint["state_dict"])
    return module


def _model_of_other_columns(checkpoint: Path, source: Source) -> Model | None:
    """Return the saved model if it has other columns than `source`, as when an earlier release began the run."""
    model = _saved_module(checkpoint, "auto").fitter.model if source.own else None
    return model if model and model.preparation is None and model.columns not in (None, source.columns) else None


def _folder(out: str | None) -> Folder:
    if not out:
        raise UserError("Name the folder for the results, as in out=runs/a.")
    return folder_at(locate(out))


def _open(
    config: TrainConfig, start: Model | None, trainer: lightning.Trainer, opened: dict[str, KMeansDataModule]
) -> KMeansDataModule:
    """Open the input, for the model that the fit may `start` from, or return that of the job before."""
    key = repr((config.data, input_stamps(config.data), start and (config.model.init, start.columns)))
    if key not in opened:
        opened.clear()
        data = KMeansDataModule(**asdict(config.data))
        data.trainer, data.default_model, data.keeps_rows = trainer, start, True
        if start is not None and start.origin is not None:
            check_data_options(start, config.data)
            _tell(f"Starting from the {start.k} clusters, the columns and the scaling of model.init.", trainer)
        dataset = data.dataset()
        _tell(describe_input(dataset.source, dataset.preparation), trainer)
        opened[key] = data
    return opened[key]


def _tell(text: str, trainer: lightning.Trainer) -> None:
    if text and trainer.is_global_zero:
        print(text, flush=True)

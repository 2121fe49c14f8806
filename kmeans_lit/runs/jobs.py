"""The two commands, from their options to the files in `out`. Every process of a job runs them."""

import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import lightning

from kmeans_lit.checkpoint import load_plan
from kmeans_lit.config import PredictConfig, TrainConfig
from kmeans_lit.core.evaluation import evaluate
from kmeans_lit.core.model import Model
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.first_read import draw_sample
from kmeans_lit.data.loader import Loader
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError, require_choice, require_whole
from kmeans_lit.io.stamps import input_stamps
from kmeans_lit.kernels import choose_kernel
from kmeans_lit.lightning.datamodule import KMeansDataModule
from kmeans_lit.lightning.module import KMeansModule
from kmeans_lit.lightning.signals import Signals, stopping_on_signals
from kmeans_lit.lightning.trainer import (
    check_trainer,
    make_logger,
    make_timer,
    make_trainer,
    quiet_lightning,
    shows_progress,
)
from kmeans_lit.progress import tracked
from kmeans_lit.report.inputs import describe_input, dominance_notes
from kmeans_lit.report.wording import printable
from kmeans_lit.runs import results, resuming
from kmeans_lit.runs.checkpoints import Checkpointer, read_checkpoint
from kmeans_lit.runs.folder import staging, working_in, writing_to
from kmeans_lit.runs.label_files import LabelFiles
from kmeans_lit.runs.scores import Scores, check_classes

LLOYD_EPOCHS = 300  # scikit-learn's limit
PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy", "enable_progress_bar")
SPOOLED_BYTES = 2**24


@quiet_lightning()
@stopping_on_signals()
def train(config: TrainConfig, opened: dict[str, KMeansDataModule] | None = None) -> dict[str, Any]:
    """Fit, label, score and write a run. Return its summary. A sweep's jobs share their input through `opened`."""
    began, out = time.monotonic(), _folder(config.out)
    module = KMeansModule(config.k, seed=config.seed, **asdict(config.model))
    if not config.resume:
        resuming.refuse_used(out, "Add resume=true to go on with it, or choose another out.")
    if config.data.split_seed is None:
        config = replace(config, data=replace(config.data, split_seed=config.seed))
    checkpointer = Checkpointer(out, config.checkpoint)
    trainer, limits = _fitting_trainer(config, out, checkpointer)
    check_trainer(trainer)
    choose_kernel(config.model.kernel, trainer.strategy.root_device, work=0)

    data = _open(config, trainer, {} if opened is None else opened)
    source = data.dataset().source
    check_classes(config.k, source.classes)
    options = checkpointer.options = resuming.binding_options(config, module.fitter.params, source.fingerprint())
    if finished := resuming.finished_summary(out, options, limits):
        data.trainer = None  # no other process has been started
        load_plan(read_checkpoint(out / "model.ckpt")[type(data).__qualname__], data.dataset(checked=True))
        return finished
    checkpoint = resuming.newest_checkpoint(out, options, limits)
    with working_in(out):
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)

    world, progress, dataset = World.of(trainer), shows_progress(trainer), data.dataset()
    model = module.model.to(trainer.strategy.root_device)
    notes = [] if model.scaler.standardized else dominance_notes(model.scaler.deviation.numpy(), source.columns)
    _tell("".join(map(printable, notes)), trainer)
    with staging(out, world.is_leader) as folder:
        summary = _label_and_score(model, dataset, folder, world, progress)
        summary |= {
            "notes": summary["notes"] + notes,
            "seed": config.seed,
            "epochs": model.state.passes,
            "stopped": model.state.stopped or _limit_reached(trainer, model.state.passes, limits),
            "limits": limits,
            "options": options,
            "basis": resuming.basis(options, source.columns),
        }
        checkpointer.files.save(trainer, folder / "model.ckpt")
        # The picture's rows depend on the data alone, not on K or the seed.
        sample, _ = draw_sample(dataset, world, 0, progress, results.view_size(dataset.shape[1]))
        with world.failing_together(), writing_to(out):
            if world.is_leader:
                results.write_centers(folder, model, source)
                results.write_picture(folder, model, dataset, sample, summary)
                summary["seconds"] = round(time.monotonic() - began, 3)
                results.write_summary(folder, model, source, summary, progress)
    return world.broadcast(summary)


@quiet_lightning()
@stopping_on_signals()
def predict(config: PredictConfig) -> dict[str, Any]:
    """Label new rows with a saved model. Return the summary."""
    out = _folder(config.out)
    if config.ckpt is None:
        raise UserError("Name the model to predict with, as in ckpt=runs/a/model.ckpt.")
    if config.data.scale != "none" or config.data.holdout:
        raise UserError("predict takes the scaling from the checkpoint and holds no rows out. Leave those options out.")
    resuming.refuse_used(out, "Choose another out.")
    trainer = make_trainer({name: config.trainer[name] for name in PLACEMENT if name in config.trainer}, [Signals()])
    world, device = World.of(trainer), trainer.strategy.root_device
    choose_kernel(config.kernel, device, work=0)
    checkpoint = read_checkpoint(Path(config.ckpt).expanduser())
    module = KMeansModule(**checkpoint["hyper_parameters"] | {"kernel": config.kernel})
    module.load_state_dict(checkpoint["state_dict"])
    model, data = module.model.to(device), KMeansDataModule(**asdict(config.data))
    data.trainer = trainer
    source = data.dataset(model).as_fitted(model).source
    check_classes(model.k, source.classes)
    _tell(describe_input(source), trainer)

    with staging(out, world.is_leader) as folder:
        scores = Scores(model, source, world)
        module.sinks = LabelFiles(folder, model, source.features.shape[0], world), scores
        trainer.test(module, datamodule=data, verbose=False)
        summary = scores.of_labelling() | ({} if source.labels is None else scores.of_agreement(held_out=False))
        with world.failing_together(), writing_to(out):
            if world.is_leader:
                results.write_summary(folder, model, source, summary, shows_progress(trainer))
    return summary


def _label_and_score(model: Model, dataset: Dataset, folder: Path, world: World, progress: bool) -> dict[str, Any]:
    loader = Loader.in_order(dataset, world, model.device)
    with SpooledTemporaryFile(SPOOLED_BYTES, dir=str(folder)) as spool:
        scores = Scores(model, dataset.source, world, spool)
        files = LabelFiles(folder, model, dataset.shape[0], world)
        evaluate(model, tracked("Labelling", loader, progress), [files, scores])
        summary = scores.of_labelling() | scores.of_clusters(tracked("Scoring", loader, progress))
    if dataset.source.labels is not None:
        model.cluster_names = scores.name_clusters()
        summary |= scores.of_agreement(held_out=summary["rows_held_out"] > 0)
    return summary


def _folder(out: str | None) -> Path:
    if not out:
        raise UserError("Name the folder for the results, as in out=runs/a.")
    return Path(out).expanduser()


def _fitting_trainer(
    config: TrainConfig, out: Path, checkpointer: Checkpointer
) -> tuple[lightning.Trainer, dict[str, float | None]]:
    """Return the Trainer, and its limits by name."""
    options = {name: value for name, value in config.trainer.items() if value is not None}
    require_choice("trainer.strategy", options.get("strategy", "auto"), ("auto", "ddp"))
    if options.setdefault("max_epochs", LLOYD_EPOCHS if config.model.algorithm == "lloyd" else -1) != -1:
        require_whole("trainer.max_epochs", options["max_epochs"], 1)
    # The timer comes first, so that the checkpointer learns within the step that time is up.
    timer = make_timer(options.pop("max_time", None))
    callbacks = [*([timer] if timer else []), Signals(), checkpointer]
    logger = make_logger(config.logger, out)
    trainer = make_trainer(options, callbacks, logger=logger, plugins=[checkpointer.files], default_root_dir=out)
    counts = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
    limits: dict[str, float | None] = {name: None if count == -1 else count for name, count in counts.items()}
    return trainer, limits | {"max_time": timer.time_remaining() if timer else None}


def _limit_reached(trainer: lightning.Trainer, passes: int, limits: dict[str, float | None]) -> str:
    if trainer.global_step >= (limits["max_steps"] or math.inf):
        return "max_steps"
    return "max_epochs" if passes >= (limits["max_epochs"] or math.inf) or limits["max_time"] is None else "max_time"


def _open(config: TrainConfig, trainer: lightning.Trainer, opened: dict[str, KMeansDataModule]) -> KMeansDataModule:
    """Open the input, or return that of the job before."""
    key = repr((config.data, input_stamps(config.data)))
    if key not in opened:
        opened.clear()
        data = KMeansDataModule(**asdict(config.data))
        data.trainer = trainer
        _tell(describe_input(data.dataset().source), trainer)
        opened[key] = data
    return opened[key]


def _tell(text: str, trainer: lightning.Trainer) -> None:
    if text and trainer.is_global_zero:
        print(text, flush=True)

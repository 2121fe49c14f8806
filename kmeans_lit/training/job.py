"""The two commands, from their options to the files in `out`. Every process of a job runs them."""

import json
import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import lightning
import numpy as np

from kmeans_lit.config import DataConfig, PredictConfig, TrainConfig
from kmeans_lit.data.datamodule import KMeansDataModule
from kmeans_lit.distributed import World
from kmeans_lit.errors import UserError, require_choice, require_whole
from kmeans_lit.io.stamps import input_stamps
from kmeans_lit.kernels import choose_kernel
from kmeans_lit.module import KMeansModule, check_trainer
from kmeans_lit.report.clusters import write_clusters
from kmeans_lit.report.inputs import describe_input
from kmeans_lit.report.tables import write_centers_csv, write_labels_csv
from kmeans_lit.report.text import printable
from kmeans_lit.training import resuming
from kmeans_lit.training import summary as entries
from kmeans_lit.training.checkpoints import Checkpointer, read_checkpoint
from kmeans_lit.training.files import SUMMARY, publish, staging, working_in, writing_to
from kmeans_lit.training.labelling import Labeller, check_classes, read_back
from kmeans_lit.training.signals import Signals, stopping_on_signals
from kmeans_lit.training.trainer import make_logger, make_timer, make_trainer, quiet_lightning

LLOYD_EPOCHS = 300  # scikit-learn's limit
PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy", "enable_progress_bar")
BASIS = ("data", "data.columns", "data.weight", "data.scale", "data.missing", "data.holdout", "model.distance")


@quiet_lightning()
@stopping_on_signals()
def train(config: TrainConfig) -> dict[str, Any]:
    """Fit, label, score and write a run. Return its summary."""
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

    data = _open(config.data, trainer)
    check_classes(config.k, data.source.classes)
    options = checkpointer.options = resuming.binding_options(config, module.settings, data.source.fingerprint)
    if finished := resuming.finished_summary(out, options, limits):
        data.require_same_rows(read_checkpoint(out / "model.ckpt")[type(data).__qualname__])
        return finished
    checkpoint = resuming.newest_checkpoint(out, options, limits)
    with working_in(out):
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)

    world, model, notes = World.of(trainer), module.model, entries.dominance_note(data)
    _tell("".join(map(printable, notes)), trainer)
    with staging(out, world.is_leader) as folder:
        results = Labeller(module, data, folder).run(_labelling_trainer(config.trainer), davies_bouldin=True)
        summary = entries.describe_labelling(results, data) | entries.describe_clusters(results)
        if data.source.labels is not None:
            model.cluster_names = entries.name_clusters(results, data.source.classes)
            summary |= entries.describe_agreement(results, data.source.classes, model.cluster_names)
        summary |= {
            "notes": summary["notes"] + notes,
            "seed": config.seed,
            "epochs": model.fit.passes,
            "stopped": model.fit.stopped or _limit_reached(trainer, model.fit.passes, limits),
            "limits": limits,
            "options": options,
            "basis": _basis(options, data),
        }
        checkpointer.files.save(trainer, folder / "model.ckpt")
        sample = entries.draw_view_sample(data)
        with world.failing_together(), writing_to(out):
            if world.is_leader:
                view, silhouette = entries.view_run(model, data, sample, results["representatives"].view(-1))
                seconds = round(time.monotonic() - began, 3)
                summary |= {"silhouette": silhouette, "silhouette_rows": len(sample), "seconds": seconds}
                _write_centers(folder, data, view.centers, model.cluster_names)
                write_clusters(folder, view, summary)
                _write_results(folder, data, summary, model.cluster_names)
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
    trainer = _labelling_trainer(config.trainer)
    choose_kernel(config.kernel, trainer.strategy.root_device, work=0)
    checkpoint = read_checkpoint(Path(config.ckpt).expanduser())
    module = KMeansModule(**checkpoint["hyper_parameters"] | {"kernel": config.kernel})
    module.load_state_dict(checkpoint["state_dict"])
    names, data = module.model.cluster_names, KMeansDataModule(**asdict(config.data))
    data.show_progress = trainer.progress_bar_callback is not None and trainer.is_global_zero
    assert module.schema is not None
    data.expect(module.schema)
    check_classes(module.settings.k, data.source.classes)
    _tell(describe_input(data.source), trainer)

    with staging(out, trainer.is_global_zero) as folder:
        results = Labeller(module, data, folder).run(trainer, davies_bouldin=False)
        summary = entries.describe_labelling(results, data)
        if data.source.labels is not None:
            summary |= entries.describe_agreement(results, data.source.classes, names)
        with World.of(trainer).failing_together(), writing_to(out):
            if trainer.is_global_zero:
                _write_results(folder, data, summary, names)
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


def _labelling_trainer(options: dict[str, Any]) -> lightning.Trainer:
    return make_trainer({name: options[name] for name in PLACEMENT if name in options}, [Signals()])


def _limit_reached(trainer: lightning.Trainer, passes: int, limits: dict[str, float | None]) -> str:
    if trainer.global_step >= (limits["max_steps"] or math.inf):
        return "max_steps"
    return "max_epochs" if passes >= (limits["max_epochs"] or math.inf) or limits["max_time"] is None else "max_time"


_opened: dict[str, KMeansDataModule] = {}


def _open(config: DataConfig, trainer: lightning.Trainer) -> KMeansDataModule:
    """Open the input, or return that of the job before: a sweep parses and surveys it once."""
    key = repr((config, input_stamps(config)))
    if key not in _opened:
        _opened.clear()
        data = KMeansDataModule(**asdict(config))
        data.show_progress = trainer.progress_bar_callback is not None and trainer.is_global_zero
        _tell(describe_input(data.source), trainer)
        _opened[key] = data
    return _opened[key]


def _tell(text: str, trainer: lightning.Trainer) -> None:
    if text and trainer.is_global_zero:
        print(text, flush=True)


def _basis(options: dict[str, Any], data: KMeansDataModule) -> dict[str, Any]:
    """Return what must be equal for the scores of two jobs to be comparable."""
    basis = {name.rpartition(".")[2]: options[name] for name in BASIS} | {"columns": data.source.columns}
    return basis | {"split_seed": options["data.split_seed"] if options["data.holdout"] else None}


def _write_centers(folder: Path, data: KMeansDataModule, centers: np.ndarray, names: Any) -> None:
    np.save(folder / "centers.npy", centers)
    if data.source.carried is not None:
        # Where float32 holds them exactly it prints 5.006, and float64 5.00600004196167.
        short = centers.astype(np.float32) if abs(centers).max() < np.finfo(np.float32).max else centers
        write_centers_csv(
            folder / "centers.csv", short if (short == centers).all() else centers, data.source.columns, names
        )


def _write_results(folder: Path, data: KMeansDataModule, summary: dict[str, Any], names: Any) -> None:
    if data.source.carried is not None:
        write_labels_csv(folder / "labels.csv", data.source, read_back(folder, data.show_progress), names)
    text = json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False)
    (folder / SUMMARY).write_text(text + "\n", encoding="utf-8")
    publish(folder)

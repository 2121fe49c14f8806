"""Decide what a folder that already holds a run means for a new command."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from kmeans_lit.checkpoint import format_1
from kmeans_lit.config import TrainConfig, is_url
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.errors import StoreError, UserError, redacted
from kmeans_lit.runs.folder import Folder
from kmeans_lit.runs.results.outputs import SUMMARY
from kmeans_lit.runs.results.plan import MODEL
from kmeans_lit.runs.training import CHECKPOINT, Limits, read_checkpoint, saved_in

# These do not change the centers.
FREE_OPTIONS = (
    "data.name", "data.path", "data.workers", "data.cache_dir", "data.cache_gb", "model.kernel", "model.tree",
)  # fmt: skip
BASIS = (
    "data.columns", "data.weight", "data.scale", "data.categories", "data.log", "data.missing", "data.holdout",
    "model.distance",
)  # fmt: skip


def binding_options(config: TrainConfig, params: Hyperparameters) -> dict[str, Any]:
    """Return what must stay the same for a run to go on."""
    options: dict[str, Any] = {"k": config.k, "seed": config.seed}
    for group in ("data", "model"):
        options |= {f"{group}.{name}": value for name, value in asdict(getattr(config, group)).items()}
    for name in ("data.label", "data.weight"):
        if str(options[name]).lower().endswith(".npy") or is_url(options[name]):
            options[name] = "a file"  # which may move, since the digest covers its contents
    if is_url(options["data.ids"]):
        options["data.ids"] = redacted(options["data.ids"])
    for name, usual in {"data.encoding": "utf-8", "data.summary_rows": "ask"}.items():
        options[name] = options[name] or usual
    if config.encoder:  # only its name, for messages: the digest covers what it makes of the rows
        options["model.encoder"] = str(config.encoder.get("_target_"))
    options["model.tol"] = params.tol
    if isinstance(params.init, Tensor):
        options["model.init"] = "centers " + hashlib.sha256(params.init.numpy().tobytes()).hexdigest()[:12]
    return json.loads(json.dumps({name: value for name, value in options.items() if name not in FREE_OPTIONS}))


def basis(options: dict[str, Any], dataset: Dataset, model: Model) -> dict[str, Any]:
    """Return what must be equal for the scores of two jobs to be comparable."""
    shared = {name.rpartition(".")[2]: options[name] for name in BASIS} | {"data": dataset.digest}
    shared["columns"] = dataset.source.columns
    scaler, survey = model.scaler, dataset.survey
    if scaler.standardized and survey and not scaler.deviation.allclose(survey.deviation, atol=0):
        shared["scaling"] = "an earlier release's"  # which gave a rare flag more weight
    return shared | {"split_seed": options["data.split_seed"] if options["data.holdout"] else None}


def refuse_used(out: Path, mend: str) -> None:
    if saved_in(out) or (out / SUMMARY).exists() or (out / MODEL).exists():
        raise UserError(f"{out} already holds a run. {mend}")


def work_left(
    folder: Folder, names: list[str], finished: bool, options: dict[str, Any], limits: Limits
) -> tuple[Path | None, list[str]]:
    """Return the checkpoint to start from, and which results are to be written."""
    out = folder.path
    checkpoint = out / MODEL if finished else _newest_checkpoint(out, options, limits)
    present = set(folder.present(names) if finished else [])
    wanted = [name for name in names if name not in present]
    if wanted and checkpoint and not folder.has_ledger:
        _adopt_run(folder, names)
    folder.require_free(wanted if finished else [*wanted, CHECKPOINT.format(0)])
    return checkpoint, wanted


def finished_summary(out: Path, options: dict[str, Any], limits: Limits) -> dict[str, Any] | None:
    """Return the summary of a run that needs no more training."""
    if not (out / SUMMARY).exists():
        return None
    stored = (out / SUMMARY).read_bytes()
    try:
        summary = json.loads(stored)
        before, old_limits, reason = summary["options"], summary["limits"], summary["stopped"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{out / SUMMARY} is not the summary of a training run. Choose another out.") from None
    _require_same(before, options, out)
    rose = reason in limits and (limits[reason] is None or limits[reason] > old_limits[reason])
    return None if rose or not (out / MODEL).exists() else summary


def _newest_checkpoint(out: Path, options: dict[str, Any], limits: Limits) -> Path | None:
    saved = saved_in(out) or [path for path in [out / MODEL] if path.exists()]
    if not saved:
        return None
    try:
        checkpoint = read_checkpoint(saved[-1])
    except StoreError:  # which says nothing against the checkpoint
        raise
    except UserError as error:
        fallback = f"go on from {saved[-2].name}" if len(saved) > 1 else "start afresh"
        raise UserError(f"{error} Delete it to {fallback}.") from None
    _require_same(checkpoint.get("options", {}), options, out)
    if checkpoint["epoch"] > (limits["max_epochs"] or checkpoint["epoch"]):
        raise UserError(f"Cannot resume {out}, which has made {checkpoint['epoch']} epochs. Raise trainer.max_epochs.")
    return saved[-1]


def _adopt_run(folder: Folder, names: list[str]) -> None:
    """Count the files of a run that has no ledger as ours, if its summary or its model shows that it is a run."""
    out = folder.path
    folder.adopt(file.relative_to(out).as_posix() for file in saved_in(out) if _is_of_a_run(file))
    summary = next(filter(Path.exists, [out / SUMMARY, out / format_1.UNPUBLISHED_SUMMARY]), None)
    if summary or _is_of_a_run(out / MODEL):
        folder.adopt([*names, *format_1.EXTRA_RESULTS], summary)


def _is_of_a_run(checkpoint: Path) -> bool:
    with suppress(UserError):
        return "options" in read_checkpoint(checkpoint)
    return False


def _require_same(before: dict[str, Any], now: dict[str, Any], out: Path) -> None:
    before = dict.fromkeys(format_1.MISSING_OPTIONS) | {"model.balance": False} | before  # which older runs lack
    if changed := [
        f"{name}={before[name]} (now {now[name]})" for name in now if before.get(name, now[name]) != now[name]
    ]:
        raise UserError(
            f"Cannot resume {out}, which was run with {', '.join(changed)}. Restore that, or choose another out."
        )

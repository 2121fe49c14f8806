"""Decide what a folder that already holds a run means for a new command."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from kmeans_lit.config import TrainConfig
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError
from kmeans_lit.runs.checkpoints import read_checkpoint, saved_in
from kmeans_lit.runs.folder import SUMMARY

# These change where and how fast the rows are found, and not what comes out.
FREE_OPTIONS = ("data.name", "data.path", "data.workers", "data.cache_dir", "data.cache_gb", "model.kernel")
BASIS = ("data", "data.columns", "data.weight", "data.scale", "data.missing", "data.holdout", "model.distance")


def binding_options(config: TrainConfig, params: Hyperparameters, fingerprint: str) -> dict[str, Any]:
    """Return what must stay the same for a run to go on."""
    options = {"k": config.k, "seed": config.seed, "data": fingerprint}
    for group in ("data", "model"):
        options |= {f"{group}.{name}": value for name, value in asdict(getattr(config, group)).items()}
    for name in ("data.label", "data.weight"):
        if str(options[name]).lower().endswith(".npy"):
            options[name] = "a file"  # which may move, since the fingerprint covers its contents
    options["model.tol"] = params.tol
    if isinstance(params.init, Tensor):
        options["model.init"] = "centers " + hashlib.sha256(params.init.numpy().tobytes()).hexdigest()[:12]
    return json.loads(json.dumps({name: value for name, value in options.items() if name not in FREE_OPTIONS}))


def basis(options: dict[str, Any], columns: list[str] | None) -> dict[str, Any]:
    """Return what must be equal for the scores of two jobs to be comparable."""
    shared = {name.rpartition(".")[2]: options[name] for name in BASIS} | {"columns": columns}
    return shared | {"split_seed": options["data.split_seed"] if options["data.holdout"] else None}


def refuse_used(out: Path, mend: str) -> None:
    if saved_in(out) or any(
        (out / name).exists()
        for name in (SUMMARY, "model.ckpt", "labels.npy", "labels.csv", "centers.npy", "sweep.json")
    ):
        raise UserError(f"{out} already holds a run. {mend}")


def finished_summary(out: Path, options: dict[str, Any], limits: dict[str, float | None]) -> dict[str, Any] | None:
    """Return the summary of a run that has nothing left to do."""
    if not (out / SUMMARY).exists():
        return None
    try:
        summary = json.loads((out / SUMMARY).read_bytes())
        before, old_limits, reason = summary["options"], summary["limits"], summary["stopped"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{out / SUMMARY} is not the summary of a training run. Choose another out.") from None
    _require_same(before, options, out)
    rose = reason in limits and (limits[reason] is None or limits[reason] > old_limits[reason])
    return None if rose else summary


def newest_checkpoint(out: Path, options: dict[str, Any], limits: dict[str, float | None]) -> Path | None:
    saved = saved_in(out) or [path for path in [out / "model.ckpt"] if path.exists()]
    if not saved:
        return None
    try:
        checkpoint = read_checkpoint(saved[-1])
    except UserError as error:
        fallback = f"go on from {saved[-2].name}" if len(saved) > 1 else "start afresh"
        raise UserError(f"{error} Delete it to {fallback}.") from None
    _require_same(checkpoint.get("options", {}), options, out)
    if checkpoint["epoch"] > (limits["max_epochs"] or checkpoint["epoch"]):
        raise UserError(f"Cannot resume {out}, which has made {checkpoint['epoch']} epochs. Raise trainer.max_epochs.")
    return saved[-1]


def _require_same(before: dict[str, Any], now: dict[str, Any], out: Path) -> None:
    changed = [name for name in before if before[name] != now.get(name)]
    if named := [f"{name}={before[name]} (now {now.get(name)})" for name in changed if name != "data"]:
        raise UserError(
            f"Cannot resume {out}, which was run with {', '.join(named)}. Restore that, or choose another out."
        )
    if changed:
        raise UserError(
            f"Cannot resume {out}, which was run on other data. Give it the same rows, or choose another out."
        )

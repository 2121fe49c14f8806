"""Read the fit that release 0.2.0 stored. It had one flat state for all methods, and totalled each cluster in halves.

A fit by whole passes goes on exactly where it was. One by mini-batches goes on from its centers, by today's schedule.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kmeans_lit.core.farthest import FAR_ROWS, MOST_CELLS
from kmeans_lit.core.init.start import default_sample_size
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.relocation import HALVES
from kmeans_lit.core.routing import GIVEN_MISSES, TOLERATED_MISSES
from kmeans_lit.core.running_stats import TINY
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT

UNCHANGED = ("centers", "cosine", "seed", "shuffled", "passes", "steps", "stopped")


def upgrade_fit(stored: dict[str, Any], params: Hyperparameters) -> dict[str, Any]:
    """Return a model's entry for its fit, in the keys of format 3."""
    fit, weight_unit = stored["fit"], 1.0
    totals = None if fit["totals"] is None else fit["totals"].sum(1)
    relocating_stream = fit["phase"] == "stream" and fit["most_moves"]
    if fit["phase"] == "bounded":
        method = _bounded(fit, totals, stored["bounds"])
    elif fit["memory"] is not None and (fit["phase"] == "explore" or relocating_stream):
        sampled = params.sample_size or default_sample_size(*fit["centers"].shape)
        weight_unit = _typical_weight(fit, sampled)
        method = _mini_batches(fit, fit["memory"] / weight_unit, sampled)
    else:
        method = _whole_passes(fit, totals)
    return {name: fit[name] for name in UNCHANGED} | {
        "kind": "state",
        "method": method,
        "max_relocations": fit["most_moves"],
        "balance": None,
        "router": _router(fit),
        "weight_unit": weight_unit,
        "pass_inertia": 0.0 if totals is None else float(totals[:, ERROR].sum()) / weight_unit,
        "pass_blur": 0.0,
        "inertia": fit["last_inertia"] / weight_unit,
    }


def _router(fit: dict[str, Any]) -> dict[str, Any] | None:
    if not fit["probes"] or fit["groups"] is None:
        return None
    return {
        "kind": "router",
        "coarse_centers": fit["anchors"],
        "groups": fit["groups"],
        "probes": fit["probes"],
        "tolerated_misses": TOLERATED_MISSES if fit["most_moves"] else GIVEN_MISSES,
    }


def _bounded(fit: dict[str, Any], totals: Tensor | None, bounds: dict[str, Any]) -> dict[str, Any]:
    return {
        "kind": "bounded",
        "prices": bounds["prices"],
        "sample_labels": bounds["seats"],
        "totals": totals,
        "sizes": None if totals is None else totals[:, UTILITY],  # in whose place such totals counted the rows
        "last_inertia": fit["last_inertia"],
    }


def _whole_passes(fit: dict[str, Any], totals: Tensor | None) -> dict[str, Any]:
    width = fit["centers"].shape[1]
    farthest = None if fit["strays"] is None else fit["strays"][: 1 + MOST_CELLS // (width + EXTRAS)]
    method = {
        "totals": totals,
        "farthest": None if totals is None else farthest,
        "far_rows": FAR_ROWS if farthest is None else len(farthest),
        "last_inertia": fit["last_inertia"],
    }
    if fit["phase"] == "lloyd":
        return method | {"kind": "textbook", "width": width, "variance": fit["variance"]}
    # A pass under way may have measured other centers than the model's: given ones, or relocations on trial.
    if fit["phase"] == "stream" or (fit["trial"] is not None and totals is not None):
        return method | {"kind": "refit", "given": fit["trial"], "last_inertia": math.inf}
    return method | {"kind": "lloyd"}


def _typical_weight(fit: dict[str, Any], sampled: int) -> float:
    """Rows were weighed and never counted. Only the far rows of a pass under way show a single row's weight."""
    if fit["strays"] is not None and (weights := fit["strays"][:, WEIGHT]).any():
        return float(weights[weights > 0].median())
    if math.isinf(fit["pass_weight"]) or fit["pass_weight"] % 1 == 0:  # as when the rows have no weights
        return 1.0
    return fit["pass_weight"] / sampled


def _mini_batches(fit: dict[str, Any], halves: Tensor, sampled: int) -> dict[str, Any]:
    """`halves` are the K x 2 x (D + EXTRAS) totals of the recent rows, whose means the centers are."""
    extras = halves[..., -EXTRAS:].sum(1)
    running = {
        "kind": "running_stats",
        "counts": extras[:, WEIGHT],
        "axes": _axes(halves).to(fit["centers"]),
        "averages": extras / extras[:, WEIGHT].sum().clamp(min=TINY),
    }
    if fit["phase"] == "stream":
        return {"kind": "stream", "running": running}
    schedule = {"kind": "schedule", "k": len(halves), "sampled": sampled, "searched": fit["searched"]}
    schedule |= {"rows": 0, "steps": 0, "pass_steps": math.inf, "since_relocation": 0.0}
    drift = {"kind": "drift_test", "mean": torch.zeros_like(fit["centers"][0]), "variance": 0.0, "weight": 0.0}
    parts = {"running": running, "schedule": schedule, "drift": None if fit["shuffled"] else drift, "subspace": None}
    return {"kind": "minibatch", **parts}


def _axes(halves: Tensor) -> Tensor:
    """A cluster's axis runs from one half's mean to the other's, and their distance tells the variance along it."""
    weights = halves[..., WEIGHT]
    means = halves[..., :-EXTRAS] / weights[..., None].clamp(min=TINY)
    gaps = means[:, 1] - means[:, 0]
    between = weights.prod(1) / weights.sum(1).clamp(min=TINY)
    return gaps * (between * gaps.norm(dim=1) / HALVES)[:, None]

"""Read the fit that release 0.2.0 stored. It had one flat state for all methods, and totalled each cluster in halves.

A fit by whole passes goes on exactly where it was. One by mini-batches goes on from its centers.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kmeans_lit.core.routing import GIVEN_MISSES, TOLERATED_MISSES
from kmeans_lit.kernels.base import ERROR, EXTRAS, UTILITY, WEIGHT


def upgrade_book(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a model's entry for its fit, in the keys of format 3."""
    fit = stored["fit"]
    totals = None if fit["totals"] is None else fit["totals"].sum(1)
    router = None
    if fit["probes"] and fit["groups"] is not None:
        misses = TOLERATED_MISSES if fit["most_moves"] else GIVEN_MISSES
        router = {"coarse_centers": fit["anchors"], "groups": fit["groups"], "probes": fit["probes"]}
        router |= {"kind": "router", "tolerated_misses": misses}
    return {name: fit[name] for name in ("centers", "cosine", "seed", "shuffled", "passes", "steps", "stopped")} | {
        "kind": "state",
        "method": _method(stored, totals),
        "max_relocations": fit["most_moves"],
        "router": router,
        "weight_unit": 1.0,
        "pass_inertia": 0.0 if totals is None else float(totals[:, ERROR].sum()),
        "pass_blur": 0.0,
        "inertia": fit["last_inertia"],
    }


def _method(stored: dict[str, Any], totals: Tensor | None) -> dict[str, Any]:
    fit, phase = stored["fit"], stored["fit"]["phase"]
    if phase == "bounded":
        bounds = {"prices": stored["bounds"]["prices"], "sample_labels": stored["bounds"]["seats"]}
        sizes = None if totals is None else totals[:, UTILITY]  # in whose place such totals counted the rows
        return {"kind": "bounded", "totals": totals, "sizes": sizes, "last_inertia": fit["last_inertia"], **bounds}
    if phase in ("explore", "stream") and fit["memory"] is not None and (phase == "explore" or fit["most_moves"]):
        return _from_recent_totals(fit)
    farthest = None if totals is None else fit["strays"]
    whole = {"totals": totals, "farthest": farthest, "last_inertia": fit["last_inertia"]}
    whole["far_rows"] = 32 if fit["strays"] is None else len(fit["strays"])
    if phase == "lloyd":
        return whole | {"kind": "textbook", "width": fit["centers"].shape[1], "variance": fit["variance"]}
    if fit["trial"] is not None or phase == "stream":  # the pass is measured against other centers than the model's
        return whole | {"kind": "refit", "given": fit["trial"], "last_inertia": math.inf}
    return whole | {"kind": "lloyd"}


def _from_recent_totals(fit: dict[str, Any]) -> dict[str, Any]:
    """The rows were not counted, so their weight stands in for their number."""
    extras, k = fit["memory"].sum(1)[:, -EXTRAS:], len(fit["centers"])
    running = {"kind": "running_stats", "counts": extras[:, WEIGHT].clone(), "axes": torch.zeros_like(fit["centers"])}
    running["averages"] = extras / extras[:, WEIGHT].sum().clamp(min=1e-300)
    if fit["phase"] == "stream":
        return {"kind": "stream", "running": running}
    schedule = {"kind": "schedule", "k": k, "sampled": max(k, int(fit["seen"])), "searched": fit["searched"]}
    schedule |= {"rows": 0, "steps": 0, "pass_steps": math.inf, "since_relocation": 0.0}
    drift = {"kind": "drift_test", "mean": torch.zeros_like(fit["centers"][0]), "variance": 0.0, "weight": 0.0}
    return {"kind": "minibatch", "running": running, "schedule": schedule, "drift": None if fit["shuffled"] else drift}

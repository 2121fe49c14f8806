"""Turn what the labelling passes measured into the entries of summary.json, and into a view for the pictures."""

import math
from typing import Any

import torch
from torch import Tensor

from kmeans_lit.data.datamodule import KMeansDataModule
from kmeans_lit.metrics import adjusted_rand, silhouette
from kmeans_lit.model import Model
from kmeans_lit.report.view import RunView

VIEW_ROWS = 10_000
SILHOUETTE_WORK = 2**35  # rows x rows x columns
DOMINANT_SHARE = 0.9


def number(value: Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


def describe_labelling(results: dict[str, Any], data: KMeansDataModule) -> dict[str, Any]:
    """Return the entries that training and predicting share."""
    source, sizes = data.source, results["sizes"].tolist()
    return {
        "k": len(sizes),
        "rows": sum(sizes),
        "rows_dropped": results["rows_dropped"],
        "rows_held_out": results["rows_held_out"],
        "columns": source.columns,
        "width": source.features.shape[1],
        "left_out": source.left_out,
        "notes": list(source.notes),
        "inertia": number(results["inertia"]),
        "sizes": sizes,
    }


def describe_clusters(results: dict[str, Any]) -> dict[str, Any]:
    return {
        "representatives": [None if row < 0 else row for row in results["representatives"].view(-1).tolist()],
        "calinski_harabasz": number(results["calinski_harabasz"]),
        "davies_bouldin": number(results["davies_bouldin"]),
    }


def name_clusters(results: dict[str, Any], classes: list[str]) -> list[str | None]:
    """Name each cluster after the most common label among its fitted rows."""
    counts = results["fitted_classes"].view(len(results["sizes"]), len(classes))
    return [classes[int(row.argmax())] if row.any() else None for row in counts]


def describe_agreement(results: dict[str, Any], classes: list[str], names: list[str | None] | None) -> dict[str, Any]:
    """Score the clusters against the labels: those of the held-out rows, where there are any."""
    counts = results["held_out_classes" if results["rows_held_out"] else "fitted_classes"]
    counts, codes = counts.view(len(results["sizes"]), len(classes)), {name: code for code, name in enumerate(classes)}
    scored = int(counts.sum())
    right = sum(int(counts[cluster, codes[name]]) for cluster, name in enumerate(names or []) if name in codes)
    return {
        "cluster_names": names,
        "accuracy": right / scored if scored and names else None,
        "adjusted_rand": adjusted_rand(counts) if scored else None,
    }


def dominance_note(data: KMeansDataModule) -> list[str]:
    """Say so when one column all but decides the clusters."""
    variances = data.survey.deviation.square()
    share, column = (variances / variances.sum()).max(0)
    if data.config.scale != "none" or (variances > 0).sum() < 2 or not share >= DOMINANT_SHARE:
        return []
    name = f"Column {int(column)}" if data.source.columns is None else data.source.columns[int(column)]
    return [
        f"{name} holds {float(share):.1%} of the variance, so it all but decides the clusters. "
        "Set data.scale=standard to weigh the columns equally."
    ]


def draw_view_sample(data: KMeansDataModule) -> Tensor:
    """Return the rows of the picture and the silhouette. They depend on the data alone, not on K or the seed."""
    size = min(VIEW_ROWS, math.isqrt(SILHOUETTE_WORK // data.source.features.shape[1]))
    return data.sample(size, seed=0)[0]


def view_run(model: Model, data: KMeansDataModule, sample: Tensor, nearest: Tensor) -> tuple[RunView, float | None]:
    """Return what the pictures show, and the sample's silhouette. `nearest` are the representatives' positions."""
    points, labels, _ = model.label(sample)
    filled = nearest.argsort()[int((nearest < 0).sum()) :]  # in the order of their rows, as a read must be
    positions, representatives = nearest[filled].numpy(), torch.full_like(model.centers, torch.nan)
    representatives[filled] = data.rows.read(positions, positions + 1).rows.double()
    view = RunView(
        columns=model.columns,
        sample=sample.double().numpy(),
        sample_labels=labels.cpu().numpy(),
        centers=model.centers.numpy(),
        representatives=representatives.numpy(),
        mean=model.space.mean.numpy(),
        deviation=model.space.deviation.numpy(),
        standardized=model.space.standardized,
        cosine=model.space.cosine,
    )
    return view, silhouette(points.cpu(), labels.cpu())

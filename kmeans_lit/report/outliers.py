"""Clusters so small that they are outliers, and not segments."""

from collections.abc import Sequence
from typing import Any

from kmeans_lit.report.wording import counted, listed

_OF_THE_AVERAGE, _OF_ALL_ROWS, _HANDFUL = 0.1, 0.01, 3


def small_clusters(sizes: Sequence[int], weights: Sequence[float] | None = None) -> list[int]:
    """A few rows that weigh much are no outliers."""
    rows, weights = sum(sizes), sizes if weights is None else weights
    limit = min(_OF_THE_AVERAGE * rows / len(sizes), max(_HANDFUL, _OF_ALL_ROWS * rows))
    scale = rows / sum(weights)
    return [cluster for cluster, size in enumerate(sizes) if size and max(size, weights[cluster] * scale) <= limit]


def outlier_notes(summary: dict[str, Any], place: str = "") -> list[str]:
    if not (clusters := summary["outliers"]):
        return []
    rows = counted(sum(summary["sizes"][cluster] for cluster in clusters), "row")
    if len(clusters) == 1:
        return [f"Cluster {clusters[0]}{place} has only {rows}: it is an outlier rather than a segment."]
    return [f"Clusters {listed(clusters)}{place} have only {rows} in all: they are outliers rather than segments."]

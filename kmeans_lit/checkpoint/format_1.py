"""Read what release 0.1.0 wrote: checkpoints, summaries and snapshots of format 1.

Nothing here runs unless such a run is opened.
"""

import hashlib
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kmeans_lit.config import DataConfig, names_a_column
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.io.changes import FileStamps, content_digest, digest
from kmeans_lit.io.formats import format_of
from kmeans_lit.io.matrix import Matrix, in_blocks
from kmeans_lit.io.paths import side_files, value_files
from kmeans_lit.io.source import Source
from kmeans_lit.report.notes import small_clusters
from kmeans_lit.report.profiles import ColumnProfile, Profiles, amount_trait, describe, divided, table_traits
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.tabular.roles import assign_roles

MISSING_OPTIONS = ("model.min_size", "model.max_size", "data.categories", "data.log")  # they count as unset
UNPUBLISHED_SUMMARY = ".partial/summary.json"  # where the summary lay until all other results were in place
EXTRA_RESULTS = ("labels.csv",)  # which was written for Parquet input too


def upgrade_fit(fit: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's entry for the fit in the keys of format 2. It relocated any centers, and routed no rows."""
    added = {"shuffled": True, "trial": None, "anchors": None, "groups": None, "probes": 0}
    return fit | added | {"most_moves": 1 + len(fit["centers"]) // 4}


def upgrade_data(stored: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Return a checkpoint's entry for the data in today's keys. It has the digest of `dataset` if the rows match."""
    digest = dataset.digest if _has_same_rows(stored, dataset) else ""
    return {"plan": stored["plan"], "digest": digest}


def _has_same_rows(stored: dict[str, Any], dataset: Dataset) -> bool:
    """Format 1 has a fingerprint of the input, and its moments, whose last digits depend on the number of processes."""
    survey, before = dataset.survey, stored["survey"]
    assert survey is not None
    if fingerprint(dataset.source, dataset.config) != stored["fingerprint"]:
        return False
    if not math.isclose(survey.weight, before["weight"]):
        return False
    if dataset.source.weights is not None:  # the stored moments are unweighted, so they cannot be compared
        return True
    gaps = torch.maximum((survey.mean - before["mean"]).abs(), (survey.deviation - before["deviation"]).abs())
    return bool((gaps <= 1e-11 * survey.deviation + 1e-13 * survey.mean.abs()).all())


def fingerprint(source: Source, config: DataConfig) -> str:
    """Return the text by which format 1 recognized an input."""
    count = len(source.files) - len(side_files(config))
    shards, beside = source.files[:count], source.files[count : count + len(value_files(config))]
    if not shards:
        is_builtin = source.columns is not None and source.own is None
        return config.name if is_builtin else _memory_fingerprint(source.features)
    with FileStamps(*source.files).reading():
        if format_of(shards[0], config).is_table:
            rows = _table_fingerprint(source, config)
        else:
            rows = _array_fingerprint(shards, source, config)
        return digest(rows, content_digest(beside)) if beside else rows


def _memory_fingerprint(rows: Matrix) -> str:
    starts = np.arange(0, rows.shape[0], 1 + rows.shape[0] // 256)
    return hashlib.sha256(rows.read(starts, starts + 1).astype(np.float64).tobytes()).hexdigest()


def _table_fingerprint(source: Source, config: DataConfig) -> str:
    """It has a checksum of all that was decoded from the table's own columns."""
    parts, classes = {"features": source.features}, []
    if source.labels is not None and names_a_column(config.label):
        parts["labels"], classes = source.labels, source.classes
    if source.weights is not None and names_a_column(config.weight):
        parts["weights"] = source.weights
    checksums = dict.fromkeys(parts, 0)
    for part, matrix in parts.items():
        for rows in in_blocks(matrix):
            checksums[part] = zlib.crc32(np.ascontiguousarray(rows).data, checksums[part])
    return digest(source.features.shape[0], checksums, classes)


def _array_fingerprint(shards: list[Path], source: Source, config: DataConfig) -> str:
    """It has a sample of the files' bytes and, if options chose among the columns, the repr of that choice."""
    content = digest(content_digest(shards))
    roles = assign_roles(config, None, source.features.shape[1] + len(source.left_out), None)
    return content if roles.features is None and not roles.reserved else digest(content, roles)


def upgrade_summary(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Return a finished run's summary with the outliers and the profiles, which format 1 lacks."""
    if "outliers" in summary or "sizes" not in summary:
        return summary
    snapshot = Snapshot.load(folder) or load_snapshot(folder, summary)
    profiles = {} if snapshot is None else snapshot.profiles.entries(summary)
    return profiles | summary | {"outliers": small_clusters(summary["sizes"])}


def load_snapshot(folder: Path, summary: dict[str, Any]) -> Snapshot | None:
    """Its snapshot has the centers, which stand in for the means, and their offsets from the mean of all rows."""
    if (stored := Snapshot.arrays_in(folder)) is None or "offsets" not in stored:
        return None
    clusters = stored["clusters"]
    shares, unfilled = np.take(summary["sizes"], clusters) / summary["rows"], np.zeros(len(clusters), bool)
    parts = stored["columns"].tolist(), stored["centers"].T, stored["representatives"].T, stored["offsets"].T
    columns = [
        ColumnProfile(
            name=name,
            means=centers,
            overall=np.array(np.average(centers, weights=shares)),
            deviation=float(divided(np.ptp(centers), np.ptp(offsets))),
            centers=centers,
            representatives=representatives,
            filled=unfilled,
            offsets=offsets,
            separation=min(1.0, float(shares @ offsets**2)),
        )
        for name, centers, representatives, offsets in zip(*parts, strict=True)
    ]
    if len(columns) == summary["width"]:
        return Snapshot.with_profiles(
            stored, Profiles(clusters, describe(table_traits(columns, len(clusters))), columns)
        )
    traits = zip(stored["trait_columns"], stored["trait_offsets"], strict=True)
    return Snapshot.with_profiles(
        stored, Profiles(clusters, describe([list(map(amount_trait, *own)) for own in traits]), columns)
    )

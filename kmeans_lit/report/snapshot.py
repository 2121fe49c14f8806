"""A run boiled down to what its picture and its clusters' profiles show, bounded in rows, columns and K."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from kmeans_lit.report.columns import Column
from kmeans_lit.report.profiles import Profiles
from kmeans_lit.report.view import RunView, largest

FILE_NAME = "snapshot.npz"
MAX_CLUSTERS = 2_000
_MAX_SAMPLE_CELLS = 4_000_000
_PICTURE = ("axis_names", "points", "point_labels", "center_points", "representative_points")


@dataclass(frozen=True)
class Snapshot:
    """M sampled rows, and the C largest clusters."""

    axis_names: np.ndarray  # 2; the second is empty where the input has one column
    points: np.ndarray  # M x 2
    point_labels: np.ndarray  # M
    center_points: np.ndarray  # C x 2
    representative_points: np.ndarray  # C x 2
    profiles: Profiles

    @classmethod
    def of(cls, view: RunView, sizes: list[int]) -> Self:
        from kmeans_lit.report.projection import flatten  # imports scikit-learn, which reading a snapshot does not need

        counts = np.array(sizes)
        clusters, weights = profiled(counts), counts if view.weights is None else view.weights
        stride = max(1, -(-view.sample.size // _MAX_SAMPLE_CELLS))
        sample = view.sample[::stride]
        marks = view.centers[clusters], view.representatives[clusters]
        names, (points, *marked) = flatten(view, sample, *marks, weights[clusters])
        profiles = Profiles.of(view, sample, clusters, weights)
        return cls(np.array(names), points, view.sample_labels[::stride], marked[0], marked[1], profiles)

    @property
    def clusters(self) -> np.ndarray:
        return self.profiles.clusters

    def save(self, out: Path) -> None:
        arrays: dict[str, Any] = {name: getattr(self, name) for name in _PICTURE}
        arrays |= vars(self.profiles) | {"columns": len(self.profiles.columns)}
        for place, column in enumerate(self.profiles.columns):
            arrays |= {f"{place}.{name}": value for name, value in vars(column).items()}
        np.savez_compressed(out / FILE_NAME, **arrays)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return None unless the folder has a snapshot of today's format."""
        if (stored := cls.arrays_in(folder)) is None or "descriptions" not in stored:
            return None
        return cls.with_profiles(stored, _profiles(stored))

    @staticmethod
    def arrays_in(folder: Path) -> dict[str, np.ndarray] | None:
        """A resumed sweep may find that an old job's snapshot was deleted. That job's scores still count."""
        try:
            with (folder / FILE_NAME).open("rb") as file:
                return dict(np.load(file))
        except (OSError, EOFError, BadZipFile):
            return None

    @classmethod
    def with_profiles(cls, stored: Mapping[str, np.ndarray], profiles: Profiles) -> Self:
        return cls(**{name: stored[name] for name in _PICTURE}, profiles=profiles)


def profiled(sizes: np.ndarray) -> np.ndarray:
    """Return the clusters that a snapshot holds, ascending."""
    return np.sort(largest(sizes, min(MAX_CLUSTERS, int(np.count_nonzero(sizes)))))


def _profiles(stored: Mapping[str, np.ndarray]) -> Profiles:
    def column(place: int) -> Column:
        parts = ((field, stored[f"{place}.{field.name}"]) for field in fields(Column))
        values: list[Any] = [part if field.type is np.ndarray else part.tolist() for field, part in parts]
        return Column(*values)

    columns = list(map(column, range(stored["columns"])))
    return Profiles(stored["clusters"], stored["descriptions"].tolist(), columns)

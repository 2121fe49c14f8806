"""What a run's picture and profiles show, as it is kept in snapshot.npz.

The picture's plane is the one in which the clusters lie farthest apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np

from kmeans_lit.report.profiles import ColumnProfile, Profiles, RunView, largest
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.wording import listed

FILE_NAME = "snapshot.npz"
MAX_CLUSTERS = 2_000
_MAX_SAMPLE_CELLS = 4_000_000
_PICTURE = ("axis_names", "points", "point_labels", "center_points", "representative_points")

_NAMED_SHARE = 0.15  # of a direction, for a column to be named on its axis
_CANDIDATES, _MOST_TILTED = 8, 30  # directions, and clusters
_FLAT = 1e-9  # a direction with less of the separation has none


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
        clusters, stride = profiled(sizes), max(1, -(-view.sample.size // _MAX_SAMPLE_CELLS))
        sample = view.sample[::stride]
        marks = view.centers[clusters], view.representatives[clusters]
        names, (points, *marked) = flatten(view, sample, *marks, view.weights[clusters])
        profiles = Profiles.of(view, sample, clusters)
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
        columns = [_column(stored, place) for place in range(stored["columns"])]
        return cls.with_profiles(stored, Profiles(stored["clusters"], stored["descriptions"].tolist(), columns))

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


def profiled(sizes: list[int]) -> np.ndarray:
    """Return the clusters that a snapshot holds, ascending."""
    return np.sort(largest(np.array(sizes), min(MAX_CLUSTERS, int(np.count_nonzero(sizes)))))


def _column(stored: Mapping[str, np.ndarray], place: int) -> ColumnProfile:
    parts = ((field, stored[f"{place}.{field.name}"]) for field in fields(ColumnProfile))
    values: list[Any] = [part if field.type is np.ndarray else part.tolist() for field, part in parts]
    return ColumnProfile(*values)


def flatten(
    view: RunView, sample: Any, centers: np.ndarray, representatives: np.ndarray, sizes: np.ndarray
) -> tuple[list[str], list[np.ndarray]]:
    """Return the axes' names, and the places of the sample, the centers and the representatives."""
    width = len(view.mean)
    as_typed = all(column.kind == Kind.NUMBER and not column.compressed for column in view.table or [])
    if width > 2 or (width == 2 and not as_typed):
        return _separating(view, sizes, *map(view.as_measured, (sample, centers, representatives)))
    rows = [sample if isinstance(sample, np.ndarray) else sample.toarray(), centers, representatives]
    names = [name + ("" if as_typed else ", as prepared") for name in map(view.short_names(44), range(width))]
    if width == 2:
        return names, rows
    heights = np.random.default_rng(0).uniform(-1, 1, len(rows[0])), *np.zeros((2, len(centers)))
    return [*names, ""], [np.c_[values, height] for values, height in zip(rows, heights, strict=True)]


def _separating(
    view: RunView, sizes: np.ndarray, sample: Any, centers: np.ndarray, representatives: np.ndarray
) -> tuple[list[str], list[np.ndarray]]:
    """Take the principal directions of the centers. Where they lie in a line, the rows' own spread gives the rest."""
    middle = np.average(centers, axis=0, weights=sizes)
    scatter = (centers - middle) * np.sqrt(sizes)[:, None]
    scatter /= np.linalg.norm(scatter) or 1
    _, lengths, directions = _svd(scatter, _CANDIDATES)
    directions = directions[np.square(lengths) > _FLAT]
    plane = directions[:2]
    if len(directions) > 2 and len(centers) <= _MOST_TILTED:
        plane = _tilted((centers - middle) @ directions.T) @ directions
        plane = np.linalg.svd(scatter @ plane.T, full_matrices=False).Vh @ plane  # the wider way lies across
    shares = np.square(scatter @ plane.T).sum(axis=0)
    if len(plane) < 2:
        plane = np.r_[plane, _widest(sample, plane)][:2]
    plane *= np.sign(np.take_along_axis(plane, abs(plane).argmax(1)[:, None], 1))  # more of its main column is ahead
    names = [f"{share:.0%} of the spread between clusters" for share in shares] + ["the spread inside clusters"] * 2
    names = [f"{_main_columns(view, direction)}{name}" for direction, name in zip(plane, names, strict=False)]
    return names, [rows @ plane.T - middle @ plane.T for rows in (sample, centers, representatives)]


def _tilted(centers: np.ndarray) -> np.ndarray:
    """Turn the plane of the first two coordinates so that no center hides behind another: close pairs repel."""
    first, second = np.triu_indices(len(centers), 1)
    gaps, plane = centers[first] - centers[second], np.eye(2, centers.shape[1])
    gaps /= np.sqrt(np.square(gaps).sum(axis=1).mean())
    for _ in range(200):
        seen = plane @ gaps.T
        push = seen / (np.square(seen).sum(axis=0) + 0.1) ** 2 @ gaps
        left, _, right = np.linalg.svd(plane + 0.3 * push / np.linalg.norm(push), full_matrices=False)
        plane = left @ right
    return plane


def _widest(sample: Any, taken: np.ndarray) -> np.ndarray:
    """Return two directions in which the rows spread most, at right angles to those `taken`."""
    # Sparse rows cannot be centered, so their mean may take up one of the candidates.
    centered = sample - sample.mean(axis=0) if isinstance(sample, np.ndarray) else sample
    found = _svd(centered, 4)[2]
    spanning = np.r_[taken, found, np.eye(2, sample.shape[1])]  # however few the rows
    candidates = np.linalg.qr(spanning.T).Q.T[len(taken) :]
    places = centered @ candidates.T
    places -= places.mean(axis=0)
    return (np.linalg.eigh(places.T @ places).eigenvectors.T[::-1] @ candidates)[:2]


def _main_columns(view: RunView, direction: np.ndarray) -> str:
    shares = np.square(direction) if view.owners is None else np.bincount(view.owners, np.square(direction))
    name = view.short_names(24)
    main = [name(column) for column in largest(shares, 2) if shares[column] >= _NAMED_SHARE]
    return f"led by {listed(main)}\n" if main else ""


def _svd(rows: Any, count: int) -> tuple[np.ndarray, ...]:
    from sklearn.utils.extmath import randomized_svd  # slow to import, and reading a snapshot does not need it

    return randomized_svd(rows, count, random_state=0)

"""A run boiled down to what its picture and its clusters' profiles show, bounded in rows, columns and K."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.decomposition import PCA

from kmeans_lit.report.view import RunView
from kmeans_lit.report.wording import printable

FILE_NAME = "snapshot.npz"
MAX_CLUSTERS = 2_000
MAX_COLUMNS = 24
TRAITS = 3
_MAX_SAMPLE_CELLS = 4_000_000


@dataclass(frozen=True)
class Snapshot:
    """M sampled rows, the C largest clusters, the S most telling columns, and T traits for each cluster."""

    axis_names: np.ndarray  # 2; the second is empty where the input has one column
    points: np.ndarray  # M x 2
    point_labels: np.ndarray  # M
    clusters: np.ndarray  # C cluster numbers, ascending; none of them is empty
    center_points: np.ndarray  # C x 2
    representative_points: np.ndarray  # C x 2
    columns: np.ndarray  # S names
    centers: np.ndarray  # C x S, in the input's units
    representatives: np.ndarray  # C x S, likewise
    offsets: np.ndarray  # C x S: standard deviations from the mean of all rows
    trait_columns: np.ndarray  # C x T names: where the center lies farthest from that mean
    trait_offsets: np.ndarray  # C x T

    @classmethod
    def of(cls, view: RunView, sizes: list[int]) -> Self:
        width = len(view.mean)
        names = np.array([printable(name, 60) for name in view.columns or [f"column {i}" for i in range(width)]])
        counts = np.array(sizes)
        clusters = _largest(counts, min(MAX_CLUSTERS, len(sizes) - sizes.count(0)))
        centers, representatives = view.centers[clusters], view.representatives[clusters]
        stride = -(-view.sample.size // _MAX_SAMPLE_CELLS)
        sample = view.sample[::stride]

        axis_names, (points, center_points, representative_points) = _flatten(
            view, names, sample, centers, representatives
        )
        offsets = _offsets(view, sample, centers)
        shown = _largest(counts[clusters] @ offsets**2, MAX_COLUMNS)
        traits = np.argsort(-abs(offsets), axis=1)[:, :TRAITS]
        return cls(
            axis_names=np.array(axis_names),
            points=points,
            point_labels=view.sample_labels[::stride],
            clusters=clusters,
            center_points=center_points,
            representative_points=representative_points,
            columns=names[shown],
            centers=centers[:, shown],
            representatives=representatives[:, shown],
            offsets=offsets[:, shown],
            trait_columns=names[traits],
            trait_offsets=np.take_along_axis(offsets, traits, axis=1),
        )

    def save(self, out: Path) -> None:
        np.savez(out / FILE_NAME, **vars(self))

    @classmethod
    def load(cls, out: Path) -> Self:
        with (out / FILE_NAME).open("rb") as file:
            return cls(**np.load(file))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` largest values, ascending."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _divide(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return values / np.where(scale > 0, scale, np.inf)


def _as_measured(view: RunView, rows: np.ndarray) -> np.ndarray:
    """Move rows from the input's units to the space in which the run measured distances."""
    if view.standardized:
        rows = _divide(rows - view.mean, view.deviation)
    return _divide(rows, np.linalg.norm(rows, axis=1, keepdims=True)) if view.cosine else rows


def _offsets(view: RunView, sample: np.ndarray, centers: np.ndarray) -> np.ndarray:
    if not view.cosine:
        return _divide(centers - view.mean, view.deviation)
    directions = _as_measured(view, sample)  # a cosine center has no length to set against the rows' own
    return _divide(_as_measured(view, centers) - directions.mean(axis=0), directions.std(axis=0))


def _flatten(
    view: RunView, names: np.ndarray, sample: np.ndarray, *marks: np.ndarray
) -> tuple[list[str], list[np.ndarray]]:
    """Place the sample and the marks in a plane that depends on the sample alone, so that all K share it."""
    if len(names) == 1:
        jitter = np.random.default_rng(0).uniform(-1, 1, len(sample))
        return [names[0], ""], [np.c_[sample, jitter], *(np.c_[rows, np.zeros(len(rows))] for rows in marks)]
    if len(names) == 2:
        return list(names), [sample, *marks]
    measured = _as_measured(view, sample)
    with np.errstate(invalid="ignore", divide="ignore"):  # rows that are all alike have no variance to share
        plane = PCA(2, svd_solver="randomized", random_state=0).fit(
            measured.repeat(2, 0) if len(sample) < 2 else measured
        )
    shares = np.nan_to_num(plane.explained_variance_ratio_)
    axis_names = [f"principal component {i} ({share:.0%} of the variance)" for i, share in enumerate(shares, 1)]
    return axis_names, [plane.transform(_as_measured(view, rows)) for rows in (sample, *marks)]

"""The data sets that need no file. They are the same whatever the run's seed."""

import numpy as np
from sklearn.datasets import load_iris

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.cache.folder import prepare_cache
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.source import Source

# The means, the rows around each, and their standard deviation.
GAUSSIANS: dict[str, tuple[list[tuple[float, float]], int, float]] = {
    "two_blobs": ([(2, 2), (-2, -2)], 100, 1),
    "blobs": ([(2, 2), (-2, -2), (-6, -1), (5, 5)], 100, 1),
    "cloud": ([(0.5, 0.5)], 10_000, 1 / 6),
}


def open_builtin(config: DataConfig) -> Source:
    prepare_cache(config)
    name = config.name
    for option in ("columns", "label", "weight", "ids", "key", "dtype", "width"):
        if getattr(config, option) is not None:
            raise UserError(
                f"data.{option} applies to a file, and the built-in set {name} has no choice. Set data.path."
            )
    if name == "iris":
        iris = load_iris()
        labels, classes = ArrayMatrix(iris.target[:, None]), iris.target_names.tolist()
        return Source(ArrayMatrix(iris.data), list(iris.feature_names), labels, classes)
    if name not in GAUSSIANS:
        raise UserError(f"There is no built-in set {name!r}. Choose from {', '.join(GAUSSIANS)} and iris.")
    means, count, deviation = GAUSSIANS[name]
    # The legacy generator's stream is frozen, so the rows outlast NumPy's releases.
    noise = np.random.RandomState(0).standard_normal((len(means) * count, 2))
    return Source(ArrayMatrix(np.repeat(means, count, axis=0) + deviation * noise), ["x", "y"])

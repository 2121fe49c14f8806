"""Open files, data in memory or a built-in set as a `Source`.

`paths` finds the shards, and each goes to its reader in `formats`. A reader returns numbers, which `arrays` joins,
or cells, which `tables` decodes. Arrow and the other table libraries load only when a table is opened.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from kmeans_lit.config import DataConfig, is_url
from kmeans_lit.errors import UserError
from kmeans_lit.io.arrays import array_source, memory_array, stacked_files, with_side_arrays
from kmeans_lit.io.cache import prepare_cache
from kmeans_lit.io.cache.fetching import fetched
from kmeans_lit.io.changes import FileStamps, reporting_os_errors
from kmeans_lit.io.fitted import Reading, open_as_fitted
from kmeans_lit.io.formats import FileFormat, format_of
from kmeans_lit.io.matrix import ArrayMatrix
from kmeans_lit.io.paths import find_shards, side_files
from kmeans_lit.io.remote import Url, for_each, locate
from kmeans_lit.io.source import Source
from kmeans_lit.tabular.columns import Expected
from kmeans_lit.wording import listing

# The means, the rows around each, and their standard deviation.
GAUSSIANS: dict[str, tuple[list[tuple[float, float]], int, float]] = {
    "two_blobs": ([(2, 2), (-2, -2)], 100, 1),
    "blobs": ([(2, 2), (-2, -2), (-6, -1), (5, 5)], 100, 1),
    "cloud": ([(0.5, 0.5)], 10_000, 1 / 6),
}


@reporting_os_errors()
def open_files(
    config: DataConfig, *, expected: Expected = None, progress: bool = False, fitted: Reading | None = None
) -> Source:
    """Open `config.path`. `expected` are a model's features, and `fitted` is how its own input was read."""
    if not config.path:
        raise UserError("Set data.path to a file, a folder of shards or a glob.")
    prepare_cache(config)
    files, notes = find_shards(config.path, side_files(config))
    files, unfetched = fetched(root := locate(config.path), files, config, progress)
    config = _with_side_copies(replace(config, path=str(root)), progress, files[0])  # now it holds no credentials

    def open_first(config: DataConfig) -> Any:
        return format_of(files[0], config).open(files[0], config)

    def open_all(config: DataConfig) -> Source:
        file_format = _common_format(files, config)
        if file_format.is_table:
            from kmeans_lit.io.tables import open_table_files

            source = open_table_files(files, file_format.open, config, expected, progress)
        else:
            shards = for_each(files, lambda file: file_format.open(file, config))
            source = array_source(str(root), stacked_files(files, shards, config, progress), config, progress)
        source = replace(source, notes=source.notes + notes + unfetched, files=[file.absolute() for file in files])
        return with_side_arrays(source, config, progress)

    with FileStamps(*files, *side_files(config)).reading():
        return open_as_fitted(open_all, open_first, config, fitted or {}, expected, files)


def open_memory(data: Any, config: DataConfig, *, expected: Expected = None, fitted: Reading | None = None) -> Source:
    """Open an array, a tensor, a list of rows or a pandas, polars or Arrow table. See `open_files` for the rest."""
    with reporting_os_errors():
        config = _with_side_copies(config)
    if hasattr(data, "columns") and (hasattr(data, "iloc") or hasattr(data, "__arrow_c_stream__")):
        from kmeans_lit.io.formats.arrow import FrameTable
        from kmeans_lit.io.tables import open_frame

        whole: Any = FrameTable(data)
        open_whole = partial(open_frame, whole, expected=expected)
    else:
        whole = memory_array("The input", data)
        open_whole = partial(array_source, "The input", whole)
    return open_as_fitted(
        lambda config: with_side_arrays(open_whole(config), config), lambda _: whole, config, fitted or {}, expected, []
    )


def _with_side_copies(config: DataConfig, progress: bool = False, *shards: Path) -> DataConfig:
    copies: dict[str, Any] = {}
    for name in ("label", "weight", "ids"):
        if is_url(given := getattr(config, name)):
            url: Any = cast(Url, locate(given)).pinned(*shards, *copies.values())  # on the Hub, at one commit
            copies[name] = fetched(url, [url], config, progress)[0][0]
    return replace(config, **copies)


def _common_format(files: list[Path], config: DataConfig) -> FileFormat:
    examples = dict(zip(for_each(files[::-1], lambda file: format_of(file, config)), files[::-1], strict=True))
    if len(examples) > 1:
        raise UserError(
            f"The shards are of different formats: {listing([str(file) for file in examples.values()])}. "
            f"Choose one with a glob, such as data.path='{files[0].parent}/*{files[0].suffix}'."
        )
    return next(iter(examples))


def open_builtin(config: DataConfig) -> Source:
    prepare_cache(config)
    name = config.name
    for option in ("columns", "label", "weight", "ids", "key", "dtype", "width"):
        if getattr(config, option) is not None:
            raise UserError(
                f"data.{option} applies to a file, and the built-in set {name} has no choice. Set data.path."
            )
    if name == "iris":
        from sklearn.datasets import load_iris

        iris = load_iris()
        labels, classes = ArrayMatrix(iris.target[:, None]), iris.target_names.tolist()
        return Source(ArrayMatrix(iris.data), list(iris.feature_names), labels, classes)
    if name not in GAUSSIANS:
        raise UserError(f"There is no built-in set {name!r}. Choose from {', '.join(GAUSSIANS)} and iris.")
    means, count, deviation = GAUSSIANS[name]
    # The legacy generator's stream is frozen, so the rows outlast NumPy's releases.
    noise = np.random.RandomState(0).standard_normal((len(means) * count, 2))
    return Source(ArrayMatrix(np.repeat(means, count, axis=0) + deviation * noise), ["x", "y"])

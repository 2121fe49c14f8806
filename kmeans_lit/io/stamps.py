"""Tell, without reading them, whether an input's files have changed."""

from kmeans_lit.config import DataConfig
from kmeans_lit.io.changes import reporting_os_errors, stamp
from kmeans_lit.io.paths import find_shards
from kmeans_lit.tabular.roles import side_files


def input_stamps(config: DataConfig) -> list[tuple]:
    if not config.path:
        return []
    with reporting_os_errors():
        beside = side_files(config)
        return [stamp(file) for file in (*find_shards(config.path, beside)[0], *beside)]

"""Open files and in-memory data as a `Source`.

`opening` finds the shards (`paths`) and gives each to its reader (`formats`). A reader returns numbers, which `arrays`
makes a source of, or cells, which `tables` does. Table libraries load only when a table is opened.
"""

from kmeans_lit.io.opening import open_files, open_memory

__all__ = ["open_files", "open_memory"]

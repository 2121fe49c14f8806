"""Open files and in-memory data as a `Source`. Table libraries load only when a table is opened."""

from kmeans_lit.io.files import open_files
from kmeans_lit.io.memory import open_memory

__all__ = ["open_files", "open_memory"]

"""The `kmeans-lit` command."""

from kmeans_lit.cli.app import main

__all__ = ["main"]

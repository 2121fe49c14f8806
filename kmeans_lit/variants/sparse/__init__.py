"""Sparse rows: a search that moves single rows, and steps that leave out unused columns."""

"""Bounds on the clusters' sizes. A min-cost flow on a sample sets a price per center, by which the stream is labelled.

`flow` solves it, `start` finds centers that suit the bounds, `fitter` refines them on all the rows, and `labels` moves
the last few rows by count. docs/bounds.md tells the whole story.
"""

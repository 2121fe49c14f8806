"""The result files of a run, and what writes each."""

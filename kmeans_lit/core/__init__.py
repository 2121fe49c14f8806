"""The whole algorithm, on tensors: start, step, end of pass and evaluation. No Lightning and no files."""

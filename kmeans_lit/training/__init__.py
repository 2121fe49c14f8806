"""A whole job: the Trainer, its checkpoints, and the files that a run leaves."""

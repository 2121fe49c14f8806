"""A job, from its options to the checkpoints and results in its folder."""

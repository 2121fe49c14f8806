"""The processes of one job: how they talk, stop together, and notice a dead peer."""

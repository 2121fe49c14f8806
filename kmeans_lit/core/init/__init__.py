"""The first centers: seeding, and a local search on a sample."""

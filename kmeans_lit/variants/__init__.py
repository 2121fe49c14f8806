"""Clients of the core, each with its own state: codebooks, size bounds and sparse rows."""

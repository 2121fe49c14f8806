"""Inputs and outputs behind a URL: their names, the requests to their store, and reads of parts of a file."""

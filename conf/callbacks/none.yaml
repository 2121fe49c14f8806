# No callbacks but our own.

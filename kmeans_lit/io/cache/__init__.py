"""The cache on the local disk: copies of remote files, decoded tables and unpacked arrays."""

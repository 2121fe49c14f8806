"""A command's `out`, on a disk or in a bucket: publishing files, and locking."""

"""Text, sheets, Parquet and frames: from cells to rows of numbers."""

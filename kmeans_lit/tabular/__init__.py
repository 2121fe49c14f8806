"""From a table's cells to rows of numbers: its layout, its columns, its rows of totals and its preparation."""

"""From the cells of any `Table` to rows of numbers: choose the columns, decode them once, and keep the result."""

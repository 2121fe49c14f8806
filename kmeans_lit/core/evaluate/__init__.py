"""What a fitted model makes of rows: their labels, their nearest centers, and scores."""

# The default: 100 points each around (2, 2), (-2, -2), (-6, -1) and (5, 5), with standard deviation 1.

# 100 points each around (2, 2) and (-2, -2), with standard deviation 1.
name: two_blobs

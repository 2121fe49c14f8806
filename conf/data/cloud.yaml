# 10,000 points around (0.5, 0.5), with standard deviation 1/6.
name: cloud

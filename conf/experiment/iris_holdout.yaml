# @package _global_
# Name three clusters by species, and score them on flowers that the fit has not seen.
defaults:
  - override /data: iris

k: 3
data:
  holdout: 0.3

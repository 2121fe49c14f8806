# @package _global_
# Tile one Gaussian cloud with many small clusters.
defaults:
  - override /data: cloud

k: 50

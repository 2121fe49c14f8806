# @package _global_
# Find the number of blobs.
defaults:
  - override /data: blobs

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      k: range(2,9)

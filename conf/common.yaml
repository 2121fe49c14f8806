# What train and predict share. All other defaults are in kmeans_lit/config.py.
defaults:
  - _self_
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  max_epochs: null
  max_time: null
  enable_progress_bar: true

# `out` is the only folder that a command writes to. These two stand in for it when they are set.
hydra:
  run:
    dir: ""
  sweep:
    dir: ""
  output_subdir: null

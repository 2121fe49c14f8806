# @package _global_
# Search for K. An option that is given several values on the command line joins the search.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 40
    n_jobs: 1
    sampler:
      seed: 0  # so that a resumed search asks for the same jobs again
    params:
      # The elbow peaks at one K alone. Optuna tries all of a list before long, and only a part of an interval.
      k: 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20

# @package _global_
# Search for K. An option that is given several values on the command line joins the search.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0  # so that a resumed search asks for the same jobs again
    params:
      k: int(interval(2,20))

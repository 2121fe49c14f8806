early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: null  # val_inertia where rows are held out, and otherwise inertia
  mode: min
  min_delta: 0.0
  patience: 3

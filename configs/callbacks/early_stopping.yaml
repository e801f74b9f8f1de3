# Stops training when a validation metric no longer improves.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: headline  # `headline` is the task's primary metric. Or name a column of metrics.csv.
  mode: null  # Use min or max. It is inferred for the primary metric and for losses.
  patience: 3  # Stop after this many validations without an improvement.
  min_delta: 0.0

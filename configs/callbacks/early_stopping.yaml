# Stops training when a validation metric no longer improves.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: headline  # A column of metrics.csv, or `headline` for the task's primary metric.
  # Use `min` if lower values of the metric are better, and `max` if higher values are better.
  # `null` chooses automatically, which works only for the primary metric and for losses.
  mode: null
  patience: 3  # Stop after this many validations without an improvement.
  min_delta: 0.0

# Stops training when a validation metric no longer improves.
early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: headline  # A column of metrics.csv, or `headline` for the task's primary metric.
  mode: null  # `min` or `max`. It can stay null if `monitor` is the primary metric or a loss.
  patience: 3  # Stop after this many validations without an improvement.
  min_delta: 0.0

# Writes TensorBoard logs into the training run's output folder.
_target_: lightning.pytorch.loggers.TensorBoardLogger
default_hp_metric: false

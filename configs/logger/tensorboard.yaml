# Writes TensorBoard logs into the run folder.
_target_: lightning.pytorch.loggers.TensorBoardLogger
default_hp_metric: false

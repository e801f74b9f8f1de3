# Logs to Weights & Biases.
_target_: lightning.pytorch.loggers.WandbLogger
project: stn
name: null  # The default is the name of the run folder.
offline: false

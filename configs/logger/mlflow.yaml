# Logs to MLflow at $MLFLOW_TRACKING_URI. If that variable is not set, MLflow logs locally.
_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: stn
tracking_uri: null
run_name: null  # The default is the name of the run folder.

# Logs to MLflow, at MLFLOW_TRACKING_URI or else in MLflow's local store.
_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: stn
tracking_uri: null
run_name: null  # The default is the name of the run folder.

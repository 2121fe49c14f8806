mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
  experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,kmeans-lit}
  run_name: ${out}
  artifact_location: null
  tags: null

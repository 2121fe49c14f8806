wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${paths.output_dir}/logs
  project: ${oc.env:WANDB_PROJECT,kmeans-lit}
  name: ${out}
  entity: null
  group: null
  tags: null
  offline: false

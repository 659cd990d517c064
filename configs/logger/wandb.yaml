defaults: [default, _self_]

wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  save_dir: ${paths.output_dir}
  project: mart
  name: null
  id: null # by default one of the run's own, which a resume keeps
  offline: false
  tags: ${tags}

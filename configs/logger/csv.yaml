csv:
  _target_: pytorch_lightning.loggers.CSVLogger
  save_dir: ${paths.output_dir}
  name: csv

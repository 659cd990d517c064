defaults:
  - _self_
  - datamodule: custom
  - model: small_faster_rcnn
  - metric: average_precision
  - trainer: default
  - attack: null
  - train_attack: null
  - val_attack: null
  - defense: null
  - callbacks: null
  - logger: default
  - experiment: null
  - debug: null
  - override hydra/job_logging: none

task_name: mart
tags: []
seed: 0
fit: true
test: true
threshold: 0.5 # the score from which a detection counts in your application
weights: null # a checkpoint or a state dict to start from
resume: null # a run folder, a checkpoint, or auto
trust_code: false # let a stored run's config name code that isn't mart's
recall: true # take finished images from the journal
optimized_metric: null # by default validation_metrics/map, where there is one
checkpoint_every_minutes: 10

bootstrap:
  resamples: 1000 # 0 for no intervals
  max_images: null # with a number, larger test sets get none

paths:
  data_dir: data
  log_dir: logs
  output_dir: ${hydra:runtime.output_dir}

# Not in trainer/, so that choosing other hardware for a resumed run keeps them.
trainer:
  max_steps: 1000
  precision: 32
  log_every_n_steps: 20

# Not in datamodule/, so that a resumed run that was saved without them has them too.
datamodule:
  eval_batch_size: null # images that share a pass: 1 on a CPU, and up to 8 on a GPU
  keep_overlap: false # train on pictures that the test or validation split has too
  train_dataset: { split: null, limit: null, value_range: null }
  val_dataset: { split: null, limit: null, value_range: null }
  test_dataset: { split: null, limit: null, value_range: null, unlabelled: false }

# Not in model/, so that every model has it.
model:
  class_map: null # such as {Vehicle: [car, bus, truck]}

attack: {}
train_attack: {}
val_attack: {}
defense: {}
callbacks: {}
logger: {}

hydra:
  output_subdir: null # the run writes .hydra/ itself, whole and once
  job:
    chdir: false
  hydra_logging: # Hydra's own notes on a sweep, but not every library's
    root: { level: WARNING }
    loggers: { hydra: { level: INFO } }
  run:
    dir: ${paths.log_dir}/${task_name}/runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${paths.log_dir}/${task_name}/multiruns/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  help:
    template: |
      mart: find out how an object detector holds up under attack.

        python -m mart experiment=demo
        python -m mart resume=RUN fit=false attack=pgd attack.pgd.eps=4

      Choose from each group with group=name:

      $APP_CONFIG_GROUPS
      Change any setting with key=value:

      $CONFIG
      --cfg job prints the settings, -m runs a sweep, --hydra-help lists the other flags.

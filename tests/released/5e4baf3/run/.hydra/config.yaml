task_name: custom
tags: []
seed: 0
fit: false
test: true
weights: FOLDER/w.pt
resume: null
trust_code: false
recall: true
optimized_metric: null
checkpoint_every_minutes: 10
bootstrap:
  resamples: 5
  max_images: null
paths:
  data_dir: FOLDER/data
  log_dir: FOLDER/logs
  output_dir: ${hydra:runtime.output_dir}
trainer:
  max_steps: 1000
  precision: 32
  log_every_n_steps: 20
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
datamodule:
  eval_batch_size: null
  keep_overlap: false
  train_dataset:
    split: null
    limit: null
    value_range: null
    root: FOLDER/train
    annFile: FOLDER/train/annotations.json
    modalities: null
  val_dataset:
    split: null
    limit: null
    value_range: null
    root: null
    annFile: null
    modalities: null
  test_dataset:
    split: null
    limit: null
    value_range: null
    unlabelled: false
    root: FOLDER/pictures
    annFile: FOLDER/pictures/annotations.json
    modalities: null
  _target_: mart.datamodules.DetectionDataModule
  ims_per_batch: 2
  num_workers: null
  flip: true
  synthesize_if_missing: false
model:
  class_map: null
  _target_: mart.detectors.small_faster_rcnn
  name: small_faster_rcnn
  backbone_weights: hf:timm/resnet18.a1_in1k
  trainable_backbone_layers: 3
  min_size: 24
  max_size: 32
  detections_per_image: 4
  norm_eps: null
  fast_paths: true
  class_names:
  - red
  - green
  training_metrics: true
  gradient_clip_norm: 5
  optimizer:
    _target_: mart.models.Optimization
    name: adamw
    lr: 0.001
    momentum: 0.9
    weight_decay: 0.0001
    schedule: one_cycle
attack:
  pgd:
    _target_: mart.attacks.pgd
    eps: 8
    norm: linf
    masked: false
    steps: 2
    step_size: null
    restarts: 1
    draws: null
    gradient: null
    objective: loss
    stepper: sign
    random_start: true
    keep: objective
    labels: truth
    depth_eps_m: null
    save_images: 1
  standard:
    _target_: mart.attacks.standard
    eps: 8
    version: 3
    max_gradients: 2
    save_images: 0
  universal_patch:
    _target_: mart.attacks.universal_patch
    placement: auto
    size: 0.25
    resolution: 8
    scale: 0.2
    rotation: 10
    brightness: 0.1
    steps: 2
    step_size: null
    objective: outrank
    stepper: annealed
    draws: null
    gradient: null
    file: null
    save_images: 0
train_attack: {}
val_attack: {}
defense: {}
callbacks: {}
logger: {}
metric:
  _target_: mart.metrics.MeanAveragePrecision
experiment_name: custom
mart_version: 0.2.0

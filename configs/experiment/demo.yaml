# @package _global_
# Trains a small detector from nothing on synthetic scenes, and attacks it. Downloads nothing.
defaults:
  - override /datamodule: carla
  - override /model: demo_faster_rcnn
  - override /attack: [standard, noise, demo/standard_patch]
  - override /callbacks: [speed_monitor, device_stats]

task_name: demo
paths:
  data_dir: data/synthetic
datamodule:
  num_workers: 0
  synthesize_if_missing: true
trainer:
  max_steps: 400

# @package _global_
# Armory's published patch attack on CARLA's dev split. Give the detector as weights=.
defaults:
  - override /datamodule: carla
  - override /model: armory_faster_rcnn
  - override /attack: armory_patch

task_name: ArmoryCarlaPatchBaseline
fit: false

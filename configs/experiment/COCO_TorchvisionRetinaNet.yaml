# @package _global_
# RetinaNet ResNet-50 FPN on COCO 2017.
defaults:
  - override /datamodule: coco
  - override /model: torchvision_retinanet

task_name: COCO_TorchvisionRetinaNet
trainer:
  max_steps: 90000

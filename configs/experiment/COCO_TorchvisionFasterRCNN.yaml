# @package _global_
# Faster R-CNN ResNet-50 FPN on COCO 2017.
defaults:
  - override /datamodule: coco
  - override /model: torchvision_faster_rcnn

task_name: COCO_TorchvisionFasterRCNN
trainer:
  max_steps: 90000

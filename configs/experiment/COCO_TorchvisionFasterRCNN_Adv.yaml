# @package _global_
# Faster R-CNN on COCO 2017, tested under an attack on everything outside the objects.
defaults:
  - override /datamodule: coco
  - override /model: torchvision_faster_rcnn
  - override /attack: mask

task_name: COCO_TorchvisionFasterRCNN_Adv
trainer:
  max_steps: 90000

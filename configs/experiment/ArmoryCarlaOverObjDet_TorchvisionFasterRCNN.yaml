# @package _global_
# Faster R-CNN ResNet-50 FPN on Armory's CARLA overhead pictures.
defaults:
  - override /datamodule: carla
  - override /model: torchvision_faster_rcnn

task_name: ArmoryCarlaOverObjDet_TorchvisionFasterRCNN
trainer:
  max_steps: 10800

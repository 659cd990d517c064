defaults: [torchvision_faster_rcnn, _self_]

_target_: mart.detectors.retinanet
name: torchvision_retinanet
gradient_clip_norm: 10
optimizer:
  lr: 0.01

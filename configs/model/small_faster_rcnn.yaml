defaults: [torchvision_faster_rcnn, _self_]

_target_: mart.detectors.small_faster_rcnn
name: small_faster_rcnn
backbone_weights: hf:timm/resnet18.a1_in1k
min_size: 512
max_size: 853
hardening_lr: 1.0e-3
optimizer:
  name: adamw
  lr: 1.0e-3

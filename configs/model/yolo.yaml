# A YOLO or RT-DETR of ultralytics: weights=best.pt, or arch=yolo11n.yaml for random weights.
_target_: mart.detectors.yolo
name: yolo
arch: null
max_size: 640 # weights bring their own
detections_per_image: 300
nms: true # RT-DETR has none, whatever this says
class_names: null
training_metrics: true
gradient_clip_norm: 10
hardening_lr: 1.0e-3 # Muon's, for trained weights that go on with a train_attack
optimizer:
  _target_: mart.models.Optimization
  name: adamw
  lr: 1.0e-3
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: one_cycle

# Any detection model of torchvision.models.get_model. null keeps the model's own setting.
_target_: mart.detectors.torchvision_model
name: torchvision
arch: null
pretrained: true # its COCO weights, where weights= gives no others
min_size: null
max_size: null
detections_per_image: null
norm_eps: null
fast_paths: true
class_names: null
training_metrics: true
gradient_clip_norm: 5
hardening_lr: 3.0e-4 # Muon's, for trained weights that go on with a train_attack
optimizer:
  _target_: mart.models.Optimization
  name: sgd
  lr: 0.005
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: one_cycle

# Any AutoModelForObjectDetection, from the hub or a folder. null keeps the model's own setting.
_target_: mart.detectors.transformers_model
name: hf
repo: null
pretrained: true
min_size: null
max_size: null
trainable_backbone_layers: null # 5 for all
detections_per_image: null
fast_paths: true
class_names: null
training_metrics: true
gradient_clip_norm: 0.1
hardening_lr: 1.0e-4 # Muon's, for trained weights that go on with a train_attack
optimizer:
  _target_: mart.models.Optimization
  name: adamw
  lr: 1.0e-5
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: one_cycle

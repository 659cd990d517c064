_target_: mart.detectors.hugging_face
name: hf_detr
repo: facebook/detr-resnet-50
pretrained: true
min_size: null # that of the repo's image processor, or else 800
max_size: null # or else 1333
trainable_backbone_layers: null # those that transformers chooses; 5 for all
detections_per_image: 100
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

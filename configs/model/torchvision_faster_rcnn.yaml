_target_: mart.detectors.faster_rcnn
name: torchvision_faster_rcnn
backbone_weights: hf:timm/resnet50.a1_in1k
trainable_backbone_layers: 3
min_size: 800
max_size: 1333
detections_per_image: 100
norm_eps: null
fast_paths: true
class_names: null
training_metrics: true
# Under frozen norms, the default backbone diverges without it.
gradient_clip_norm: 5
hardening_lr: 3.0e-4 # Muon's, for trained weights that go on with a train_attack
optimizer:
  _target_: mart.models.Optimization
  name: sgd
  lr: 0.0125
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: one_cycle

# Whatever the function returns, through mart.as_detector.
_target_: mart.detectors.from_factory
name: python
factory: null # such as my_package.build
trainable_backbone_layers: null # those that your function leaves unfrozen; 5 for all
class_names: null
training_metrics: true
gradient_clip_norm: null
hardening_lr: 3.0e-4 # Muon's, for trained weights that go on with a train_attack
optimizer:
  _target_: mart.models.Optimization
  name: adamw
  lr: 1.0e-4
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: one_cycle

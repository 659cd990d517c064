# weights=model.onnx, as torchvision or ultralytics exported it.
_target_: mart.detectors.onnx_model
name: onnx
class_names: null
training_metrics: true
gradient_clip_norm: null
optimizer:
  _target_: mart.models.Optimization
  name: adamw
  lr: 1.0e-3
  momentum: 0.9
  weight_decay: 1.0e-4
  schedule: one_cycle

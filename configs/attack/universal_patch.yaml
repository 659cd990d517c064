# One patch for all images, fitted on the training split unless a file is given.
universal_patch:
  _target_: mart.attacks.universal_patch
  placement: auto
  size: 0.25
  resolution: 64
  scale: 0.2
  rotation: 10
  brightness: 0.1
  steps: 500
  step_size: null
  objective: null # hide on objects or with classes, and else outrank
  classes: null
  stepper: annealed
  draws: null
  gradient: null
  file: null
  save_images: 16

# One tiled perturbation for all images, fitted on the training split unless a file is given.
universal_perturbation:
  _target_: mart.attacks.universal_perturbation
  eps: 8
  resolution: 128
  steps: 500
  step_size: null
  objective: outrank
  classes: null
  stepper: annealed
  draws: null
  gradient: null
  file: null
  save_images: 16

# A patch made for each image.
patch:
  _target_: mart.attacks.patch
  placement: auto
  size: 0.25
  resolution: null
  enlarge: 0.0
  shade: false
  steps: 50
  step_size: null
  restarts: 1
  draws: null
  gradient: null
  objective: flood
  classes: null
  stepper: annealed
  random_start: true
  keep: objective
  labels: truth
  depth_eps_m: null
  save_images: 16

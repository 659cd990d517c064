# Any colours inside the perturbable mask, starting from grey.
mask:
  _target_: mart.attacks.mask
  steps: 50
  step_size: null
  restarts: 1
  draws: null
  gradient: null
  objective: loss
  classes: null
  stepper: sign
  random_start: false
  keep: objective
  labels: truth
  depth_eps_m: null
  save_images: 16

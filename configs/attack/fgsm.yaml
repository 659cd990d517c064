# One step of eps levels.
fgsm:
  _target_: mart.attacks.pgd
  eps: 8
  norm: linf
  masked: false
  steps: 1
  step_size: null
  restarts: 1
  draws: null
  gradient: null
  objective: loss
  classes: null
  stepper: sign
  random_start: false
  keep: last
  labels: truth
  depth_eps_m: null
  save_images: 16

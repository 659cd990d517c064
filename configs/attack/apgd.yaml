# PGD that chooses its own step size.
apgd:
  _target_: mart.attacks.pgd
  eps: 8
  norm: linf
  masked: false
  steps: 50
  step_size: null
  restarts: 1
  draws: null
  gradient: null
  objective: loss
  classes: null
  stepper: apgd
  random_start: true
  keep: objective
  labels: truth
  depth_eps_m: null
  save_images: 16

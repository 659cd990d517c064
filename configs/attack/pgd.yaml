# Sign steps on the training loss, within eps levels of each colour value.
pgd:
  _target_: mart.attacks.pgd
  eps: 8
  norm: linf
  masked: false
  steps: 10
  step_size: null
  restarts: 1
  draws: null
  gradient: null
  objective: loss
  classes: null
  stepper: sign
  random_start: true
  keep: objective
  labels: truth
  depth_eps_m: null
  save_images: 16
